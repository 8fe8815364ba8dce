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

HWY_INLINE void round_group(const float* x, QuadForm form, RoundedGroup& group) {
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

/// A tile of sums, which stays in registers through a group, is so many parts by so many rows of x.
constexpr int kSides = std::min(kParts, 4);
constexpr int kTileTokens = kRegisters == 16 ? 3 : 4;

/// A reader's group, as the products want it. `Fused` is whether they are by add_quads.
template <class Reader, bool Fused>
struct LiveGroup {
  [[nodiscard]] HWY_INLINE Bytes levels(int quad, int part) const {
    constexpr bool kFlips = Fused && offset_in_quads(Reader::kForm) != Reader::kForm.offset;
    return hn::Xor(reader.levels(quad, part), hn::Set(kBytes, kFlips ? 128 : 0));
  }
  [[nodiscard]] HWY_INLINE Bytes sizes(int quad, int part) const {
    return sizes_of(levels(quad, part));
  }
  [[nodiscard]] HWY_INLINE Floats scale(int run, int part) const { return reader.scale(run, part); }
  [[nodiscard]] HWY_INLINE Floats min(int run, int part) const { return reader.min(run, part); }

  const Reader& reader;
};

/// The same, decoded once for many rows.
class KeptGroup {
 public:
  template <class Reader, bool Fused>
  HWY_INLINE explicit KeptGroup(LiveGroup<Reader, Fused> live) {
    constexpr QuadForm kForm = Reader::kForm;
#pragma GCC unroll 8
    for (int part = 0; part < kParts; ++part) {
#pragma GCC unroll 8
      for (int quad = 0; quad < kQuads; ++quad) {
        levels_[quad][part] = live.levels(quad, part);
        if (kForm.largest == 0 && !Fused) sizes_[quad][part] = sizes_of(levels_[quad][part]);
      }
#pragma GCC unroll 2
      for (int run = 0; run < kForm.runs; ++run) {
        scales_[run][part] = live.scale(run, part);
        if constexpr (kForm.has_mins) mins_[run][part] = live.min(run, part);
      }
    }
  }

  [[nodiscard]] HWY_INLINE Bytes levels(int quad, int part) const { return levels_[quad][part]; }
  [[nodiscard]] HWY_INLINE Bytes sizes(int quad, int part) const { return sizes_[quad][part]; }
  [[nodiscard]] HWY_INLINE Floats scale(int run, int part) const { return scales_[run][part]; }
  [[nodiscard]] HWY_INLINE Floats min(int run, int part) const { return mins_[run][part]; }

 private:
  Bytes levels_[kQuads][kParts];
  Floats scales_[2][kParts];
  Floats mins_[2][kParts];
  Bytes sizes_[kQuads][kParts];
};

/// The exact products of one run of a group with `Rows` rows of x, as [side][row].
template <QuadForm Form, bool Fused, int Rows, class Group>
HWY_INLINE void multiply_run(const Group& group, int run, int first_part, const RoundedGroup* x,
                             Ints* dots) {
  constexpr int kRunQuads = kQuads / Form.runs;
  constexpr bool kIsSigned = Form.largest == 0;
  constexpr bool kCorrects = (Fused ? offset_in_quads(Form) : Form.offset) != 0;
  // Without add_quads, as many quads are added in 16 bits as cannot overflow them.
  constexpr int kSteps =
      Fused || kIsSigned
          ? 1
          : std::min<int>(kRunQuads,
                          std::bit_floor(32767U / (2 * std::max(Form.largest, 1) * 127)));
  Shorts partial[kSides * Rows];
#pragma GCC unroll 8
  for (int step = 0; step < kRunQuads; ++step) {
    const int quad = run * kRunQuads + step;
    Bytes bytes[Rows];
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) {
      bytes[row] = hn::BitCast(kBytes, splat_word(x[row].bytes + int64_t{4} * quad));
    }
#pragma GCC unroll 4
    for (int side = 0; side < kSides; ++side) {
      const Bytes levels = group.levels(quad, first_part + side);
      const Bytes sizes = kIsSigned && !Fused ? group.sizes(quad, first_part + side) : levels;
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) {
        const int i = side * Rows + row;
        if (step == kSteps - 1) {
          dots[i] = kCorrects ? hn::BitCast(kInts, splat_word(&x[row].sums[run])) : hn::Zero(kInts);
        }
        if constexpr (Fused) {
          dots[i] = add_quads(dots[i], levels, bytes[row]);
          continue;
        }
        const Shorts pairs = kIsSigned ? multiply_signed_pairs(levels, sizes, bytes[row])
                                       : multiply_pairs(levels, bytes[row]);
        partial[i] = settled(step % kSteps == 0 ? pairs : hn::Add(partial[i], pairs));
        if (step % kSteps == kSteps - 1) dots[i] = settled(hn::Add(dots[i], add_pairs(partial[i])));
      }
    }
    // Loading a word again is quicker than keeping it, for which there are no registers.
    asm volatile("" ::: "memory");
  }
}

