#include <cmath>

#include "kernels/delta_call.h"
#include "kernels/harness.h"

namespace tare {
namespace {

constexpr float kEpsilon = 1e-3F;
constexpr int kSlots = 3;

/// A layer and one sequence's inputs to it: in each row, mixed, strengths, decays and gates.
struct Layer {
  Layer(DeltaShape sizes, int tokens)
      : shape(sizes),
        width(shape.channels() + 2 * shape.value_heads + shape.value_width()),
        inputs(random_values("inputs", tokens, width)),
        parameters(random_values("parameters", 1, shape.parameters())) {
    for (int head = 0; head < shape.value_heads; ++head) {
      parameters[shape.taps * shape.channels() + head] = 0.05F * static_cast<float>(1 + 9 * head);
    }
  }

  [[nodiscard]] std::vector<double> convolved(int token, int first, int size, bool is_unit) const {
    std::vector<double> out(size);
    double squares = 1e-6;
    for (int i = 0; i < size; ++i) {
      for (int tap = 0; tap < shape.taps; ++tap) {
        const int at = token - shape.taps + 1 + tap;
        if (at < 0) continue;
        out[i] += inputs[at * width + first + i] * parameters[tap * shape.channels() + first + i];
      }
      out[i] = activated(Activation::kSilu, out[i]);
      squares += out[i] * out[i];
    }
    for (double& value : out) value /= is_unit ? std::sqrt(squares) : 1;
    return out;
  }

  /// The textbook's rule, in double precision.
  [[nodiscard]] std::vector<double> expected() const {
    const auto [key_heads, heads, keys, values, taps] = shape;
    const int tokens = static_cast<int>(inputs.size()) / width;
    const auto rates = std::span(parameters).subspan(size_t{1} * taps * shape.channels());
    std::vector<std::vector<double>> columns(shape.value_width(), std::vector<double>(keys));
    std::vector<double> out;
    for (int i = 0; i < tokens * heads; ++i) {
      const int token = i / heads;
      const int head = i % heads;
      const int key_first = head / (heads / key_heads) * keys;
      const auto query = convolved(token, key_first, keys, true);
      const auto key = convolved(token, shape.key_width() + key_first, keys, true);
      auto value = convolved(token, 2 * shape.key_width() + head * values, values, false);
      const float* rest = &inputs[token * width + shape.channels()];
      const double strength = 1 / (1 + std::exp(-rest[head]));
      const double decay =
          std::pow(1 + std::exp(double{rest[heads + head]} + rates[heads + head]), -rates[head]);
      double squares = 0;
      for (int j = 0; j < values; ++j) {
        std::vector<double>& column = columns[head * values + j];
        double missing = std::exchange(value[j], 0);
        for (int k = 0; k < keys; ++k) missing -= key[k] * (column[k] *= decay);
        for (int k = 0; k < keys; ++k) {
          value[j] += query[k] / std::sqrt(keys) * (column[k] += key[k] * strength * missing);
        }
        squares += value[j] * value[j];
      }
      for (int j = 0; j < values; ++j) {
        out.push_back(value[j] / std::sqrt(squares / values + kEpsilon) * rates[2 * heads + j] *
                      activated(Activation::kSilu, rest[2 * heads + head * values + j]));
      }
    }
    return out;
  }

  DeltaShape shape;
  int width;
  std::vector<float> inputs;
  std::vector<float> parameters;
};

class DeltaRule : public OnTarget {
 protected:
  /// Slots that hold NaNs, as a failed request may leave them.
  float* dirty_slots(const Layer& layer) {
    return on_device(std::vector<float>(kSlots * layer.shape.state_bytes() / 4, NAN));
  }

