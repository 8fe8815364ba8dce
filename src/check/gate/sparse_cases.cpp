// The cases for the kernels of sparse matrices and tensors.
#include "check/gate/cases.h"
#include "check/sparse_jobs.h"

namespace tare::checks {
namespace {

void expect_all(const SparseRig::Comparisons& comparisons, double tolerance = kF32Tolerance) {
  for (const auto& [what, found, expected] : comparisons)
    expect_close(what, found, expected, tolerance);
}

}  // namespace

Cases sparse_cases(const Subject& subject) {
  const auto in_each_type = [subject](const auto& run) {
    for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF64}) {
      // Enough to cut a row into pieces.
      const int heavy = subject.device->is_gpu() || !subject.is_thorough ? 40 : 1100;
      SparseRig rig(subject.device, {.dtype = dtype, .heavy = heavy, .has_tiles = true});
      expect_all(run(rig), 4 * rig.tolerance());
    }
  };
  const auto attention = [=] {
    in_each_type([](SparseRig& rig) { return rig.attention(2, 5, 24); });
    if (subject.is_thorough) in_each_type([](SparseRig& rig) { return rig.attention(3, 0, 3); });
  };
  const auto paths = [subject] {
    Rig rig(subject.device);
    for (const DType dtype : {DType::kF32, DType::kF64}) expect_all(compare_paths(rig, dtype, 23));
  };
  const auto tensors = [subject] {
    Rig rig(subject.device);
    expect_all(compare_mttkrp(rig, {3, 9, 8, 7}, 200, 24));
    expect_all(compare_mttkrp(rig, {3, 2, 50}, 200, 24));
  };
  return {
      {"sparse products", [=] { in_each_type([](SparseRig& rig) { return rig.products(37); }); }},
      {"sparse attention", attention},
      {"shortest paths", paths},
      {"sparse tensors", tensors}};
}

}  // namespace tare::checks
