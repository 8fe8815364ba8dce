// A KV stream: a preamble, and then records. The first holds the header, and each other a frame.
// A record's checksum covers all before it, so none can be moved, dropped or taken from elsewhere.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "codecs/prefix/frame.h"

namespace tare::prefix {

constexpr uint32_t kVersion = 2;
constexpr size_t kPreambleBytes = 12;

/// The checksum of a record, given that of the one before it or else zero.
uint64_t chain(uint64_t previous, ConstBytes body);

class Writer {
 public:
  explicit Writer(Header header);

  [[nodiscard]] const Header& header() const { return header_; }
  /// Takes the runs that run_at gives, in order.
  void add(const Run& run);
  /// The bytes since the last call, which last until the next call of either.
  ConstBytes take();

 private:
  void add_record(ConstBytes body);

  Header header_;
  FrameCoder coder_;
  uint64_t checksum_ = 0;
  std::vector<uint8_t> bytes_;
  bool taken_ = false;
};

class Reader {
 public:
  struct Options {
    std::string origin;  ///< Names the stream in messages.
    /// Called before any memory is taken for a run. It throws to refuse the stream, as it must if
    /// the layers are larger than it expects.
    std::function<void(const Header&)> on_header;
    std::function<void(Run)> on_run;
  };

  explicit Reader(Options options) : options_(std::move(options)) {}

  /// Takes pieces of any size. Once it has thrown, the reader is of no more use.
  void feed(ConstBytes bytes);
  /// Whether the header, once it has come, names its model. If not, frames are verified and
  /// dropped.
  [[nodiscard]] bool has_digest() const { return version_ > 1; }
  /// Throws unless the stream has ended.
  void finish() const;

 private:
  enum class Stage : uint8_t { kPreamble, kSize, kBody, kEnd };

  void take_stage(ConstBytes part);
  void take_preamble(FieldReader in);
  void take_body(ConstBytes body);
  [[nodiscard]] Frame frame() const { return {*header_, layer_, run_->extent}; }

  Options options_;
  FrameCoder coder_;
  uint32_t version_ = 0;
  Stage stage_ = Stage::kPreamble;
  size_t wanted_ = kPreambleBytes;
  std::vector<uint8_t> gathered_;  ///< The start of a part that came in pieces.
  int64_t offset_ = 0;             ///< Of that part.
  uint64_t checksum_ = 0;
  std::optional<Header> header_;
  std::optional<Run> run_;
  size_t layer_ = 0;
  size_t filled_ = 0;  ///< Bytes of the run.
};

}  // namespace tare::prefix
