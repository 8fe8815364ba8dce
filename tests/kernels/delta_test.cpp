#include <cmath>

#include "check/delta_rig.h"
#include "kernels/harness.h"

namespace tare {
namespace {

using Layer = DeltaLayer;
using DeltaRule = On<DeltaRig>;

DeltaShape as_mamba(DeltaShape shape) {
  shape.is_mamba = true;
  return shape;
}

TEST_P(DeltaRule, MatchesTheTextbookOnRealAndRaggedShapes) {
  for (const DeltaShape& shape : {DeltaShape{1, 2, 128, 128, 4},
                                  {2, 4, 37, 19, 3},
                                  {1, 1, 5, 70, 1},
                                  as_mamba({1, 2, 128, 64, 4}),
                                  as_mamba({2, 4, 37, 19, 3})}) {
    const Layer layer(shape, 19);
    float* states = dirty_slots(layer);
    std::vector<float> found = run(layer, states, {{0, 0, 0, 17, 17, 1, 1}});
    std::ranges::copy(run(layer, states, {{0, 17, 17, 19, 19, 1, 1}}), std::back_inserter(found));
    EXPECT_TRUE(is_close(found, layer.expected(), 1e-5)) << shape.key_size;
  }
}

TEST_P(DeltaRule, ChunksDraftsAndSnapshotsChangeNoBit) {
  for (const DeltaShape& shape : {DeltaShape{1, 2, 40, 24, 4}, as_mamba({1, 8, 40, 24, 4})}) {
    SCOPED_TRACE(shape.is_mamba);
    const Layer layer(shape, 40);
    const std::vector<float> whole = run(layer, dirty_slots(layer), {{0, 0, 0, 40, 40, 0, 0}});
    const auto rows = [&](int first, int end) {
      const ptrdiff_t width = layer.shape.value_width();
      return std::vector(whole.begin() + first * width, whole.begin() + end * width);
    };
    float* states = dirty_slots(layer);
    // The fields are first_row, start, position, keep, end, source, target, snapshot and
    // snapshot_at.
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
}

INSTANTIATE_TEST_SUITE_P(, DeltaRule, testing::ValuesIn(all_targets()), name_of_target);

}  // namespace
}  // namespace tare
