#include "io/quantised/four_bits.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>

#include "core/error.h"
#include "io/config.h"
#include "layouts/codebook/format.h"
#include "layouts/ggml/format.h"

namespace tare {
namespace {

using codebook::kBlockWidth;

/// Fills one row of an encoded matrix, which is zeros at first.
using RowWriter = std::function<void(int64_t row, std::span<uint8_t> into)>;

/// `open(first, count)` reads what some rows need, and gives their writer, which counts from zero.
TensorSource matrix_of_rows(int64_t rows, int64_t columns, const Encoding& encoding,
                            std::function<RowWriter(int64_t first, int64_t count)> open) {
  if (columns > kMaxMatrixSide)
    fail("it has {} columns; expected 1 to {}", columns, kMaxMatrixSide);
  const auto read = [open = std::move(open), bytes = encoding.row_bytes](
                        int64_t offset, std::span<std::byte> into) {
    const std::span to(reinterpret_cast<uint8_t*>(into.data()), into.size());
    std::ranges::fill(to, 0);
    const RowWriter write = open(offset / bytes, std::ssize(to) / bytes);
    for (int64_t row = 0; row < std::ssize(to) / bytes; ++row) {
      write(row, to.subspan(row * bytes, bytes));
    }
  };
  return {"", DType::kBF16, {rows, columns}, read, encoding};
}

/// The bytes of a codebook row at which a block's codes and its scales begin.
constexpr int64_t codes_at(int64_t block) { return 4 * (1 + block * codebook::kBlockWords); }
constexpr int64_t scales_at(int64_t block) { return codes_at(block) + kBlockWidth / 2; }

/// The scales of bitsandbytes, one for each `width` weights of the flattened matrix. With double
/// quantisation they are codes too, with a table, scales and an offset of their own.
class Absmax {
 public:
  Absmax(ModuleParts& parts, const Config& state, int64_t weights)
      : width_(state.integer("blocksize", {1, 1 << 20})) {
    if (width_ % kBlockWidth != 0) state.refuse("blocksize", "only multiples of 64 work");
    const bool is_nested = parts.has("weight.nested_absmax");
    values_ = parts.take("weight.absmax", {is_nested ? DType::kU8 : DType::kF32});
    require_elements(values_, ceil_div(weights, width_));
    if (!is_nested) return;
    nested_width_ = state.integer("nested_blocksize", {1, 1 << 20});
    offset_ = static_cast<float>(state.number("nested_offset", {-1e30, 1e30}));
    table_ = parts.take_floats("weight.nested_quant_map", 256);
    nested_ =
        parts.take_floats("weight.nested_absmax", ceil_div(values_.elements(), nested_width_));
  }

  /// One for each 64 weights, from weight `first` to `end`.
  [[nodiscard]] std::vector<float> read(int64_t first, int64_t end) const {
    const int64_t lowest = first / width_;
    const int64_t count = ceil_div(end, width_) - lowest;
    const std::vector<float> own =
        table_.empty() ? read_part<float>(values_, lowest, count) : read_nested(lowest, count);
    std::vector<float> scales;
    for (int64_t at = first; at < end; at += kBlockWidth)
      scales.push_back(own[at / width_ - lowest]);
    return scales;
  }

 private:
  [[nodiscard]] std::vector<float> read_nested(int64_t first, int64_t count) const {
    std::vector<float> scales;
    for (const uint8_t code : read_part<uint8_t>(values_, first, count)) {
      scales.push_back(table_[code] * nested_[first++ / nested_width_]);
    }
    for (float& scale : scales) scale += offset_;
    return scales;
  }

