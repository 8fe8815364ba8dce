#include "llm/models/vision.h"

#include <cmath>

#include "core/error.h"
#include "core/files/file.h"
#include "llm/models/rope.h"
#include "llm/ops/image_ops.h"

namespace tare {

using BuildTower = void(const VisionSettings& settings, TowerBuilder& tower);
BuildTower build_smolvlm_tower, build_gemma3_tower, build_qwen3_vl_tower, build_qwen3_5_tower;
BuildTower build_gemma4_tower, build_gemma4_unified_tower;

namespace {

constexpr auto kTowers = std::to_array<std::pair<std::string_view, BuildTower*>>({
    {"idefics3", build_smolvlm_tower},
    {"smolvlm", build_smolvlm_tower},
    {"gemma3", build_gemma3_tower},
    {"qwen3_vl", build_qwen3_vl_tower},
    {"qwen3_5", build_qwen3_5_tower},
    {"qwen3_5_moe", build_qwen3_5_tower},
    {"gemma4", build_gemma4_tower},
    {"gemma4_unified", build_gemma4_unified_tower},
});

Checkpoint without_wrappers(const Checkpoint& checkpoint) {
  Checkpoint bare;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    bare.tensors.emplace(name.substr(name.starts_with("model.") ? 6 : 0), tensor);
  }
  return bare;
}

/// transformers has come to save these with the processor's other settings.
std::optional<Config> read_preprocessor(const std::filesystem::path& folder) {
  if (const auto file = folder / "processor_config.json"; is_present(file)) {
    if (Config nested = Config::read(file).child("image_processor"); !nested.empty()) return nested;
  }
  const auto file = folder / "preprocessor_config.json";
  return is_present(file) ? std::optional(Config::read(file)) : std::nullopt;
}

}  // namespace

int64_t Vision::tokens_of(const Image& image) const {
  const auto& [width, height, pixels] = image;
  const bool fits = side > 0 ? width == side && height == side
                             : std::min(width, height) > 0 && width % cell() + height % cell() == 0;
  if (!fits) {
    fail("an image is {} x {} pixels, but the model takes sides {} {}", width, height,
         side > 0 ? "of" : "that are multiples of", side > 0 ? side : cell());
  }
  if (pixels.size() != size_t{3} * width * height) {
    fail("an image of {} x {} pixels has {} bytes, not 3 for each", width, height, pixels.size());
  }
  const int64_t tokens = int64_t{width / cell()} * (height / cell());
  if (most_tokens > 0 && tokens > most_tokens) {
    fail("an image of {} x {} pixels would have {} tokens, but the model takes at most {}", width,
         height, tokens, most_tokens);
  }
  return tokens;
}

TowerBuilder::TowerBuilder(const Checkpoint& checkpoint, std::string origin)
    : weights_(without_wrappers(checkpoint), std::move(origin)) {}

TensorSource TowerBuilder::weight(const std::string& name, std::vector<int64_t> shape) {
  TensorSource tensor = weights_.outer({name, std::move(shape)});
  for (const LowRankUpdate& update : tensor.updates) vision.unfit_adapters.insert(update.adapter);
  tensor.updates.clear();
  return tensor;
}

void TowerBuilder::read_levels(const Config& preprocessor, std::string_view defaults) {
  const Config settings = preprocessor.with_defaults(Config::parse(defaults, "the defaults"));
  const bool rescales = settings.find_flag("do_rescale").value_or(true);
  const double factor =
      rescales ? settings.find_number("rescale_factor", {1e-9, 1e9}).value_or(1 / 255.0) : 1;
  const bool normalises = settings.find_flag("do_normalize").value_or(true);
  const auto of_channel = [&](const char* key, Range<double> range, int channel) {
    const std::vector<double> values = settings.numbers(key, range);
    if (values.size() != 1 && values.size() != 3) settings.refuse(key, "there are 3 channels");
    return static_cast<float>(values[channel % values.size()]);
  };
  for (int channel = 0; channel < 3; ++channel) {
    const float mean = normalises ? of_channel("image_mean", {-1e9, 1e9}, channel) : 0;
    const float deviation = normalises ? of_channel("image_std", {1e-9, 1e9}, channel) : 1;
    for (int byte = 0; byte < 256; ++byte) {
      vision.levels[channel][byte] = (static_cast<float>(byte * factor) - mean) / deviation;
    }
  }
}

Value TowerBuilder::pixels() { return input(3 * vision.frames * vision.patch * vision.patch); }

Value TowerBuilder::positions() {
  return input(static_cast<int>(vision.position_table.shape.back()));
}

Value TowerBuilder::angles(int head_size, const Config& config, double usual_theta) {
  const Config parameters = config.child("rope_parameters");
  const std::string kind = parameters.find_text("rope_type").value_or("axial");
  if (kind != "axial" && kind != "default") parameters.refuse("rope_type", "it must be axial");
  if (head_size % 4 != 0) fail("the tower's heads of {} cannot turn about two axes", head_size);
  const double theta = parameters.find_number("rope_theta", kRopeThetas).value_or(usual_theta);
  const Config plain = Config::parse("{}", "the defaults");
  vision.frequencies = read_rope(plain, plain, theta, head_size / 2).frequencies;
  return input(head_size);
}

