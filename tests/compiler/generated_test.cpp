// Generated kernels on each SIMD target and on the GPU, beside plain loops. The Python tests
// compare far more graphs with PyTorch, on one target.
#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "compiler/generated/program.h"
#include "core/numeric.h"
#include "kernels/harness.h"
#include "support/temp_folder.h"
#include "tare/guest_matrix.h"

namespace tare {
namespace {

using enum Function;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int kRows = 5;
constexpr int kWidth = 77;
constexpr int kEdges = 23;

std::vector<float> noise(size_t count, unsigned seed) {
  std::minstd_rand random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = std::uniform_real_distribution(-2.0F, 2.0F)(random);
  return values;
}

/// The softmax of each row of erf(x) + tanh(x), after a roll and a rounding to BF16.
TensorGraph softmax_graph(int rows, int width) {
  TensorGraph graph;
  const Value rolled = graph.roll(graph.input(DType::kF32, {rows, width}), 1, 3);
  const Value x = graph.cast(graph.cast(rolled, DType::kBF16), DType::kF32);
  const Value scores = graph.map(kAdd, {graph.map(kErf, {x}), graph.map(kTanh, {x})});
  const Value powers =
      graph.map(kExp, {graph.map(kSubtract, {scores, graph.reduce(kMax, scores, {1})})});
  graph.output(graph.map(kDivide, {powers, graph.reduce(kAdd, powers, {1})}));
  return graph;
}

/// out[target] += x[source] * weight
TensorGraph messages_graph() {
  TensorGraph graph;
  const Value x = graph.input(DType::kF32, {kRows, kWidth});
  const Value source = graph.input(DType::kI64, {kEdges, 1});
  const Value target = graph.input(DType::kI64, {kEdges});
  const Value weight = graph.input(DType::kF32, {kEdges, 1});
  const Value messages =
      graph.map(kMultiply, {graph.gather(x, {source, graph.iota(kWidth)}), weight});
  graph.output(graph.scatter_add(messages, 0, target, kRows));
  return graph;
}

constexpr std::array<int, 3> kGrid = {7, 10, 37};

/// A wave with a speed for each place. It is periodic along x and y, and fixed at both ends of z.
TensorGraph wave_graph() {
  TensorGraph graph;
  const auto input = [&] { return graph.input(DType::kF32, {kGrid[0], kGrid[1], kGrid[2]}); };
  const auto inner = [&](Value x, int shift = 0) {
    return graph.slice(x, 0, 1 + shift, kGrid[0] - 2);
  };
  const Value now = input();
  const Value before = input();
  const Value speed = input();
  Value sum = graph.map(kAdd, {inner(now, -1), inner(now, 1)});
  for (const auto& [axis, shift] : {std::pair{1, 1}, {2, -2}})
    sum = graph.map(kAdd, {sum, inner(graph.roll(now, axis, shift))});
  const Value next =
      graph.map(kSubtract, {graph.map(kMultiply, {inner(speed), sum}), inner(before)});
  graph.output(graph.overlay(now, next, 0, 1));
  graph.output(now);
  return graph;
}

/// Keeps kernels out of the user's cache.
class OwnCache {
 public:
  OwnCache() { setenv("TARE_CACHE", folder_.path().c_str(), 1); }
  ~OwnCache() { unsetenv("TARE_CACHE"); }

 private:
  TempFolder folder_;
};

class Generated : public OnTarget, OwnCache {
 protected:
  static Device kind() { return on_gpu() ? Device::kCuda : Device::kCpu; }

  /// The first output of `launch`, which is given fresh outputs of so many floats.
  std::vector<float> outputs_of(std::vector<void*> inputs, int outputs, size_t count,
                                int64_t workspace_bytes,
                                const std::function<void(const TensorAddresses&)>& launch) {
    TensorAddresses addresses{
        std::move(inputs), {}, on_device(std::vector<char>(workspace_bytes + 1))};
    while (outputs-- > 0) addresses.outputs.push_back(on_device(std::vector<float>(count, NAN)));
    device().synchronize();
    launch(addresses);
    gen::borrowed_device(kind(), {}).synchronize();
    return from_device(static_cast<float*>(addresses.outputs[0]), count);
  }

