#include "codecs/prefix/stream.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/hash.h"

namespace tare::prefix {
namespace {

using archive::require;

constexpr std::array<uint8_t, 8> kMagic = {0x89, 'T', 'A', 'R', 'E', 'K', 'V', '\n'};
/// Room for 16 million tokens.
constexpr size_t kMaxHeaderBytes = 65 << 20;

template <class T>
void append(std::vector<uint8_t>& bytes, const T& value) {
  bytes.resize(bytes.size() + sizeof value);
  FieldWriter{&bytes[bytes.size() - sizeof value]}.put(value);
}

}  // namespace

uint64_t chain(uint64_t previous, ConstBytes body) {
  const std::array both = {previous, tare::checksum(body)};
  return tare::checksum(both);
}

Writer::Writer(Header header) : header_(std::move(header)) {
  append(bytes_, kMagic);
  append(bytes_, kVersion);
  add_record(write_header(header_));
}

void Writer::add(const Run& run) {
  if (std::exchange(taken_, false)) bytes_.clear();
  FieldReader plain(run.bytes);
  for (size_t layer = 0; layer < Frame::count_in(header_.identity, run.extent); ++layer) {
    const Frame frame{header_, layer, run.extent};
    add_record(coder_.encode(frame, plain.take(frame.plain_bytes())));
  }
}

ConstBytes Writer::take() {
  if (std::exchange(taken_, true)) bytes_.clear();
  return bytes_;
}

void Writer::add_record(ConstBytes body) {
  checksum_ = chain(checksum_, body);
  append(bytes_, static_cast<uint32_t>(body.size()));
  bytes_.insert(bytes_.end(), body.begin(), body.end());
  append(bytes_, checksum_);
}

void Reader::feed(ConstBytes bytes) try {
  while (!bytes.empty()) {
    require(stage_ != Stage::kEnd, "bytes follow its last frame");
    ConstBytes part = bytes.first(std::min(bytes.size(), wanted_ - gathered_.size()));
    bytes = bytes.subspan(part.size());
    if (part.size() < wanted_) {
      gathered_.insert(gathered_.end(), part.begin(), part.end());
      if (gathered_.size() < wanted_) return;
      part = gathered_;
    }
    take_stage(part);
    offset_ += std::ssize(part);
    gathered_.clear();
  }
} catch (const archive::Malformed& fault) {
  fail("{} is corrupt at byte {}: {}", options_.origin, offset_, fault.what());
}

void Reader::finish() const {
  if (stage_ == Stage::kEnd) return;
  fail("{} is cut short after {} bytes", options_.origin, offset_ + std::ssize(gathered_));
}

void Reader::take_stage(ConstBytes part) {
  FieldReader in(part);
  if (stage_ == Stage::kSize) {
    const size_t size = in.take<uint32_t>();
    require(size <= (header_ ? frame().most_bytes() : kMaxHeaderBytes), "a record is too long");
    stage_ = Stage::kBody;
    wanted_ = size + sizeof checksum_;
    return;
  }
  if (stage_ == Stage::kPreamble) {
    take_preamble(in);
  } else {
    const ConstBytes body = in.take(part.size() - sizeof checksum_);
    checksum_ = chain(checksum_, body);
    require(in.take<uint64_t>() == checksum_, "a checksum is wrong");
    take_body(body);
  }
  stage_ = run_ && run_->extent.pages == 0 ? Stage::kEnd : Stage::kSize;
  wanted_ = sizeof(uint32_t);
}

void Reader::take_preamble(FieldReader in) {
  if (!std::ranges::equal(in.take(kMagic.size()), kMagic)) {
    fail("{} does not hold keys and values that Tare wrote", options_.origin);
  }
  version_ = in.take<uint32_t>();
  if (version_ < 1 || version_ > kVersion) {
    fail("{} has version {} of the KV format, and this Tare reads only 1 to {}", options_.origin,
         version_, kVersion);
  }
}

void Reader::take_body(ConstBytes body) {
  if (!header_) {
    header_ = read_header(body);
    require(has_digest() || header_->identity.states.empty(), "version 1 has no recurrent layers");
    options_.on_header(*header_);
    run_.emplace(header_->identity, run_at(*header_, header_->first_page));
    return;
  }
  const size_t size = frame().plain_bytes();
  if (has_digest()) coder_.decode(frame(), body, Bytes(run_->bytes).subspan(filled_, size));
  filled_ += size;
  if (++layer_ < Frame::count_in(header_->identity, run_->extent)) return;
  const Extent next = run_at(*header_, run_->extent.end());
  options_.on_run(std::move(*run_));
  run_.emplace(header_->identity, next);
  layer_ = filled_ = 0;
}

}  // namespace tare::prefix
