// How the CPU's matmul brings x into the type that a format multiplies by.
#if defined(TARE_KERNELS_MATMUL_CPU_PROLOGUE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_KERNELS_MATMUL_CPU_PROLOGUE_INL_H
#undef TARE_KERNELS_MATMUL_CPU_PROLOGUE_INL_H
#else
#define TARE_KERNELS_MATMUL_CPU_PROLOGUE_INL_H
#endif

#include <array>
#include <utility>
#include <vector>

#include "kernels/experts/cpu/experts.h"
#include "kernels/matmul/cpu/codebook_product-inl.h"
#include "kernels/matmul/cpu/integer_product-inl.h"
#include "kernels/matmul/cpu/product-inl.h"
#include "kernels/matmul/cpu/scaled_product-inl.h"
#include "kernels/rows/cpu/norm_rope-inl.h"
#include "layouts/ggml/cpu-inl.h"
#include "layouts/groups/reader-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

/// x for a format. `memory` has scratch_floats(x), and `convert` fills it a row at a time.
template <class Format>
struct Operand {
  static constexpr std::array<std::string_view, kBlockings.size()> kVariants = [] {
    std::array<std::string_view, kBlockings.size()> names;
    std::ranges::transform(kBlockings, names.begin(), &Blocking::name);
    return names;
  }();

  static int64_t scratch_floats(const Rows& /*x*/) { return 0; }
  void convert(const Format& /*format*/, int /*row*/) const {}

  /// Adds the product of a panel and `count` rows from `first` on.
  template <class Reader>
  void multiply(const Reader& panel, int columns, int first, int count, float* sums,
                int variant) const {
    add_product(panel, columns, {x.row(first), x.stride, sums, kPanelRows, count},
                variant < 0 ? usual_blocking(count) : kBlockings[variant]);
  }

  Rows x;
  float* memory;
};

template <class Code>
struct Operand<GroupPanels<Code>> : ByteOperand {
  void convert(const GroupPanels<Code>& /*format*/, int row) const {
    round_row(row, GroupReader<Code>::kForm);
  }
};

template <>
struct Operand<ggml::Panels> : ByteOperand {
  void convert(const ggml::Panels& format, int row) const {
    round_row(row, form_of(format.type()));
  }

  void multiply(BlockPanel blocks, int columns, int first, int count, float* sums,
                int variant) const {
    BlockScales scratch;
    ggml::with_index_of(blocks.matrix.type(), [&](auto index) HWY_ATTR {
      ByteOperand::multiply(BlockReader<index>(blocks.matrix, blocks.panel, scratch), columns,
                            first, count, sums, variant);
    });
  }
};

template <class Code>
requires(!Code::kIsFloat) struct Operand<ScaledPanels<Code>> : ShortOperand {
};

template <>
struct Operand<codebook::Panels> : CodebookOperand {};

/// A call's operand, for each worker. They share one, unless the rows have a norm or are routed.
/// Then each makes its own as it comes to a work tile, which is quicker than meeting over a few
/// rows, and leaves an expert's rows in the cache of the core that needs them.
template <class Format>
class Operands {
 public:
  Operands(dev::Cpu& device, const Format& format, const MatmulArguments& call)
      : device_(device), format_(format), call_(call) {
    if (call.norm.weights != nullptr || call.routing.is_set()) {
      made_.resize(device.pool.threads());
      return;
    }
    const int64_t floats = Operand<Format>::scratch_floats(call.x);
    if (floats == 0) return;
    shared_.memory = device.shared_scratch(floats);
    device.pool.run(call.x.count, [&](int row, int) HWY_ATTR { shared_.convert(format, row); });
  }

  /// An operand, and the row in it at which the work tile begins.
  std::pair<Operand<Format>, int> of(int worker, const cpu::WorkTile& work_tile) {
    if (made_.empty()) return {shared_, work_tile.first};
    // The spare columns keep rows out of each other's sets of the cache.
    Rows x{nullptr, DType::kF32, work_tile.count, call_.x.width,
           round_up(call_.x.width, kRowAlignment) + kRowAlignment};
    x.data = device_.scratch(worker, x.count * x.stride + Operand<Format>::scratch_floats(x));
    const Operand<Format> own{x, x.row(x.count)};
    if (made_[worker] == &work_tile) return {own, 0};
    made_[worker] = &work_tile;
    for (int i = 0; i < x.count; ++i) {
      const int row = work_tile.out_row(i);
      const float* from =
          call_.x.row(call_.routing.is_set() ? call_.routing.row_in(call_.x, row) : row);
      if (call_.norm.weights != nullptr) {
        normalise(call_.norm, x.width, from, x.row(i));
      } else {
        std::copy_n(from, x.width, x.row(i));
      }
      std::fill(x.row(i) + x.width, x.row(i + 1), 0);
      own.convert(format_, i);
    }
    return {own, 0};
  }

 private:
  dev::Cpu& device_;
  const Format& format_;
  const MatmulArguments& call_;
  Operand<Format> shared_{call_.x, nullptr};
  std::vector<const cpu::WorkTile*> made_;  // For each worker, the work tile that its own holds.
};

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