Value TowerBuilder::dense(Value x, const std::string& name, int outputs, bool bias,
                          std::vector<int64_t> kernel) {
  if (kernel.empty()) kernel = {width(x)};
  kernel.insert(kernel.begin(), outputs);
  TensorSource matrix = weight(name + ".weight", std::move(kernel));
  matrix.shape = {outputs, width(x)};
  dtype_ = matrix.dtype;
  x = linear(x, matrix);
  return bias ? add_bias(x, weight(name + ".bias", {outputs})) : x;
}

Value TowerBuilder::layer_norm(Value x, const std::string& name, float epsilon) {
  const TensorSource gains = weight(name + ".weight", {width(x)});
  return Graph::layer_norm(x, gains, weight(name + ".bias", {width(x)}), epsilon);
}

Value TowerBuilder::plain_norm(Value x, int size, float epsilon) {
  return append({op::Norm{size, epsilon}, {x}, {type(x)}, {}, std::vector(size, 1.F)});
}

Value TowerBuilder::constant(Value x, const TensorSource& values, float factor) {
  std::vector<float> row = read_floats(values);
  for (float& value : row) value *= factor;
  return append({op::Constant{}, {}, {type(x)}, {}, std::move(row)});
}

Value TowerBuilder::clamp(Value x, float lowest, float highest) {
  return append({op::Clamp{lowest, highest}, {x}, {type(x)}});
}

Value TowerBuilder::attend(Value queries, Value keys, Value values, int head_size, float scale) {
  return attention(
      queries, keys, values,
      {.head_size = head_size, .scale = scale, .cache_type = dtype_, .is_causal = false});
}

Value TowerBuilder::layer(Value x, const std::string& prefix, const VitLayer& block,
                          std::optional<Value> rope_table) {
  const int hidden = width(x);
  const int size = hidden / block.heads;
  Value y = layer_norm(x, prefix + block.first_norm, block.epsilon);
  std::vector<Value> qkv;
  if (block.qkv.size() == 1) {
    qkv = split(dense(y, prefix + block.qkv[0], 3 * hidden), {hidden, hidden, hidden});
  } else {
    for (const std::string& name : block.qkv) qkv.push_back(dense(y, prefix + name, hidden));
  }
  for (int i = 0; rope_table && i < 2; ++i) qkv[i] = rope(qkv[i], *rope_table);
  y = attend(qkv[0], qkv[1], qkv[2], size, static_cast<float>(1 / std::sqrt(size)));
  x = add(x, dense(y, prefix + block.output, hidden));

  y = layer_norm(x, prefix + block.second_norm, block.epsilon);
  y = activate(dense(y, prefix + block.up, block.intermediate), block.activation);
  return add(x, dense(y, prefix + block.down, hidden));
}

Value TowerBuilder::shuffle(Value x) {
  const int count = vision.merge * vision.merge;
  return append({op::MergeRows{count}, {x}, {{{count * width(x)}, DType::kF32, true}}});
}

Value TowerBuilder::average(Value x, float scale) {
  const int count = vision.merge * vision.merge;
  const op::MergeRows mean{count, true, scale / static_cast<float>(count)};
  return append({mean, {x}, {{shape(x), DType::kF32, true}}});
}

Value TowerBuilder::join(std::vector<Value> parts) {
  int columns = 0;
  for (const Value part : parts) columns += width(part);
  const Type whole = type(parts[0]).with_width(columns);
  return append({op::MergeRows{}, std::move(parts), {whole}});
}

Vision TowerBuilder::finish() && {
  vision.graph = *this;
  return std::move(vision);
}

int read_width(const Config& config, std::string_view key) {
  return config.integer(key, {1, 1 << 16});
}

int read_heads(const Config& config, std::string_view key, int hidden) {
  const int heads = config.integer(key, {1, 1024});
  if (hidden % heads != 0 || hidden / heads > kMaxHeadSize) {
    config.refuse(key, "it must divide the hidden size into heads of up to 512");
  }
  return heads;
}

std::shared_ptr<const Vision> open_vision(const std::filesystem::path& folder, const Config& config,
                                          const Config& text, const Checkpoint& checkpoint,
                                          std::vector<std::string>& notes) try {
  const std::string type = config.text("model_type");
  for (const auto& [name, build] : kTowers) {
    if (name != type) continue;
    const std::optional<Config> preprocessor = read_preprocessor(folder);
    if (!preprocessor) return nullptr;
    TowerBuilder tower(checkpoint, folder.string());
    build({config, text, *preprocessor}, tower);
    if (tower.vision.token >= text.integer("vocab_size", {1, 1 << 22})) {
      fail("its image token, {}, is outside its vocabulary", tower.vision.token);
    }
    return std::make_shared<const Vision>(std::move(tower).finish());
  }
  return nullptr;
} catch (const Error& error) {
  if (error.kind() != ErrorKind::kInput) throw;
  notes.push_back(fmt::format("the model takes no images: {}", error.what()));
  return nullptr;
}

}  // namespace tare
