// The product of a panel of groups and some rows, in integers: x is rounded to bytes in the same
// groups, and only the sum of each group meets a float.
#if defined(TARE_KERNELS_MATMUL_CPU_INTEGER_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_KERNELS_MATMUL_CPU_INTEGER_PRODUCT_INL_H
#undef TARE_KERNELS_MATMUL_CPU_INTEGER_PRODUCT_INL_H
#else
#define TARE_KERNELS_MATMUL_CPU_INTEGER_PRODUCT_INL_H
#endif

#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <numeric>
#include <string_view>

#include "core/view.h"
#include "layouts/quads-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

/// Thirty-two elements of x, as `scale` times bytes from -127 to 127.
struct RoundedGroup {
  int8_t bytes[kGroupColumns];
  float scale;
  /// For each run of columns, the sum of its bytes. Beside mins it is a float. Otherwise it is an
  /// integer, times what takes the offset of the levels out of their product with these bytes.
  uint32_t sums[2];
};

struct Rounding {
  float scale;
  int32_t sum;  ///< Of the integers.
};

/// Writes a group of x as a scale times integers, of which the largest fills its type.
template <class Integer>
HWY_INLINE Rounding round_to_integers(const float* x, Integer* to) {
  Floats largest = splat(0);
  Floats poison = splat(0);  // Zero times an element is NaN unless the element is finite.
  for (int i = 0; i < kGroupColumns; i += kLanes) {
    largest = hn::Max(largest, hn::Abs(load(x + i)));
    poison = hn::MulAdd(load(x + i), splat(0), poison);
  }
  const float scale = max_of(largest) / std::numeric_limits<Integer>::max() + sum_of(poison);
  const Floats inverse = splat(scale > 1e-36F ? 1 / scale : 0);
  const hn::Rebind<Integer, hn::ScalableTag<float>> narrow_lanes;
  Ints sums = hn::Zero(kInts);
  for (int i = 0; i < kGroupColumns; i += kLanes) {
    const Ints rounded = hn::NearestInt(hn::Mul(load(x + i), inverse));
    hn::StoreU(hn::DemoteTo(narrow_lanes, rounded), narrow_lanes, to + i);
    sums = hn::Add(sums, rounded);
  }
  return {scale, hn::GetLane(hn::SumOfLanes(kInts, sums))};
}

/// What add_quads sees added to each level.
constexpr int offset_in_quads(QuadForm form) {
  return form.largest == 0 && !kQuadsAreSigned ? 128 : form.offset;
}

HWY_INLINE RoundedGroup round_group(const float* x, QuadForm form) {
  RoundedGroup group{};
  const Rounding rounding = round_to_integers(x, group.bytes);
  group.scale = rounding.scale;
  const int last =
      form.runs == 1 ? 0 : std::reduce(group.bytes + kGroupColumns / 2, std::end(group.bytes), 0);
  const auto prepared = [&](int sum) {
    return form.has_mins ? bit_cast<uint32_t>(static_cast<float>(sum))
                         : static_cast<uint32_t>(-offset_in_quads(form) * sum);
  };
  group.sums[0] = prepared(rounding.sum - last);
  group.sums[1] = prepared(last);
  return group;
}

/// As Product, for an x of [group][row].
struct IntegerProduct {
  const RoundedGroup* x;
  int64_t group_stride;
  float* sums;  ///< [count][kPanelRows]
  int count;
};

/// Four bytes in every lane. Floats, unlike integers, are broadcast straight from memory.
HWY_INLINE Floats splat_word(const void* word) {
  float four = 0;
  std::memcpy(&four, word, sizeof four);
  return splat(four);
}

/// Parts that are multiplied together, and so share what is loaded of x.
constexpr int kSides = kRegisters / 16;

