// The CPU's matmul, which is generic over layouts.
#include <cstring>

#include "kernels/experts/cpu/experts.h"
#include "kernels/matmul/matmul.h"
#include "layouts/encodings.h"
#include "tare/error.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/matmul/cpu/matmul.cpp"
#include <hwy/foreach_target.h>

#include "kernels/matmul/cpu/epilogue-inl.h"
#include "kernels/matmul/cpu/prologue-inl.h"
#include "kernels/matmul/cpu/untransposed-inl.h"
#include "registry/cpu-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {
namespace {

// A task is one panel and at most this many rows of x.
constexpr int kTaskRows = 264;
constexpr int kFinishAhead = 8;
static_assert(kExpertRowMultiple % kPanelRows == 0);

template <class Format>
class Matrix final : public PackedMatrix {
 public:
  Matrix(dev::Cpu& device, Format format) : device_(device), format_(std::move(format)) {}

  [[nodiscard]] Info info() const override {
    return {layout_name(format_), kDTypeOf<Element>, shape().rows, shape().columns,
            format_.bytes()};
  }

  void run(const MatmulArguments& call) const override {
    const Routing& routing = call.routing;
    const int panels = shape().panels() / (routing.is_set() ? routing.experts.count : 1);
    const int columns = shape().padded_columns();
    const cpu::WorkTiles work_tiles(call, kTaskRows);
    Operands<Format> operands(device_, format_, call);
    device_.pool.run(panels * work_tiles.count(), [&](int task, int worker) HWY_ATTR {
      const cpu::WorkTile& work_tile = work_tiles[task / panels];
      const int panel = task % panels;
      HWY_ALIGN float sums[kTaskRows][kPanelRows];
      std::memset(sums, 0, work_tile.count * sizeof sums[0]);
      const auto [operand, first] = operands.of(worker, work_tile);
      for (int i = 0; i < std::min(kFinishAhead, work_tile.count); ++i)
        prefetch_finish(call, work_tile.out_row(i), panel);
      operand.multiply(reader_of(format_, work_tile.expert * panels + panel), columns, first,
                       work_tile.count, sums[0], call.variant);
      for (int i = 0; i < work_tile.count; ++i) {
        if (i + kFinishAhead < work_tile.count)
          prefetch_finish(call, work_tile.out_row(i + kFinishAhead), panel);
        finish(call, work_tile.out_row(i), panel, sums[i]);
      }
    });
  }

  void multiply_untransposed(const Rows& x, const Rows& out) const override {
    if constexpr (kKeepsBf16<Format>) return multiply_bands(device_.pool, format_, x, out);
    PackedMatrix::multiply_untransposed(x, out);
  }

  [[nodiscard]] std::span<const std::string_view> variants() const override {
    return Operand<Format>::kVariants;
  }

  void gather(const int32_t* rows, const Rows& out) const override {
    device_.pool.run(out.count, [&](int index, int) HWY_ATTR {
      gather_row(rows[index], out.row(index), out.width);
    });
  }

  void unpack(std::span<std::byte> into) const override {
    const int columns = shape().columns;
    unpack_rows(0, {into.data(), kDTypeOf<Element>, shape().rows, columns, columns});
  }

  void unpack_rows(int first, const Rows& out) const override {
    device_.pool.run(ceil_div(out.count, kPanelRows), [&](int index, int) {
      const int panel = first / kPanelRows + index;
      if constexpr (kKeepsBf16<Format>) {
        return unpack_panel(reader_of(format_, panel),
                            out.slice(index * kPanelRows, shape().rows_in(panel)));
      }
      std::vector<Element> rows(shape().panel_elements());
      format_.decode_panel(panel, rows);
      for (int row = 0; row < shape().rows_in(panel); ++row) {
        std::memcpy(out.row<Element>(index * kPanelRows + row),
                    &rows[row * shape().padded_columns()], out.width * sizeof(Element));
      }
    });
  }

 private:
  using Element = typename Format::Element;

  [[nodiscard]] const PanelShape& shape() const { return format_.shape(); }

  void gather_row(int row, float* to, int columns) const {
    if constexpr (requires { format_.decode_row(row, to); }) {
      format_.decode_row(row, to);
    } else {
      auto reader = reader_of(format_, row / kPanelRows);
      for (int left = 0; left < columns; left += kBlockColumns) {
        const int width = std::min(kBlockColumns, columns - left);
        HWY_ALIGN float widened[kBlockColumns][kPanelRows];
        reader.read(round_up(width, shape().column_multiple),
                    [&](int column, int part, Floats weights) TARE_SIMD_LAMBDA {
                      store(weights, &widened[column][int64_t{part} * kLanes]);
                    });
        for (int i = 0; i < width; ++i) to[left + i] = widened[i][row % kPanelRows];
      }
    }
  }

  dev::Cpu& device_;
  Format format_;
};

}  // namespace

std::unique_ptr<PackedMatrix> pack(dev::Cpu& device, const TensorSource& source, Weights weights) {
  require_matrix(source);
  std::unique_ptr<PackedMatrix> matrix;
  const auto hold = [&]<class Format>(Format format) {
    matrix = std::make_unique<Matrix<Format>>(device, std::move(format));
  };
#define TARE_TRY(folder) \
  if (!matrix) pack_##folder(device, source, weights, hold);
  TARE_EACH_LAYOUT(TARE_TRY)
  if (!matrix) throw Error("no layout holds " + source.name);
  return matrix;
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include "device/dispatch.h"

namespace tare {

HWY_EXPORT(pack);

std::unique_ptr<PackedMatrix> cpu::pack(dev::Cpu& device, const TensorSource& source,
                                        Weights weights) {
  return TARE_DISPATCH(pack)(device, source, weights);
}

}  // namespace tare
#endif
