#include "io/gguf/fused.h"

#include <algorithm>

#include "core/slices.h"

namespace tare::gguf {
namespace {

struct Rows {
  const char* module;
  int64_t count;
};

/// How a module of `rows` is cut. The width of its block's last projection gives the sizes.
std::vector<Rows> parts_in(const File& file, const std::string& block, std::string_view module,
                           int64_t rows, int traits) {
  const auto columns_of = [&](const char* name) {
    const auto found = file.shapes.find(block + name + ".weight");
    return found == file.shapes.end() ? 0 : found->second.back();
  };
  if (module == "attn_qkv_gate") {
    const int64_t gates = columns_of("ssm_out");
    return {{"attn_qkv", rows - gates}, {"attn_gate", gates}};
  }
  if (module == "ssm_beta_alpha") return {{"ssm_beta", rows / 2}, {"ssm_alpha", rows - rows / 2}};
  if (module != "attn_qkv" || (traits & kFusesProjections) != 0) return {};
  // Each of Qwen3.5's queries has a gate. Its recurrent layers have this name too, but no queries.
  const int64_t queries = columns_of("attn_output") * ((traits & kQwen35Names) != 0 ? 2 : 1);
  const int64_t keys = (rows - queries) / 2;
  return {{"attn_q", queries}, {"attn_k", keys}, {"attn_v", rows - queries - keys}};
}

}  // namespace

TensorMap separate_projections(const File& file, int traits) {
  TensorMap tensors = file.tensors;
  for (auto [name, tensor] : file.tensors) {
    const size_t ending = name.rfind('.');
    if (!name.starts_with("blk.") || tensor.shape.size() > 2) continue;
    const std::string block = name.substr(0, name.rfind('.', ending - 1) + 1);
    const std::vector<Rows> parts = parts_in(
        file, block, name.substr(block.size(), ending - block.size()), tensor.shape[0], traits);
    if (parts.empty() || std::ranges::min(parts, {}, &Rows::count).count < 1) continue;
    tensors.erase(name);
    const size_t dimensions = tensor.shape.size();
    tensor.shape.resize(2, 1);  // A bias is cut as a column.
    for (int64_t first = 0; const auto& [module, count] : parts) {
      const std::string part = block + module + name.substr(ending);
      (tensors[part] = slice_rows(tensor, first, count, part)).shape.resize(dimensions);
      first += count;
    }
  }
  return tensors;
}

void interleave_gates(File& file) {
  constexpr std::string_view kGate = "ffn_gate_exps";
  for (auto [name, shape] : std::map(file.shapes)) {
    const size_t at = name.find(kGate);
    if (at == name.npos) continue;
    const auto renamed = [&, own = name](const char* module) {
      return std::string(own).replace(at, kGate.size(), module);
    };
    const std::string up = renamed("ffn_up_exps");
    const std::string both = renamed("ffn_gate_up_exps");
    if (!file.shapes.contains(up) || file.shapes.at(up) != shape || shape.size() < 2 ||
        shape[0] * shape[1] > kMaxMatrixSide)
      continue;
    const auto rows = static_cast<int>(shape[0] * shape[1]);
    const auto take = [&](const std::string& part) {
      TensorSource tensor = std::move(file.tensors.extract(part).mapped());
      tensor.shape = {rows, tensor.elements() / rows};  // A bias is a column.
      return tensor;
    };
    std::vector<int> order(size_t{2} * rows);
    for (int i = 0; i < 2 * rows; ++i) order[i] = i % 2 * rows + i / 2;
    TensorSource& joined = file.tensors[both] =
        select_rows(stack_rows({take(name), take(up)}), std::move(order), both);
    shape[1] *= 2;
    if (joined.encoding.is_plain()) joined.shape = shape;
    file.shapes[both] = shape;
  }
}

}  // namespace tare::gguf