/// Adds a group's product with `Rows` rows of x to their sums. `Fused` is whether by add_quads.
template <QuadForm Form, bool Fused, int Rows>
HWY_INLINE void add_group(const QuadGroup* weights, const RoundedGroup* x, float* sums) {
  constexpr int kRunQuads = kQuads / Form.runs;
  constexpr bool kIsSigned = Form.largest == 0;
  constexpr bool kCorrects = (Fused ? offset_in_quads(Form) : Form.offset) != 0;
  // Without add_quads, as many quads are added in 16 bits as cannot overflow them.
  constexpr int kSteps =
      kIsSigned ? 1
                : std::min<int>(kRunQuads,
                                std::bit_floor(32767U / (2 * std::max(Form.largest, 1) * 127)));
  constexpr int kSums = Rows * kSides;
  Floats totals[kSums];
#pragma GCC unroll 2
  for (int run = 0; run < Form.runs; ++run) {
    Ints dots[kSums];
    Shorts partial[kSums];
#pragma GCC unroll 16
    for (int i = 0; i < kSums; ++i) {
      dots[i] =
          kCorrects ? hn::BitCast(kInts, splat_word(&x[i / kSides].sums[run])) : hn::Zero(kInts);
    }
#pragma GCC unroll 8
    for (int quad = run * kRunQuads; quad < (run + 1) * kRunQuads; ++quad) {
#pragma GCC unroll 16
      for (int i = 0; i < kSums; ++i) {
        const Bytes levels = weights[i % kSides].quads[quad];
        const Bytes bytes =
            hn::BitCast(kBytes, splat_word(x[i / kSides].bytes + int64_t{4} * quad));
        if constexpr (Fused) {
          dots[i] = add_quads(dots[i], levels, bytes);
        } else {
          const Shorts pairs =
              kIsSigned ? multiply_signed_pairs(levels, bytes) : multiply_pairs(levels, bytes);
          partial[i] = quad % kSteps == 0 ? pairs : hn::Add(partial[i], pairs);
          if (quad % kSteps == kSteps - 1) dots[i] = hn::Add(dots[i], add_pairs(partial[i]));
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSums; ++i) {
      const QuadGroup& side = weights[i % kSides];
      const Floats dot = hn::ConvertTo(kFloats, dots[i]);
      totals[i] =
          run == 0 ? hn::Mul(dot, side.scales[0]) : hn::MulAdd(dot, side.scales[run], totals[i]);
      if constexpr (Form.has_mins) {
        totals[i] = hn::MulAdd(splat_word(&x[i / kSides].sums[run]), side.mins[run], totals[i]);
      }
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kSums; ++i) {
    float* to = sums + int64_t{i / kSides} * kPanelRows + int64_t{i % kSides} * kLanes;
    store(hn::MulAdd(totals[i], splat(x[i / kSides].scale), load(to)), to);
  }
}

/// A group's quads stay in registers while all the rows pass, so one loop serves every batch.
template <bool Fused, class Reader>
HWY_NOINLINE void add_groups(const Reader& start, int columns, IntegerProduct product) {
  constexpr QuadForm kForm = Reader::kForm;
  constexpr int kTogether = Fused ? 4 / kForm.runs : 1;
  Reader reader = start;
  for (int left = 0; left < columns; left += kGroupColumns, product.x += product.group_stride) {
    reader.start_group();
#pragma GCC unroll 1
    for (int part = 0; part < kParts; part += kSides) {
      QuadGroup weights[kSides];
#pragma GCC unroll 2
      for (int side = 0; side < kSides; ++side) {
        weights[side] = reader.decode(part + side);
        if constexpr (Fused && offset_in_quads(kForm) != kForm.offset) {
#pragma GCC unroll 8
          for (Bytes& quad : weights[side].quads) quad = hn::Xor(quad, hn::Set(kBytes, 128));
        }
      }
      const RoundedGroup* x = product.x;
      const RoundedGroup* const end = x + product.count;
      float* sums = product.sums + int64_t{part} * kLanes;
      for (; kTogether > 1 && end - x >= kTogether;
           x += kTogether, sums += int64_t{kTogether} * kPanelRows) {
        add_group<kForm, Fused, kTogether>(weights, x, sums);
      }
      for (; x < end; ++x, sums += kPanelRows) add_group<kForm, Fused, 1>(weights, x, sums);
    }
    reader.end_group();
  }
}

/// What the Operands of formats that yield quads share.
struct ByteOperand {
  /// Integers are exact, so add_quads changes no bit. Without it, both are the first.
  static constexpr std::array<std::string_view, 2> kVariants = {"byte-pairs", "byte-quads"};

  static int64_t scratch_floats(const Rows& x) {
    return int64_t{sizeof(RoundedGroup)} / 4 * ceil_div(x.width, kGroupColumns) * x.count;
  }

  void round_row(int row, QuadForm form) const {
    for (int64_t group = 0; group < ceil_div(x.width, kGroupColumns); ++group) {
      rounded()[group * x.count + row] = round_group(x.row(row) + group * kGroupColumns, form);
    }
  }

  template <class Reader>
  void multiply(const Reader& panel, int columns, int first, int count, float* sums,
                int variant) const {
    // So many rows' sums and groups stay in the first-level cache.
    constexpr int kMostRows = 88;
    for (int row = 0; row < count; row += kMostRows, sums += int64_t{kMostRows} * kPanelRows) {
      const IntegerProduct rows{rounded() + first + row, x.count, sums,
                                std::min(kMostRows, count - row)};
      if (variant != 0 && has_quad_products()) {
        add_groups<kMayHaveQuadProducts>(panel, columns, rows);
      } else {
        add_groups<false>(panel, columns, rows);
      }
    }
  }

  [[nodiscard]] RoundedGroup* rounded() const { return reinterpret_cast<RoundedGroup*>(memory); }

  Rows x;
  float* memory;
};

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
