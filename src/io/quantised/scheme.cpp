#include "io/quantised/scheme.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>

#include "core/files/file.h"
#include "core/tensor_source.h"
#include "layouts/groups.h"

namespace tare {
namespace {

using Method = Quantisation::Method;
using Names = std::initializer_list<std::string_view>;

constexpr const char* kMethods =
    "the quantisation methods that work are auto-round, awq, bitsandbytes, compressed-tensors, "
    "fbgemm_fp8, fp8, gptq, modelopt and mxfp4";

/// The value in lower case, or `otherwise` if it is missing. Any other than `names` is refused.
std::string choose(const Config& config, std::string_view key, Names names,
                   std::string_view otherwise = "") {
  std::string value = config.find_text(key).value_or(std::string(otherwise));
  for (char& letter : value) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  if (!value.empty() && std::ranges::count(names, value) == 0) {
    config.refuse(key, fmt::format("only these work: {}", fmt::join(names, ", ")));
  }
  return value;
}

/// Of two spellings, the one that is there.
std::string_view either(const Config& config, std::string_view usual, std::string_view other) {
  return config.has(other) && !config.has(usual) ? other : usual;
}

void require_bits(const Config& config, std::string_view key, std::initializer_list<int> allowed) {
  if (std::ranges::count(allowed, config.integer(key, {1, 64})) == 0) {
    config.refuse(key, fmt::format("only {} bits work", fmt::join(allowed, " and ")));
  }
}

void add_block(Quantisation& scheme, Quantisation::Block block, const Config& config,
               std::string_view key) {
  if (block.rows < 1 || block.columns < 1 || block.columns % kGroupColumns != 0) {
    config.refuse(key, "a scale must be for a whole row, or a multiple of 32 columns");
  }
  if (std::ranges::count(scheme.blocks, block) > 0) return;
  constexpr size_t kMostBlocks = 64;
  if (scheme.blocks.size() == kMostBlocks) config.refuse(key, "at most 64 different sizes work");
  scheme.blocks.push_back(block);
}

/// A size of -1 means a whole row.
void read_group(Quantisation& scheme, const Config& config, std::string_view key, int otherwise) {
  const int size = config.find_integer(key, {-1, kMaxMatrixSide}).value_or(otherwise);
  if (size != -1) add_block(scheme, {1, size}, config, key);
}

void read_block(Quantisation& scheme, const Config& config, std::string_view key) {
  const std::vector<int> sides = config.integers(key);
  if (sides.size() != 2) config.refuse(key, "it must be a number of rows and one of columns");
  add_block(scheme, {sides[0], sides[1]}, config, key);
}

Quantisation read_fp8(const Config& config) {
  Quantisation scheme{Method::kFp8};
  choose(config, "fmt", {"e4m3"});
  choose(config, "activation_scheme", {"dynamic", "static"});
  choose(config, "scale_fmt", {"float"});
  if (config.has("weight_block_size")) read_block(scheme, config, "weight_block_size");
  return scheme;
}

Quantisation read_awq(const Config& config) {
  Quantisation scheme{.method = Method::kAwq, .needs_zeros = true};
  for (const char* key : {"version", "format", "checkpoint_format"}) choose(config, key, {"gemm"});
  if (config.find_text("device") == "llm-awq") {
    config.refuse("device", "only AutoAWQ's GEMM packing works");
  }
  if (const auto key = either(config, "bits", "w_bit"); config.has(key)) {
    require_bits(config, key, {4});
  }
  if (!config.find_flag("zero_point").value_or(true)) {
    config.refuse("zero_point", "only AWQ with zero points works");
  }
  read_group(scheme, config, either(config, "group_size", "q_group_size"), 128);
  return scheme;
}

Quantisation read_gptq(const Config& config) {
  Quantisation scheme{.method = Method::kGptq, .needs_zeros = true};
  require_bits(config, "bits", {4, 8});
  read_group(scheme, config, "group_size", 128);
  const std::string_view format = either(config, "checkpoint_format", "format");
  scheme.zeros_are_lowered = choose(config, format, {"gptq", "gptq_v2"}, "gptq") == "gptq";
  choose(config, "pack_dtype", {"int32"});
  if (config.flag("is_marlin_format")) {
    config.refuse("is_marlin_format", "only these formats work: gptq, gptq_v2");
  }
  for (const char* key : {"rotation", "adapter"}) {
    if (config.has(key)) config.refuse(key, "only GPTQ without one works");
  }
  const Config exceptions = config.child("dynamic");
  for (const std::string& pattern : exceptions.keys()) {
    if (pattern.starts_with("-:")) continue;  // Such modules are not quantised.
    const Config settings = exceptions.child(pattern);
    if (settings.has("bits")) require_bits(settings, "bits", {4, 8});
    read_group(scheme, settings, "group_size", -1);
  }
  return scheme;
}

/// Of the whole model, or of the layers that differ from it.
void read_auto_round_layers(Quantisation& scheme, const Config& settings) {
  if (settings.find_integer("bits", {1, 64}).value_or(0) >= 16) return;  // They are not quantised.
  choose(settings, "data_type", {"int", "int_sym", "int_asym"});
  if (settings.has("bits") && scheme.method == Method::kAwq) require_bits(settings, "bits", {4});
  if (settings.has("bits")) require_bits(settings, "bits", {4, 8});
  read_group(scheme, settings, "group_size", -1);
}

Quantisation read_auto_round(const Config& config) {
  const std::string packing =
      choose(config, either(config, "packing_format", "backend"),
             {"auto_round:auto_gptq", "auto_round:gptq", "auto_round:gptqmodel", "auto_round",
              "auto_round:auto_awq", "auto_round:awq"},
             "auto_round:auto_gptq");
  Quantisation scheme{.method = packing.ends_with("awq") ? Method::kAwq : Method::kGptq,
                      .zeros_are_lowered = packing.ends_with("gptq"),
                      .needs_zeros = true};
  for (const char* key :
       {"rotation_config", "rotation_configs", "spinquant_config", "hadamard_config"}) {
    if (config.has(key)) config.refuse(key, "only weights that were not rotated work");
  }
  read_auto_round_layers(scheme, config);
  const Config exceptions = config.child("extra_config");
  for (const std::string& name : exceptions.keys()) {
    read_auto_round_layers(scheme, exceptions.child(name));
  }
  return scheme;
}

Quantisation read_bitsandbytes(const Config& config) {
  if (!config.flag(either(config, "load_in_4bit", "_load_in_4bit"))) {
    config.refuse(config.flag("load_in_8bit") ? "load_in_8bit" : "load_in_4bit",
                  "only the 4-bit types of bitsandbytes work");
  }
  choose(config, "bnb_4bit_quant_type", {"nf4", "fp4"});
  return {Method::kBitsAndBytes};
}

void require_nvfp4_group(const Config& config) {
  if (config.find_integer("group_size", {-1, kMaxMatrixSide}).value_or(16) != 16) {
    config.refuse("group_size", "only NVFP4's groups of 16 work for 4-bit floats");
  }
}

/// Of the whole model, or of one layer. With no algorithm, only the KV cache was quantised.
void read_modelopt_layers(Quantisation& scheme, const Config& settings) {
  const std::string algorithm = choose(
      settings, "quant_algo",
      {"fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "nvfp4", "w4a16_nvfp4", "mixed_precision"});
  if (algorithm.ends_with("nvfp4")) require_nvfp4_group(settings);
  if (algorithm != "fp8_pb_wo") return;
  const int side = settings.find_integer("group_size", {1, kMaxMatrixSide}).value_or(128);
  add_block(scheme, {side, side}, settings, "group_size");
}

/// Its FP8 modules are those of the method fp8, and its NVFP4 ones are known by their parts.
Quantisation read_modelopt(const Config& config) {
  const Config settings = config.has("quantization") ? config.child("quantization") : config;
  Quantisation scheme{Method::kFp8};
  read_modelopt_layers(scheme, settings);
  const Config layers = settings.child("quantized_layers");
  for (const std::string& name : layers.keys()) read_modelopt_layers(scheme, layers.child(name));
  return scheme;
}

/// Returns whether they are symmetric.
bool read_weights(Quantisation& scheme, const Config& weights) {
  const bool is_float = choose(weights, "type", {"int", "float"}) == "float";
  if (weights.has("num_bits")) require_bits(weights, "num_bits", {4, 8});
  const bool is_symmetric = weights.find_flag("symmetric").value_or(true);
  if (is_float && !is_symmetric) weights.refuse("symmetric", "only symmetric floats work");
  if (is_float && weights.equals("num_bits", "4")) {
    require_nvfp4_group(weights);
    choose(weights, "strategy", {"tensor_group"});
    return true;
  }
  const std::string strategy = choose(weights, "strategy", {"tensor", "channel", "group", "block"});
  if (strategy == "block") read_block(scheme, weights, "block_structure");
  if (strategy == "group" || strategy.empty()) read_group(scheme, weights, "group_size", -1);
  return is_symmetric;
}

Quantisation read_compressed_tensors(const Config& config) {
  Quantisation scheme{.method = Method::kCompressedTensors};
  const Names formats = {"pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
                         "nvfp4-pack-quantized"};
  const bool is_mixed = config.find_text("format") == "mixed-precision";
  choose(config.child("sparsity_config"), "format", {"dense"});
  if (!config.child("transform_config").empty()) {
    config.refuse("transform_config", "only weights that were not rotated work");
  }
  const Config groups = config.child("config_groups");
  scheme.needs_zeros = true;
  for (const std::string& name : groups.keys()) {
    const Config group = groups.child(name);
    if (!group.has("weights")) continue;
    if (!is_mixed) choose(config, "format", formats);
    choose(group, "format", formats);
    if (read_weights(scheme, group.child("weights"))) scheme.needs_zeros = false;
  }
  return scheme;
}

}  // namespace

std::optional<Quantisation> read_quantisation(const Config& config) {
  // MLX writes this key, and names no method.
  if (!config.child("quantization").empty()) config.refuse("quantization", kMethods);
  const Config scheme = config.child(either(config, "quantization_config", "compression_config"));
  if (scheme.empty()) {
    const Config text = config.child("text_config");
    return text.empty() ? std::nullopt : read_quantisation(text);
  }
  const std::string method = scheme.find_text("quant_method").value_or("");
  if (method == "fp8" || method == "fbgemm_fp8") return read_fp8(scheme);
  if (method == "awq") return read_awq(scheme);
  if (method == "gptq") return read_gptq(scheme);
  if (method == "compressed-tensors") return read_compressed_tensors(scheme);
  if (method == "auto-round" || method == "intel/auto-round") return read_auto_round(scheme);
  if (method == "bitsandbytes") return read_bitsandbytes(scheme);
  if (method == "mxfp4") return Quantisation{Method::kMxfp4};
  if (method.starts_with("modelopt") || (method.empty() && scheme.has("quant_algo"))) {
    return read_modelopt(scheme);
  }
  scheme.refuse("quant_method", kMethods);
}

std::optional<Quantisation> read_quantisation(const Config& config,
                                              const std::filesystem::path& folder) {
  if (auto scheme = read_quantisation(config)) return scheme;
  const std::filesystem::path file = folder / "hf_quant_config.json";
  return is_present(file) ? std::optional(read_modelopt(Config::read(file))) : std::nullopt;
}

}  // namespace tare
