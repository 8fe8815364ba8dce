#include "io/quantised/modules.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "core/error.h"
#include "core/files/untrusted_text.h"
#include "core/slices.h"
#include "io/quantised/four_bits.h"
#include "io/quantised/stacks.h"
#include "io/quantised/stored_matrix.h"
#include "layouts/scaled/format.h"

namespace tare {
namespace {

using Method = Quantisation::Method;
using Packing = StoredMatrix::Packing;
using Shape = std::vector<int64_t>;

constexpr auto kActivationScales = std::to_array<std::string_view>(
    {"input_scale", "input_zero_point", "input_scale_ub", "activation_scale", "output_scale",
     "output_zero_point", "q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "q_zero_point",
     "k_zero_point", "v_zero_point", "input_global_scale", "k_bias", "v_bias"});
/// Each quantised module has just one of these.
constexpr auto kMarkingParts = std::to_array<std::string_view>(
    {"qweight", "weight_scale", "weight_scale_inv", "weight_blocks"});
constexpr std::string_view kAbsmax = ".weight.absmax";

/// Reads a module of integers or FP8.
class ModuleReader {
 public:
  ModuleReader(ModuleParts& parts, const Quantisation& scheme) : parts_(parts), scheme_(scheme) {}

  /// All but its label and type.
  StoredMatrix read() {
    if (scheme_.method == Method::kAwq || scheme_.method == Method::kGptq) {
      read_transposed();
    } else {
      read_row_major();
    }
    return std::move(matrix_);
  }

 private:
  /// The kind of which `count` codes take that many words.
  static std::string_view integers_in(const TensorSource& tensor, int64_t words, int64_t count) {
    if (words == ceil_div(count, 8)) return formats::kScaledInt4;
    if (words == ceil_div(count, 4)) return formats::kScaledInt8;
    fail("its {} has {} words for {} codes, but only 4 and 8 bits work", part_of(tensor.name),
         words, count);
  }

  /// AWQ and GPTQ store [inputs, outputs].
  void read_transposed() {
    const bool is_awq = scheme_.method == Method::kAwq;
    const TensorSource codes = parts_.take_matrix("qweight", {DType::kI32});
    const TensorSource zeros = parts_.take_matrix("qzeros", {DType::kI32});
    matrix_.scales = parts_.take_matrix("scales", {DType::kF16, DType::kBF16, DType::kF32});
    const int64_t groups = matrix_.scales.shape[0];
    const int64_t rows = matrix_.rows = matrix_.scales.shape[1];
    const std::string_view kind =
        is_awq ? formats::kScaledInt4 : integers_in(zeros, zeros.shape[1], rows);
    const int in_word = kind == formats::kScaledInt4 ? 8 : 4;
    if (rows % in_word != 0) fail("its {} rows do not fill whole words", rows);
    require_shape(zeros, {groups, rows / in_word});
    require_shape(codes, {codes.shape[0], is_awq ? rows / in_word : rows});
    matrix_.columns = codes.shape[0] * (is_awq ? 1 : in_word);
    matrix_.codes = {codes, is_awq ? Packing::kTransposedAwq : Packing::kRowWords};
    matrix_.zeros = {zeros, is_awq ? Packing::kTransposedAwq : Packing::kTransposed};
    matrix_.scales_are_transposed = true;
    matrix_.zeros_are_lowered = scheme_.zeros_are_lowered;
    encode(kind, rows, groups, "g_idx");
  }

  void read_row_major() {
    const std::string_view kind =
        parts_.has("weight_packed") ? read_packed_codes() : read_byte_codes();
    matrix_.scales =
        parts_.take(parts_.has("weight_scale_inv") ? "weight_scale_inv" : "weight_scale",
                    {DType::kF16, DType::kBF16, DType::kF32});
    Shape grid = matrix_.scales.shape;
    // ModelOpt keeps a dimension for the inside of a block.
    if (grid.size() == 4 && grid[1] == 1 && grid[3] == 1) grid = {grid[0], grid[2]};
    if (grid.size() > 2) fail("its scales have the shape {}; expected at most a matrix", grid);
    grid.resize(2, 1);
    if (parts_.has("weight_zero_point")) {
      read_zeros(kind, grid);
    } else if (scheme_.needs_zeros) {
      fail("it is not symmetric, but its weight_zero_point is missing");
    }
    encode(kind, grid[0], grid[1], "weight_g_idx");
  }

