// The fields are those of ggml's docs/gguf.md.
#include "io/gguf/header.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>

#include "core/error.h"
#include "core/files/untrusted_text.h"
#include "core/slices.h"
#include "layouts/ggml/format.h"

namespace tare::gguf {
namespace {

constexpr std::string_view kMagic = "GGUF";
constexpr uint64_t kMaxDimensions = 4;
constexpr uint64_t kMaxElements = uint64_t{1} << 48;
constexpr uint64_t kMaxAlignment = 1 << 30;

std::optional<DType> plain_type(uint32_t number) {
  if (number == 0) return DType::kF32;
  if (number == 1) return DType::kF16;
  if (number == 30) return DType::kBF16;
  return std::nullopt;
}

const ggml::Type* block_type(uint32_t number) { return ggml::find_type(static_cast<int>(number)); }

[[noreturn]] void refuse_type(const ByteSource& file, const Header::Entry& entry) {
  static const std::map<uint32_t, std::string_view> others = {
      {9, "Q8_1"},   {15, "Q8_K"},  {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"},
      {19, "IQ1_S"}, {21, "IQ3_S"}, {22, "IQ2_S"},   {24, "I8"},     {25, "I16"},
      {26, "I32"},   {27, "I64"},   {28, "F64"},     {29, "IQ1_M"},  {34, "TQ1_0"},
      {35, "TQ2_0"}, {40, "NVFP4"}, {41, "Q1_0"},    {42, "Q2_0"},   {43, "F8_E4M3"}};
  std::vector<std::string_view> known = {"F32", "F16", "BF16"};
  for (const ggml::Type& type : ggml::kTypes) known.push_back(type.name);
  const auto other = others.find(entry.type);
  fail("{}: {} is of type {}, but the types that work are {}", file.origin, quote(entry.name),
       other != others.end() ? std::string(other->second) : std::to_string(entry.type),
       fmt::join(known, ", "));
}

/// Goes through a header. Nothing is allocated for what the rest of the file could not hold.
class HeaderReader {
 public:
  explicit HeaderReader(const ByteSource& file) : file_(file) {}

  Header read() && {
    check_start();
    const int64_t tensors = count(Header::kMaxTensors, "tensors");
    const int64_t keys = count(Header::kMaxKeys, "keys");
    auto metadata = std::make_shared<nlohmann::json>(nlohmann::json::object());
    for (int64_t i = 0; i < keys; ++i) {
      const std::string key = text();
      if (metadata->contains(key)) refuse("it has the key {} twice", quote(key));
      (*metadata)[key] = value(number<uint32_t>());
    }
    Header header{metadata};
    std::set<std::string> names;
    for (int64_t i = 0; i < tensors; ++i) {
      const std::string& name = header.entries.emplace_back(entry()).name;
      if (!names.insert(name).second) refuse("it has the tensor {} twice", quote(name));
    }
    place(header.entries, round_up(position_, alignment(*metadata)));
    return header;
  }

 private:
  static constexpr int64_t kBufferBytes = 1 << 16;
  static constexpr uint32_t kArray = 9;

  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> cause, Args&&... args) const {
    fail("{} is damaged: {}", file_.origin, fmt::format(cause, std::forward<Args>(args)...));
  }

  /// Valid until the next call.
  std::string_view take(uint64_t wanted) {
    if (wanted > static_cast<uint64_t>(file_.size - position_)) {
      fail("{} is truncated: it ends inside its header", file_.origin);
    }
    const auto bytes = static_cast<int64_t>(wanted);
    if (position_ + bytes > Header::kMaxBytes) {
      fail("{} has a header of over {} bytes, which is the limit", file_.origin, Header::kMaxBytes);
    }
    if (position_ + bytes > buffer_start_ + std::ssize(buffer_)) {
      buffer_start_ = position_;
      buffer_ = file_.read_string(
          position_, std::clamp(file_.size - position_, bytes, std::max(bytes, kBufferBytes)));
    }
    position_ += bytes;
    return std::string_view(buffer_).substr(position_ - bytes - buffer_start_, bytes);
  }

  template <class T>
  T number() {
    std::array<char, sizeof(T)> bytes{};
    std::ranges::copy(take(sizeof(T)), bytes.begin());
    return std::bit_cast<T>(bytes);
  }

  std::string text() { return std::string(take(number<uint64_t>())); }

  int64_t count(int64_t most, std::string_view things) {
    const auto claimed = number<uint64_t>();
    if (claimed > static_cast<uint64_t>(most)) {
      refuse("it claims {} {}, and the limit is {}", claimed, things, most);
    }
    return static_cast<int64_t>(claimed);
  }

  void check_start() {
    refuse_lfs_pointer(file_.read_string(0, std::min<int64_t>(file_.size, 32)), file_.origin);
    if (take(kMagic.size()) != kMagic) fail("{} does not begin as a GGUF file does", file_.origin);
    const auto version = number<uint32_t>();
    if (version != 0 && version % (1 << 24) == 0) {
      fail("{} is big-endian, and Tare reads little-endian GGUF", file_.origin);
    }
    if (version != 2 && version != 3) {
      fail("{} is in version {} of GGUF, and Tare reads versions 2 and 3", file_.origin, version);
    }
  }

  nlohmann::json value(uint32_t type) {
    if (type != kArray) return scalar(type);
    const auto item_type = number<uint32_t>();
    const int64_t items = count(values_left_, "more values");
    values_left_ -= items;
    nlohmann::json array = nlohmann::json::array();
    for (int64_t i = 0; i < items; ++i) array.push_back(scalar(item_type));
    return array;
  }

  nlohmann::json scalar(uint32_t type) {
    // clang-format off
    switch (type) {
      case 0: return number<uint8_t>();
      case 1: return number<int8_t>();
      case 2: return number<uint16_t>();
      case 3: return number<int16_t>();
      case 4: return number<uint32_t>();
      case 5: return number<int32_t>();
      case 6: return number<float>();
      case 7: return number<uint8_t>() != 0;
      case 8: return text();
      case 10: return number<uint64_t>();
      case 11: return number<int64_t>();
      case 12: return number<double>();
      default: refuse("the value before byte {} is of the unknown type {}", position_, type);
    }
    // clang-format on
  }

  [[nodiscard]] int64_t alignment(const nlohmann::json& metadata) const {
    const nlohmann::json given = metadata.value("general.alignment", nlohmann::json(32U));
    if (!given.is_number_unsigned() || !std::has_single_bit(given.get<uint64_t>()) ||
        given > kMaxAlignment) {
      refuse("general.alignment is not a power of two up to {}", kMaxAlignment);
    }
    return given;
  }

  /// Its bytes are counted from the start of the data, and are none if its type is unknown.
  Header::Entry entry() {
    Header::Entry entry{text()};
    const auto dimensions = number<uint32_t>();
    if (dimensions < 1 || dimensions > kMaxDimensions) {
      refuse("{} has {} dimensions, not 1 to {}", quote(entry.name), dimensions, kMaxDimensions);
    }
    uint64_t elements = 1;
    for (uint32_t i = 0; i < dimensions; ++i) {
      const auto side = number<uint64_t>();
      if (side < 1 || side > kMaxElements / elements) {
        refuse("{} has the impossible dimension {}", quote(entry.name), side);
      }
      elements *= side;
      entry.shape.insert(entry.shape.begin(), static_cast<int64_t>(side));
    }
    entry.type = number<uint32_t>();
    const uint64_t begin = std::min<uint64_t>(number<uint64_t>(), file_.size);
    entry.bytes.begin = static_cast<int64_t>(begin);
    entry.bytes.end = entry.bytes.begin + bytes_in(entry, static_cast<int64_t>(elements));
    return entry;
  }

  [[nodiscard]] int64_t bytes_in(const Header::Entry& entry, int64_t elements) const {
    if (const auto dtype = plain_type(entry.type)) return elements * bytes_of(*dtype);
    const ggml::Type* type = block_type(entry.type);
    if (type == nullptr) return 0;
    if (entry.shape.back() % type->block_columns != 0) {
      refuse("{} has {} columns, but {} has blocks of {}", quote(entry.name), entry.shape.back(),
             type->name, type->block_columns);
    }
    return elements / type->block_columns * type->block_bytes;
  }

  void place(std::vector<Header::Entry>& entries, int64_t data_start) const {
    std::ranges::stable_sort(entries, {}, [](const auto& entry) { return entry.bytes.begin; });
    int64_t next = file_.size;
    for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
      auto& [begin, end] = entry->bytes;
      begin += data_start;
      end = end + data_start > begin ? end + data_start : std::max(next, begin + 1);
      if (end > file_.size) {
        fail("{} is truncated: it has {} bytes, and {} ends at {} or later", file_.origin,
             file_.size, quote(entry->name), end);
      }
      if (end > next) refuse("{} overlaps the next tensor", quote(entry->name));
      next = begin;
    }
  }

  const ByteSource& file_;
  int64_t position_ = 0;
  std::string buffer_;
  int64_t buffer_start_ = 0;
  int64_t values_left_ = Header::kMaxValues;
};

}  // namespace

bool has_magic(const ByteSource& file) {
  return file.size >= std::ssize(kMagic) && file.read_string(0, kMagic.size()) == kMagic;
}

Header read_header(const ByteSource& file) { return HeaderReader(file).read(); }

TensorSource tensor_at(const ByteSource& file, const Header::Entry& entry) {
  const auto read = [file, begin = entry.bytes.begin](int64_t offset, std::span<std::byte> into) {
    file.read(begin + offset, into);
  };
  if (const auto dtype = plain_type(entry.type)) return {entry.name, *dtype, entry.shape, read};
  const ggml::Type* type = block_type(entry.type);
  if (type == nullptr) refuse_type(file, entry);
  // Some models' activations overflow F16.
  return flatten(
      {entry.name, DType::kBF16, entry.shape, read, ggml::encoding_of(*type, entry.shape.back())});
}

}  // namespace tare::gguf