  int64_t width_;
  TensorSource values_;
  int64_t nested_width_ = 0;
  float offset_ = 0;
  std::vector<float> table_;
  std::vector<float> nested_;
};

}  // namespace

TensorSource read_bitsandbytes_matrix(ModuleParts& parts, const std::string& label) {
  const std::string state_name = "weight.quant_state.bitsandbytes__";
  const codebook::Type& type = parts.has(state_name + "fp4") ? codebook::kFp4 : codebook::kNf4;
  const TensorSource json = parts.take(state_name + std::string(type.name), {DType::kU8});
  if (json.bytes() > 4096)
    fail("its quant_state has {} bytes; expected at most 4096", json.bytes());
  const std::vector<char> text = read_all<char>(json);
  const Config state = Config::parse({text.data(), text.size()}, "its quant_state");
  const std::vector<int> shape = state.integers("shape");
  if (shape.size() != 2 || std::ranges::min(shape) < 1 || shape[0] > kMaxMatrixSide ||
      shape[1] % kBlockWidth != 0) {
    state.refuse("shape", "only a matrix whose columns are a multiple of 64 works");
  }
  const int64_t columns = shape[1];
  const auto is_near = [](float a, float b) { return std::abs(a - b) < 1e-6F; };
  if (!std::ranges::equal(parts.take_floats("weight.quant_map", 16), type.levels, is_near)) {
    fail("its quant_map is not that of {}", type.name);
  }
  // The other types are those of `bnb_4bit_quant_storage`, and hold the same bytes.
  const TensorSource codes =
      parts.take("weight", {DType::kU8, DType::kI8, DType::kF16, DType::kBF16, DType::kF32});
  if (codes.bytes() != shape[0] * columns / 2) {
    fail("its weight has {} bytes, which are not the codes of {}", codes.bytes(), shape);
  }
  const auto absmax = std::make_shared<const Absmax>(parts, state, shape[0] * columns);

  const auto open = [=](int64_t first, int64_t count) -> RowWriter {
    std::vector<float> scales = absmax->read(first * columns, (first + count) * columns);
    if (!std::ranges::all_of(scales, [](float scale) { return std::isfinite(scale); })) {
      fail("{} has a scale that is not finite", label);
    }
    return [bytes = read_part<uint8_t>(codes, first * columns / 2, count * columns / 2),
            scales = std::move(scales),
            blocks = columns / kBlockWidth](int64_t row, std::span<uint8_t> into) {
      constexpr float kRowScale = 1;
      std::memcpy(into.data(), &kRowScale, 4);
      for (int64_t block = 0; block < blocks; ++block) {
        // The first of two codes is in the high nibble.
        std::ranges::transform(
            std::span(bytes).subspan((row * blocks + block) * kBlockWidth / 2, kBlockWidth / 2),
            &into[codes_at(block)], [](uint8_t pair) { return pair << 4 | pair >> 4; });
        std::memcpy(&into[scales_at(block)], &scales[row * blocks + block], 4);
      }
    };
  };
  return matrix_of_rows(shape[0], columns, codebook::encoding_of(type, columns), open);
}

TensorSource read_nvfp4_matrix(ModuleParts& parts, const std::string& label) {
  const bool is_modelopt = parts.has("weight_scale_2");
  const TensorSource codes =
      parts.take_matrix(is_modelopt ? "weight" : "weight_packed", {DType::kU8});
  const int64_t width = codes.shape[1];
  const int64_t runs = 2 * width / codebook::kRunWidth;
  if (2 * width % codebook::kRunWidth != 0) fail("its {} columns are no multiple of 16", 2 * width);
  const TensorSource scales = parts.take("weight_scale", {DType::kF8E4M3});
  require_shape(scales, {codes.shape[0], runs});
  const float scale = is_modelopt ? parts.take_floats("weight_scale_2", 1)[0]
                                  : 1 / parts.take_floats("weight_global_scale", 1)[0];
  if (!std::isfinite(scale)) fail("its scale for the whole matrix is not finite");

  const auto open = [=](int64_t first, int64_t count) -> RowWriter {
    std::vector<uint8_t> of_runs = read_part<uint8_t>(scales, first * runs, count * runs);
    if (std::ranges::any_of(of_runs, [](uint8_t bits) { return bits >= 0x7f; })) {
      fail("{} has a scale that is negative or not finite", label);
    }
    return [=, bytes = read_part<uint8_t>(codes, first * width, count * width),
            of_runs = std::move(of_runs)](int64_t row, std::span<uint8_t> into) {
      constexpr int64_t kRunBytes = codebook::kRunWidth / 2;
      std::memcpy(into.data(), &scale, 4);
      for (int64_t run = 0; run < runs; ++run) {
        const auto [block, own] = std::div(run, int64_t{codebook::kRuns});
        std::memcpy(&into[codes_at(block) + own * kRunBytes], &bytes[row * width + run * kRunBytes],
                    kRunBytes);
        into[scales_at(block) + own] = of_runs[row * runs + run];
      }
    };
  };
  return matrix_of_rows(codes.shape[0], 2 * width,
                        codebook::encoding_of(codebook::kNvfp4, 2 * width), open);
}

TensorSource read_mxfp4_matrix(ModuleParts& parts, const std::string& label) {
  const ggml::Type& type = *ggml::find_type("MXFP4");
  const TensorSource scales = parts.take_matrix("weight_scales", {DType::kU8});
  const TensorSource codes = parts.take("weight_blocks", {DType::kU8});
  const int64_t blocks = scales.shape[1];
  require_shape(codes, {scales.shape[0], blocks, 16});

  const auto open = [=](int64_t first, int64_t count) -> RowWriter {
    std::vector<uint8_t> exponents = read_part<uint8_t>(scales, first * blocks, count * blocks);
    if (std::ranges::count(exponents, 255) > 0) fail("{} has a scale that is not finite", label);
    return [blocks, bytes = read_part<uint8_t>(codes, first * blocks * 16, count * blocks * 16),
            exponents = std::move(exponents)](int64_t row, std::span<uint8_t> into) {
      // A byte has neighbouring columns here, and columns 16 apart in ggml.
      uint8_t* to = into.data();
      for (int64_t block = row * blocks; block < (row + 1) * blocks; ++block) {
        *to++ = exponents[block];
        const uint8_t* from = &bytes[16 * block];
        for (int i = 0; i < 8; ++i) {
          *to++ = (from[i] & 0x0f) | from[8 + i] << 4;
          *to++ = from[i] >> 4 | (from[8 + i] & 0xf0);
        }
      }
    };
  };
  const int64_t columns = blocks * type.block_columns;
  return matrix_of_rows(scales.shape[0], columns, ggml::encoding_of(type, columns), open);
}

}  // namespace tare
