#include "fuzz/targets.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "core/error.h"
#include "io/safetensors_header.h"
#include "models/family.h"
#include "models/generation_config.h"

namespace tare::fuzz {
namespace {

void require(bool promise) {
  if (!promise) std::abort();
}

template <class Parse>
bool accepts(const Parse& parse) {
  try {
    parse();
    return true;
  } catch (const Error& error) {
    const std::string_view message = error.what();
    require(message.size() < 2000);
    require(std::ranges::none_of(message, [](unsigned char byte) { return byte < ' '; }));
    return false;
  }
}

/// A small checkpoint of zeros, which runs out.
class ZeroWeights final : public WeightStore {
 public:
  TensorSource get(const WeightRequest& request) override {
    left_ -= request.shape.size() == 1 ? request.shape[0] : 500;
    if (left_ < 0) fail("no more weights");
    return {request.name, DType::kF32, request.shape,
            [](int64_t, std::span<std::byte> into) { std::ranges::fill(into, std::byte{}); }};
  }
  TensorSource embedding(const std::vector<int64_t>& shape, bool /*tied*/) override {
    return get({kEmbeddingName, shape});
  }
  TensorSource head(const std::vector<int64_t>& shape, bool /*tied*/) override {
    return get({kHeadName, shape});
  }

 private:
  int64_t left_ = 50'000;
};

}  // namespace

bool safetensors_header(std::string_view input) {
  constexpr int64_t kDataBytes = 64;
  SafetensorsHeader header;
  if (!accepts([&] { header = parse_safetensors_header(input, kDataBytes, "fuzz"); })) return false;
  int64_t covered = 0;
  for (const auto& entry : header.entries) {
    require(entry.begin == covered);
    covered += TensorSource{entry.name, entry.dtype, entry.shape}.bytes();
  }
  require(covered == kDataBytes);
  const std::string text = format_safetensors_header(header);
  require(text == format_safetensors_header(parse_safetensors_header(text, kDataBytes, "again")));
  return true;
}

bool config(std::string_view input) {
  return accepts([&] {
    const Config config = Config::parse(input, "fuzz");
    ZeroWeights weights;
    Model model = Architecture(config).build(weights);
    apply_generation_config(config, model);
    require(model.graph.nodes().back().width == model.vocabulary);
    const auto is_finite = [](float value) { return std::isfinite(value); };
    for (const Node& node : model.graph.nodes()) {
      if (const auto* rope = std::get_if<op::Rotations>(&node.op)) {
        require(is_finite(rope->amplitude) && std::ranges::all_of(rope->frequencies, is_finite));
      }
    }
  });
}

}  // namespace tare::fuzz