  std::string_view read_packed_codes() {
    matrix_.codes = {parts_.take_matrix("weight_packed", {DType::kI32}), Packing::kRows};
    const TensorSource& codes = matrix_.codes.tensor;
    const TensorSource sides = parts_.take("weight_shape", {DType::kI64, DType::kI32});
    require_shape(sides, {2});
    matrix_.rows = codes.shape[0];
    matrix_.columns =
        sides.dtype == DType::kI64 ? read_all<int64_t>(sides)[1] : read_all<int32_t>(sides)[1];
    if (matrix_.columns < 1 || matrix_.columns > kMaxMatrixSide) {
      fail("its weight_shape has {} columns; expected 1 to {}", matrix_.columns, kMaxMatrixSide);
    }
    return integers_in(codes, codes.shape[1], matrix_.columns);
  }

  std::string_view read_byte_codes() {
    const TensorSource codes = scheme_.method == Method::kFp8
                                   ? parts_.take_matrix("weight", {DType::kF8E4M3})
                                   : parts_.take_matrix("weight", {DType::kF8E4M3, DType::kI8});
    const bool is_float = codes.dtype == DType::kF8E4M3;
    matrix_.rows = codes.shape[0];
    matrix_.columns = codes.shape[1];
    matrix_.codes = {codes, is_float ? Packing::kRows : Packing::kSignedRows};
    return is_float ? formats::kFp8 : formats::kScaledInt8;
  }

  void read_zeros(std::string_view kind, const Shape& grid) {
    if (kind == formats::kFp8) {
      const auto bytes =
          read_all<uint8_t>(parts_.take("weight_zero_point", {DType::kF8E4M3, DType::kI8}));
      if (std::ranges::count(bytes, 0) != std::ssize(bytes)) fail("only symmetric FP8 works");
      return;
    }
    const TensorSource zeros = parts_.take("weight_zero_point", {DType::kI8, DType::kI32});
    const bool is_packed = zeros.dtype == DType::kI32;
    require_shape(
        zeros, is_packed ? Shape{ceil_div(grid[0], kind == formats::kScaledInt4 ? 8 : 4), grid[1]}
                         : matrix_.scales.shape);
    matrix_.zeros = {zeros, is_packed ? Packing::kColumnWords : Packing::kSignedRows};
  }

  /// The block of which the matrix has so many down and across.
  [[nodiscard]] Quantisation::Block find_block(int64_t bands, int64_t groups) const {
    const auto rows = static_cast<int>(matrix_.rows);
    const auto columns = static_cast<int>(round_up(matrix_.columns, kGroupColumns));
    std::vector<Quantisation::Block> candidates = {{1, columns}, {rows, columns}};
    candidates.insert(candidates.end(), scheme_.blocks.begin(), scheme_.blocks.end());
    std::optional<Quantisation::Block> found;
    for (Quantisation::Block block : candidates) {
      block = {std::min(block.rows, rows), std::min(block.columns, columns)};
      if (ceil_div(rows, block.rows) != bands || ceil_div(columns, block.columns) != groups)
        continue;
      if (found && found != block) fail("its scales fit two of the group sizes in config.json");
      found = block;
    }
    if (found) return *found;
    fail("its scales have the shape {}, which fits no group or block in config.json for {} x {}",
         matrix_.scales.shape, matrix_.rows, matrix_.columns);
  }

  /// The columns, group by group. It is empty if they are so already.
  std::vector<int32_t> read_order(const std::string& part, int group_columns) {
    if (!parts_.has(part)) return {};
    const TensorSource tensor = parts_.take(part, {DType::kI32});
    require_shape(tensor, {matrix_.columns});
    const auto group_of = read_all<int32_t>(tensor);
    // compressed-tensors leaves -1 in one that it does not use.
    if (std::ranges::count(group_of, -1) == matrix_.columns) return {};
    std::vector<int32_t> order(group_of.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int32_t column) { return group_of[column]; });
    for (int i = 0; i < matrix_.columns; ++i) {
      if (group_of[order[i]] == i / group_columns) continue;
      fail("its {} does not put {} columns in each group", part, group_columns);
    }
    return std::ranges::is_sorted(order) ? std::vector<int32_t>() : order;
  }