/// Adds a group's product with `Rows` rows of x to their sums, for kSides parts.
template <QuadForm Form, bool Fused, int Rows, class Group>
HWY_INLINE void add_tile(const Group& group, int first_part, const RoundedGroup* x, float* sums) {
  constexpr int kSums = kSides * Rows;
  Floats totals[kSums];
#pragma GCC unroll 2
  for (int run = 0; run < Form.runs; ++run) {
    Ints dots[kSums];
    multiply_run<Form, Fused, Rows>(group, run, first_part, x, dots);
#pragma GCC unroll 16
    for (int i = 0; i < kSums; ++i) {
      const int part = first_part + i / Rows;
      const Floats dot = hn::ConvertTo(kFloats, dots[i]);
      const Floats scale = group.scale(run, part);
      totals[i] = run == 0 ? hn::Mul(dot, scale) : hn::MulAdd(dot, scale, totals[i]);
      if constexpr (Form.has_mins) {
        totals[i] = hn::MulAdd(splat_word(&x[i % Rows].sums[run]), group.min(run, part), totals[i]);
      }
    }
  }
#pragma GCC unroll 4
  for (int row = 0; row < Rows; ++row) {
    const Floats scale = splat(x[row].scale);
#pragma GCC unroll 4
    for (int side = 0; side < kSides; ++side) {
      float* to = sums + int64_t{row} * kPanelRows + int64_t{first_part + side} * kLanes;
      store(hn::MulAdd(totals[side * Rows + row], scale, load(to)), to);
    }
  }
}

/// Takes tiles of `Rows` rows while they fit, and then smaller ones.
template <QuadForm Form, bool Fused, int Rows>
HWY_INLINE void add_tiles(const KeptGroup& group, const RoundedGroup* x, float* sums, int count) {
  for (; count >= Rows; count -= Rows, x += Rows, sums += int64_t{Rows} * kPanelRows) {
#pragma GCC unroll 1
    for (int part = 0; part < kParts; part += kSides)
      add_tile<Form, Fused, Rows>(group, part, x, sums);
  }
  if constexpr (Rows > 1) add_tiles<Form, Fused, (Rows + 1) / 2>(group, x, sums, count);
}

/// Types of the same form share this code.
template <QuadForm Form, bool Fused>
HWY_NOINLINE void add_kept(const KeptGroup& group, const RoundedGroup* x, float* sums, int count) {
  add_tiles<Form, Fused, kTileTokens>(group, x, sums, count);
}

/// A single row meets each quad as it is decoded. More rows read it from the first-level cache.
template <bool Fused, bool Single, class Reader>
HWY_NOINLINE void add_groups(const Reader& start, int columns, IntegerProduct product) {
  Reader reader = start;
  const LiveGroup<Reader, Fused> group{reader};
  for (int left = 0; left < columns; left += kGroupColumns, product.x += product.group_stride) {
    reader.start_group();
    if constexpr (Single) {
#pragma GCC unroll 2
      for (int part = 0; part < kParts; part += kSides) {
        add_tile<Reader::kForm, Fused, 1>(group, part, product.x, product.sums);
      }
    } else {
      add_kept<Reader::kForm, Fused>(KeptGroup(group), product.x, product.sums, product.count);
    }
    reader.end_group();
  }
}

template <bool Fused, class Reader>
void add_integer_product(const Reader& panel, int columns, const IntegerProduct& product) {
  if (product.count == 1) return add_groups<Fused, true>(panel, columns, product);
  add_groups<Fused, false>(panel, columns, product);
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
      round_group(x.row(row) + group * kGroupColumns, form, rounded()[group * x.count + row]);
    }
  }

  template <class Reader>
  void multiply(const Reader& panel, int columns, int first, int count, float* sums,
                int variant) const {
    // So many rows' sums and groups stay in the first-level cache.
    constexpr int kMostRows = 132;
    for (int row = 0; row < count; row += kMostRows, sums += int64_t{kMostRows} * kPanelRows) {
      const IntegerProduct rows{rounded() + first + row, x.count, sums,
                                std::min(kMostRows, count - row)};
      if (variant != 0 && has_quad_products()) {
        add_integer_product<kMayHaveQuadProducts>(panel, columns, rows);
      } else {
        add_integer_product<false>(panel, columns, rows);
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
