// The cases for the kernels of sparse matrices.
#include "check/gate/cases.h"
#include "check/sparse_rig.h"

namespace tare::checks {

Cases sparse_cases(const Subject& subject) {
  const auto check = [subject](const auto& run) {
    for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF64}) {
      // Enough to cut a row into pieces.
      const int heavy = subject.device->is_gpu() || !subject.is_thorough ? 40 : 1100;
      SparseRig rig(subject.device, {.dtype = dtype, .heavy = heavy, .has_tiles = true});
      for (const auto& [what, found, expected] : run(rig)) {
        expect_close(what, found, expected, 4 * rig.tolerance());
      }
    }
  };
  return {{"sparse products", [=] { check([](SparseRig& rig) { return rig.products(37); }); }},
          {"sparse attention", [=] {
             check([](SparseRig& rig) { return rig.attention(2, 5, 24); });
             if (subject.is_thorough) check([](SparseRig& rig) { return rig.attention(3, 0, 3); });
           }}};
}

}  // namespace tare::checks