  /// Runs the passages in one launch, and returns their rows. Tokens from `wrong` on are NaNs.
  std::vector<float> run(const Layer& layer, float* states, std::vector<Passage> passages,
                         int wrong = 1000) {
    std::vector<float> inputs;
    int rows = 0;
    for (Passage& passage : passages) {
      passage.first_row = rows;
      rows += passage.end - passage.position;
      for (int i = passage.position * layer.width; i < passage.end * layer.width; ++i) {
        inputs.push_back(i / layer.width < wrong ? layer.inputs[i] : NAN);
      }
    }
    const DeltaShape& shape = layer.shape;
    const int heads = shape.value_heads;
    const DeviceRows in(backend(), DType::kF32, inputs, layer.width);
    const DeviceRows out(backend(), DType::kF32, rows, shape.value_width());
    const auto after_mixed = [&](int first, int count) {
      return (*in).slice_columns(shape.channels() + first, count);
    };
    backend().delta({shape, (*in).slice_columns(0, shape.channels()), after_mixed(0, heads),
                     after_mixed(heads, heads), after_mixed(2 * heads, shape.value_width()), *out,
                     on_device(layer.parameters), Activation::kSilu, kEpsilon, states,
                     shape.state_bytes() / 4, on_device(passages),
                     static_cast<int>(passages.size())});
    return out.download();
  }
};

TEST_P(DeltaRule, MatchesTheTextbookOnRealAndRaggedShapes) {
  for (const DeltaShape& shape :
       {DeltaShape{1, 2, 128, 128, 4}, {2, 4, 37, 19, 3}, {1, 1, 5, 70, 1}}) {
    const Layer layer(shape, 19);
    float* states = dirty_slots(layer);
    std::vector<float> found = run(layer, states, {{0, 0, 0, 17, 17, 1, 1}});
    std::ranges::copy(run(layer, states, {{0, 17, 17, 19, 19, 1, 1}}), std::back_inserter(found));
    EXPECT_TRUE(is_close(found, layer.expected(), 1e-5)) << shape.key_size;
  }
}

TEST_P(DeltaRule, ChunksDraftsAndSnapshotsChangeNoBit) {
  const Layer layer({1, 2, 40, 24, 4}, 40);
  const std::vector<float> whole = run(layer, dirty_slots(layer), {{0, 0, 0, 40, 40, 0, 0}});
  const auto rows = [&](int first, int end) {
    const ptrdiff_t width = layer.shape.value_width();
    return std::vector(whole.begin() + first * width, whole.begin() + end * width);
  };
  float* states = dirty_slots(layer);
  // The fields are first_row, start, position, keep, end, source, target, snapshot and snapshot_at.
  EXPECT_EQ(run(layer, states, {{0, 0, 0, 1, 1, 0, 0}}), rows(0, 1));
  EXPECT_EQ(run(layer, states, {{0, 1, 1, 14, 14, 0, 0}}), rows(1, 14));
  // Eight drafts are all accepted, and a snapshot lies among them.
  EXPECT_EQ(run(layer, states, {{0, 14, 14, 15, 23, 0, 0, 2, 20}}), rows(14, 23));
  // A draft model runs ahead by eight tokens, and leaves no trace.
  for (int at = 23; at < 31; ++at)
    run(layer, states, {{0, at == 23 ? 15 : 23, at, 23, at + 1, 0, 0}}, 0);
  // Two drafts of eight are accepted.
  run(layer, states, {{0, 23, 23, 24, 32, 0, 0}}, 26);
  // Beside it, another sequence begins from the snapshot.
  std::vector<float> both = rows(26, 40);
  std::ranges::copy(rows(20, 21), std::back_inserter(both));
  EXPECT_EQ(run(layer, states, {{0, 24, 26, 40, 40, 0, 0}, {0, 20, 20, 21, 21, 2, 1}}), both);
  EXPECT_EQ(run(layer, states, {{0, 21, 21, 25, 25, 1, 1}}), rows(21, 25));
}

INSTANTIATE_TEST_SUITE_P(, DeltaRule, testing::ValuesIn(all_targets()), name_of_target);

}  // namespace
}  // namespace tare