  std::vector<float> run(const TensorGraph& graph, std::vector<void*> inputs, size_t count) {
    const TensorProgram program(graph, kind());
    return outputs_of(std::move(inputs), 1, count, program.workspace_bytes(),
                      [&](const TensorAddresses& all) { program.run(all); });
  }
};

TEST_P(Generated, ASoftmaxOfMapsIsRight) {
  const std::vector<float> x = noise(kRows * kWidth, 1);
  std::vector<double> expected(x.size());
  for (int row = 0; row < kRows; ++row) {
    double total = 0;
    for (int i = 0; i < kWidth; ++i) {
      const double value = widen(narrow<BFloat16>(x[row * kWidth + (i + kWidth - 3) % kWidth]));
      total += expected[row * kWidth + i] = std::exp(std::erf(value) + std::tanh(value));
    }
    for (int i = 0; i < kWidth; ++i) expected[row * kWidth + i] /= total;
  }
  EXPECT_TRUE(
      is_close(run(softmax_graph(kRows, kWidth), {on_device(x)}, x.size()), expected, 1e-6));
}

TEST_P(Generated, MessagesAreAddedInTheOrderOfTheirEdges) {
  const std::vector<float> x = noise(kRows * kWidth, 2);
  const std::vector<float> weights = noise(kEdges, 3);
  std::vector<int64_t> sources;
  std::vector<int64_t> targets;
  std::vector<float> expected(x.size());
  for (int edge = 0; edge < kEdges; ++edge) {
    sources.push_back(edge * 3 % kRows);
    targets.push_back(edge * edge % kRows);
    for (int i = 0; i < kWidth; ++i)
      expected[targets[edge] * kWidth + i] += x[sources[edge] * kWidth + i] * weights[edge];
  }
  const auto pass = [&] {
    return run(messages_graph(),
               {on_device(x), on_device(sources), on_device(targets), on_device(weights)},
               x.size());
  };
  EXPECT_EQ(pass(), expected);
  targets[4] = kRows;
  EXPECT_THAT(pass, ThrowsMessage<Error>(HasSubstr("out of range")));
}

TEST_P(Generated, SegmentsAreSummed) {
  const std::vector<float> x = noise(kEdges * kWidth, 8);
  const std::vector<int32_t> starts = {1, 4, 4, 20, kEdges};
  std::vector<float> expected(4 * kWidth);
  for (int row = 0; row < 4; ++row) {
    for (int at = starts[row] * kWidth; at < starts[row + 1] * kWidth; ++at)
      expected[row * kWidth + at % kWidth] += x[at];
  }
  TensorGraph graph;
  const Value terms = graph.input(DType::kF32, {kEdges, kWidth});
  graph.output(graph.segment_sum(terms, 0, graph.input(DType::kI32, {5})));
  EXPECT_EQ(run(graph, {on_device(x), on_device(starts)}, expected.size()), expected);
}

TEST_P(Generated, APackedMatrixIsAnInput) {
  constexpr int kPackedRows = 70;
  std::vector<BFloat16> weights;
  std::vector<double> expected(kPackedRows);
  for (const float value : noise(kPackedRows * kWidth, 4)) {
    const size_t row = weights.size() / kWidth;
    expected[row] += widen(weights.emplace_back(narrow<BFloat16>(value)));
  }
  const auto allocate = [&](int64_t bytes) {
    return std::shared_ptr<void>(on_device(std::vector<char>(bytes)), [](void*) {});
  };
  GuestMatrix matrix(kind(), {weights.data(), kPackedRows, kWidth}, kWidth, allocate, {});
  TensorGraph graph;
  graph.output(graph.reduce(kAdd, graph.cast(graph.packed_input(matrix), DType::kF32), {1}));
  EXPECT_TRUE(is_close(run(graph, {&matrix}, kPackedRows), expected, 1e-6));
}

TEST_P(Generated, NoTilingChangesABitOfAStencil) {
  constexpr int kSteps = 5;
  const auto [depth, rows, columns] = kGrid;
  const size_t count = depth * rows * columns;
  std::vector<float> now = noise(count, 5);
  std::vector<float> before = noise(count, 6);
  const std::vector<float> speed = noise(count, 7);
  const std::vector<void*> inputs = {on_device(now), on_device(before), on_device(speed)};
  for (int step = 0; step < kSteps; ++step) {
    std::vector<float> next = now;
    for (int at = rows * columns; at < (depth - 1) * rows * columns; ++at) {
      const int x = at % columns;
      const int y = at / columns % rows;
      const float sum = now[at - rows * columns] + now[at + rows * columns] +
                        now[at + ((y + rows - 1) % rows - y) * columns] +
                        now[at + (x + 2) % columns - x];
      next[at] = speed[at] * sum - before[at];
    }
    before = std::exchange(now, next);
  }
  const Stencil stencil(wave_graph(), kind());
  for (const StencilTiling& tiling : {StencilTiling{}, {2, 2, 3, 4, 16}, {3, 2, 7, 3, 16}}) {
    const auto launch = [&](const TensorAddresses& all) { stencil.run(all, kSteps, {}, tiling); };
    EXPECT_EQ(outputs_of(inputs, 2, count, stencil.workspace_bytes(), launch), now) << tiling.steps;
  }
}

INSTANTIATE_TEST_SUITE_P(, Generated, testing::ValuesIn(all_targets()), name_of_target);

TEST(GeneratedPlan, ASoftmaxIsOneKernelForAnySizes) {
  const std::vector<KernelReport> kernels = explain(softmax_graph(64, 1000), Device::kCpu);
  ASSERT_EQ(kernels.size(), 1);
  EXPECT_EQ(kernels[0].read_bytes + kernels[0].written_bytes, 2 * 4 * 64 * 1000);
  EXPECT_EQ(kernels[0].source, explain(softmax_graph(300, 77), Device::kCpu).at(0).source);
}

TEST(GeneratedPlan, MessagesStoreNothingForAnEdge) {
  const std::vector<KernelReport> kernels = explain(messages_graph(), Device::kCpu);
  ASSERT_EQ(kernels.size(), 1);
  EXPECT_EQ(kernels[0].written_bytes, 4 * kRows * kWidth);
}

TEST(GeneratedPlan, OperandsThatDoNotFitAreRefused) {
  TensorGraph graph;
  const Value x = graph.input(DType::kF32, {2, 3});
  const auto refuses = [](const auto& call, const char* words) {
    EXPECT_THAT(call, ThrowsMessage<Error>(HasSubstr(words)));
  };
  refuses([&] { graph.map(kAdd, {x, graph.input(DType::kF32, {2})}); }, "cannot broadcast");
  refuses([&] { graph.map(kAdd, {x, graph.integer(1)}); }, "expected I64");
  refuses([&] { graph.slice(x, 1, 2, 2); }, "has no 2 places");
  refuses([&] { graph.reduce(kAdd, x, {2}); }, "no axis 2");
  refuses([&] { graph.output(x, {1, 1}); }, "cannot have the strides");
  refuses([&] { graph.input(DType::kF32, {1 << 30, 1 << 30}); }, "2^48");
  refuses([&] { Stencil(softmax_graph(4, 4), Device::kCpu); }, "no stencil");
}

TEST(GeneratedPlan, NvrtcCompilesEachKindOfKernel) {
  if (cuda::compile_kernel == nullptr) GTEST_SKIP() << "this build has no NVRTC";
  const OwnCache cache;
  const gen::Target gpu = gen::target_for(Device::kCuda);
  for (const gen::Source& source :
       {gen::Source{explain(softmax_graph(kRows, kWidth), Device::kCuda)[0].source, 32},
        gen::Source{explain(messages_graph(), Device::kCuda)[0].source, 32},
        gen::stencil_source(wave_graph(), gpu, {2, 2, 4, 4, 32}),
        gen::Source{gen::prelude::probe, 32}}) {
    EXPECT_THAT(cuda::compile_kernel(source.whole(gpu), 90), testing::StartsWith("\177ELF"));
  }
}

}  // namespace
}  // namespace tare