  void encode(std::string_view kind, int64_t bands, int64_t groups, const std::string& order_part) {
    const Quantisation::Block block = find_block(bands, groups);
    matrix_.band_rows = block.rows;
    matrix_.encoding = scaled_encoding(kind, matrix_.columns,
                                       {.group_columns = block.columns,
                                        .scale_type = matrix_.scales.dtype,
                                        .has_zeros = matrix_.zeros.has_value(),
                                        .order = read_order(order_part, block.columns)});
    if (kind == formats::kFp8 && !matrix_.encoding.scaling.order.empty()) {
      fail("it is FP8 in activation order, which works only for integers");
    }
  }

  ModuleParts& parts_;
  const Quantisation& scheme_;
  StoredMatrix matrix_;
};

}  // namespace

std::map<std::string, int64_t> restore_quantised(Checkpoint& checkpoint, const Quantisation& scheme,
                                                 const std::string& origin) {
  name_stacks_as_modules(checkpoint.tensors);
  const auto dropped = std::erase_if(checkpoint.tensors, [](const auto& entry) {
    return std::ranges::count(kActivationScales, part_of(entry.first)) > 0;
  });
  if (dropped > 0) {
    checkpoint.notes.push_back(fmt::format(
        "{}: its scales for activations or the KV cache go unused, since Tare keeps those finer",
        origin));
  }
  std::vector<std::string> prefixes;
  // BF16 has the range for any model's activations, and F16 only for those of an F16 model.
  bool is_half = true;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    const std::string_view part = part_of(name);
    if (part == "weight" && tensor.dtype == DType::kBF16) is_half = false;
    if (part == "weight" && tensor.dtype == DType::kF32 && tensor.shape.size() > 1) is_half = false;
    if (scheme.method == Method::kBitsAndBytes) {
      if (name.ends_with(kAbsmax))
        prefixes.push_back(name.substr(0, name.size() - kAbsmax.size() + 1));
    } else if (std::ranges::count(kMarkingParts, part) > 0) {
      prefixes.push_back(name.substr(0, name.size() - part.size()));
    }
  }
  const MatrixReaders readers;
  std::map<std::string, int64_t> stored_bytes;
  const auto restore = [&](TensorMap& tensors, const std::string& prefix, const std::string& name) {
    ModuleParts parts(tensors, prefix);
    const std::string label = fmt::format("{}: {}", origin, quote(name));
    TensorSource source;
    if (scheme.method == Method::kBitsAndBytes) {
      source = read_bitsandbytes_matrix(parts, label);
    } else if (scheme.method == Method::kMxfp4) {
      source = read_mxfp4_matrix(parts, label);
    } else if (parts.has("weight_scale_2") || parts.has("weight_global_scale")) {
      source = read_nvfp4_matrix(parts, label);
    } else {
      StoredMatrix matrix = ModuleReader(parts, scheme).read();
      matrix.label = label;
      matrix.dtype =
          is_half && matrix.encoding.format != formats::kFp8 ? DType::kF16 : DType::kBF16;
      source = readers.source_of(std::move(matrix));
    }
    parts.finish();
    source.name = name;
    checkpoint.tensors[name] = std::move(source);
    stored_bytes[name] = parts.stored_bytes();
  };
  for (const std::string& prefix : prefixes) {
    // MXFP4 is only for stacks of experts, which are bare parameters.
    const std::string name =
        scheme.method == Method::kMxfp4 ? prefix.substr(0, prefix.size() - 1) : prefix + "weight";
    try {
      std::vector<TensorMap> experts = take_stacked_module(checkpoint.tensors, prefix);
      if (experts.empty()) restore(checkpoint.tensors, prefix, name);
      for (int i = 0; TensorMap & expert : experts) restore(expert, prefix, part_name(name, i++));
    } catch (const Error& error) {
      fail(error.kind(), "{}: cannot use the quantised matrix {}: {}", origin, quote(name),
           error.what());
    }
  }
  return stored_bytes;
}

}  // namespace tare
