// The codecs' kernels for the CPU. A group is worked on in arrays of fixed size: Highway does the
// rotation, and the compiler turns the loops over codes.h into each target's vector code.
#include <algorithm>
#include <cstring>

#include "codecs/wire/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codecs/wire/cpu.cpp"
#include <hwy/foreach_target.h>

#include "core/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {
namespace {

using namespace comm;

constexpr hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> kHalves;
constexpr hn::Rebind<uint16_t, hn::ScalableTag<float>> kShorts;

HWY_INLINE Floats load_widened(const float* from) { return load(from); }

HWY_INLINE void store_narrowed(Floats values, float* to) { store(values, to); }

HWY_INLINE Floats load_widened(const BFloat16* from) {
  const auto bits = hn::LoadU(kShorts, reinterpret_cast<const uint16_t*>(from));
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(kWords, bits)));
}

/// As `narrow` does it. Highway's own conversion truncates.
HWY_INLINE void store_narrowed(Floats values, BFloat16* to) {
  constexpr hn::ScalableTag<int32_t> kInts;
  const auto bits = hn::BitCast(kWords, values);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1));
  const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, hn::Set(kWords, 0x7fff)), odd));
  const auto upper = hn::IfThenElse(hn::RebindMask(kInts, hn::IsNaN(values)),
                                    hn::Set(kInts, 0x7fff), hn::BitCast(kInts, rounded));
  hn::StoreU(hn::DemoteTo(kShorts, upper), kShorts, reinterpret_cast<uint16_t*>(to));
}

// Highway's halves for SSSE3 know no infinity.

HWY_INLINE Floats load_widened(const Float16* from) {
  if constexpr (HWY_TARGET != HWY_SSSE3) {
    return hn::PromoteTo(kFloats,
                         hn::LoadU(kHalves, reinterpret_cast<const hwy::float16_t*>(from)));
  }
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = widen(from[i]);
  return load(lanes);
}

HWY_INLINE void store_narrowed(Floats values, Float16* to) {
  if constexpr (HWY_TARGET != HWY_SSSE3) {
    return hn::StoreU(hn::DemoteTo(kHalves, values), kHalves,
                      reinterpret_cast<hwy::float16_t*>(to));
  }
  float lanes[kLanes];
  store(values, lanes);
  for (int i = 0; i < kLanes; ++i) to[i] = narrow<Float16>(lanes[i]);
}

/// The N values from `first` on: in place, or padded with zeros in `spare`.
template <class T, int N>
HWY_INLINE const T* group_at(const Values& values, int64_t first, T (&spare)[N]) {
  const T* from = static_cast<const T*>(values.data) + first;
  if (HWY_LIKELY(values.count - first >= N)) return from;
  std::memset(spare, 0, sizeof spare);
  std::memcpy(spare, from, (values.count - first) * sizeof(T));
  return spare;
}

template <class T, int N>
HWY_INLINE void put_group(const T (&group)[N], const Values& values, int64_t first) {
  T* to = static_cast<T*>(values.data) + first;
  if (HWY_LIKELY(values.count - first >= N)) {
    std::memcpy(to, group, sizeof group);
  } else {
    std::memcpy(to, group, (values.count - first) * sizeof(T));
  }
}

/// Sets x to the values from `first` on, or adds them to it.
template <bool Adds = false, int N>
void read_floats(const Values& values, int64_t first, float (&HWY_RESTRICT x)[N]) {
  with_type(values.dtype, [&]<class T>(T) HWY_ATTR {
    T spare[N];
    const T* from = group_at(values, first, spare);
    for (int i = 0; i < N; i += kLanes) {
      const Floats read = load_widened(from + i);
      store(Adds ? hn::Add(load(x + i), read) : read, x + i);
    }
  });
}

template <int N>
void write_floats(const float (&x)[N], float scale, const Values& values, int64_t first) {
  with_type(values.dtype, [&]<class T>(T) HWY_ATTR {
    T spare[N];
    T* to = values.count - first >= N ? static_cast<T*>(values.data) + first : spare;
    for (int i = 0; i < N; i += kLanes) store_narrowed(hn::Mul(load(x + i), splat(scale)), to + i);
    if (to == spare) put_group(spare, values, first);
  });
}

/// The butterflies between a vector's lanes that lie `Distance` apart, and all further ones.
template <int Distance = 1>
HWY_INLINE Floats rotate_lanes(Floats own) {
  if constexpr (Distance == kLanes) {
    return own;
  } else {
    constexpr hn::ScalableTag<int32_t> kInts;
    const auto lanes = hn::Iota(kInts, 0);
    const auto bit = hn::Set(kInts, Distance);
    const Floats signs =
        hn::IfThenElse(hn::RebindMask(kFloats, hn::TestBit(lanes, bit)), splat(-1), splat(1));
    const Floats partner =
        Distance == 1 ? hn::Shuffle2301(own)
        : Distance == 2
            ? hn::Shuffle1032(own)
            : hn::TableLookupLanes(own, hn::IndicesFromVec(kFloats, hn::Xor(lanes, bit)));
    return rotate_lanes<2 * Distance>(hn::MulAdd(own, signs, partner));
  }
}

HWY_INLINE void rotate(float (&x)[kScaledGroup], float factor) {
  constexpr int kVectors = kScaledGroup / kLanes;
  Floats v[kVectors];
  for (int i = 0; i < kVectors; ++i) {
    v[i] = rotate_lanes(hn::Mul(load(x + i * kLanes), splat(factor)));
  }
  HWY_UNROLL(5)
  for (int distance = 1; distance < kVectors; distance *= 2) {
    HWY_UNROLL(16)
    for (int pair = 0; pair < kVectors / 2; ++pair) {
      const int i = pair / distance * 2 * distance + pair % distance;
      const Floats lower = v[i];
      v[i] = hn::Add(lower, v[i + distance]);
      v[i + distance] = hn::Sub(lower, v[i + distance]);
    }
  }
  for (int i = 0; i < kVectors; ++i) store(v[i], x + i * kLanes);
}

template <int Bits, int N>
HWY_INLINE void write_codes(const uint8_t (&codes)[N], std::byte* HWY_RESTRICT to) {
  if constexpr (Bits == 8) {
    std::memcpy(to, codes, N);
  } else {
    uint16_t pairs[N / 2];
    std::memcpy(pairs, codes, N);
    for (int i = 0; i < N / 2; ++i) to[i] = static_cast<std::byte>(pairs[i] | pairs[i] >> 4);
  }
}

template <int Bits, int N>
HWY_INLINE void read_codes(const std::byte* from, uint8_t (&codes)[N]) {
  if constexpr (Bits == 8) {
    for (int i = 0; i < N; i += kVectorBytes) {
      hn::StoreU(hn::LoadU(kBytes, reinterpret_cast<const uint8_t*>(from) + i), kBytes, codes + i);
    }
  } else {
    for (int i = 0; i < N / 2; ++i) {
      codes[2 * i] = static_cast<uint8_t>(from[i]) & 15;
      codes[2 * i + 1] = static_cast<uint8_t>(from[i]) >> 4;
    }
  }
}

template <class Levels>
void quantise_as(const Values& values, std::byte* frame) {
  std::byte* scales = frame + Scaling<Levels>::scales_offset(values.count);
  for (int64_t group = 0; group * kScaledGroup < values.count; ++group) {
    HWY_ALIGN float x[kScaledGroup];
    read_floats(values, group * kScaledGroup, x);
    if constexpr (Levels::kRotated) rotate(x, 1.0F / kScaledGroup);
    uint32_t peak = 0;
    for (const float value : x) peak = std::max(peak, magnitude_bits(value));
    const Scaling<Levels> scaling(peak);
    uint8_t codes[kScaledGroup];
    for (int i = 0; i < kScaledGroup; ++i) codes[i] = scaling.code(x[i]);
    write_codes<Levels::kBits>(codes, frame + group * scaling.kCodeBytes);
    std::memcpy(scales + 4 * group, &scaling.scale, 4);
  }
}

template <class Levels>
void dequantise_as(const std::byte* frame, const Values& values) {
  const std::byte* scales = frame + Scaling<Levels>::scales_offset(values.count);
  for (int64_t group = 0; group * kScaledGroup < values.count; ++group) {
    uint8_t codes[kScaledGroup];
    read_codes<Levels::kBits>(frame + group * Scaling<Levels>::kCodeBytes, codes);
    HWY_ALIGN float x[kScaledGroup];
    for (int i = 0; i < kScaledGroup; ++i) x[i] = Levels::level(codes[i]);
    if constexpr (Levels::kRotated) rotate(x, 1);
    float scale = 0;
    std::memcpy(&scale, scales + 4 * group, 4);
    write_floats(x, scale, values, group * kScaledGroup);
  }
}

/// T is an unsigned integer as wide as a value.
template <class T>
int64_t pack_as(const Values& values, std::byte* frame, int64_t room) {
  constexpr int kShift = 8 * sizeof(T) - 16;
  const ExactPlanes planes(values.dtype, values.count);
  int64_t patches = 0;
  for (int64_t first = 0; first < values.count; first += kExactGroup) {
    T spare[kExactGroup];
    const T* group = group_at(values, first, spare);
    uint8_t low[kExactGroup];
    uint8_t high[kExactGroup];
    for (int i = 0; i < kExactGroup; ++i) {
      low[i] = group[i] >> kShift;
      high[i] = group[i] >> (kShift + 8);
    }
    std::memcpy(frame + first, low, sizeof low);
    if constexpr (kShift > 0) {
      uint16_t halves[kExactGroup];
      for (int i = 0; i < kExactGroup; ++i) halves[i] = group[i];
      std::memcpy(frame + planes.lower_halves + 2 * first, halves, sizeof halves);
    }
    uint8_t top = 0;
    uint8_t least = 127;
    for (const uint8_t byte : high) {
      top = std::max<uint8_t>(top, byte & 127);
      least = std::min<uint8_t>(least, byte & 127);
    }
    const Window window{top, least};
    std::memcpy(frame + planes.windows + first / kExactGroup * 2, &window, 2);
    uint8_t codes[kExactGroup];
    uint8_t missed[kExactGroup];
    for (int i = 0; i < kExactGroup; ++i) {
      codes[i] = window.code(high[i]);
      missed[i] = window.high_byte(codes[i]) != high[i];
    }
    write_codes<4>(codes, frame + planes.codes + first / 2);
    for (int i = 0; const void* next = std::memchr(missed + i, 1, kExactGroup - i); ++i) {
      if (patches == room) return room + 1;
      i = static_cast<const uint8_t*>(next) - missed;
      const uint32_t patch = patch_for(first + i, {static_cast<uint16_t>(high[i] << 8)});
      std::memcpy(frame + planes.patches + 4 * patches++, &patch, 4);
    }
  }
  return patches;
}

template <class T>
void unpack_as(const std::byte* frame, int64_t patches, const Values& values) {
  const ExactPlanes planes(values.dtype, values.count);
  for (int64_t first = 0; first < values.count; first += kExactGroup) {
    Window window{};
    std::memcpy(&window, frame + planes.windows + first / kExactGroup * 2, 2);
    uint8_t codes[kExactGroup];
    read_codes<4>(frame + planes.codes + first / 2, codes);
    for (uint8_t& code : codes) code = window.high_byte(code);
    T group[kExactGroup];
    for (int i = 0; i < kExactGroup; ++i) {
      group[i] = codes[i] << 8 | static_cast<uint8_t>(frame[first + i]);
    }
    if constexpr (sizeof(T) == 4) {
      uint16_t halves[kExactGroup];
      std::memcpy(halves, frame + planes.lower_halves + 2 * first, sizeof halves);
      for (int i = 0; i < kExactGroup; ++i) group[i] = group[i] << 16 | halves[i];
    }
    put_group(group, values, first);
  }
  for (int64_t i = 0; i < patches; ++i) {
    uint32_t patch = 0;
    std::memcpy(&patch, frame + planes.patches + 4 * i, 4);
    apply_patch(patch, static_cast<uint8_t*>(values.data), sizeof(T), values.count);
  }
}

}  // namespace

void sum(std::span<const Values> terms, float scale, const Values& out) {
  int64_t first = 0;
  if (terms.size() == 2 && terms[0].dtype == out.dtype && terms[1].dtype == out.dtype) {
    with_type(out.dtype, [&]<class T>(T) HWY_ATTR {
      const auto* left = static_cast<const T*>(terms[0].data);
      const auto* right = static_cast<const T*>(terms[1].data);
      auto* to = static_cast<T*>(out.data);
      const int64_t whole = out.count - out.count % kLanes;
      const Floats factor = splat(scale);
      for (int64_t i = 0; i < whole; i += kLanes) {
        const Floats both = hn::Add(load_widened(left + i), load_widened(right + i));
        store_narrowed(hn::Mul(both, factor), to + i);
      }
      first = whole;
    });
  }
  for (; first < out.count; first += kSparseGroup) {
    HWY_ALIGN float sums[kSparseGroup];
    read_floats(terms[0], first, sums);
    for (const Values& term : terms.subspan(1)) read_floats<true>(term, first, sums);
    write_floats(sums, scale, out, first);
  }
}

void keep_error(float* wanted, const float* got, int64_t count) {
  for (int64_t i = 0; i < count; ++i) wanted[i] = finite_error(wanted[i], got[i]);
}

void quantise_frame(Quantiser quantiser, const Values& values, std::byte* frame) {
  with_levels(quantiser, [&]<class Levels>(Levels) { quantise_as<Levels>(values, frame); });
}

void dequantise_frame(Quantiser quantiser, const std::byte* frame, const Values& values) {
  with_levels(quantiser, [&]<class Levels>(Levels) { dequantise_as<Levels>(frame, values); });
}

void sparsify(int kept, const Values& values, std::byte* frame) {
  for (int64_t first = 0; first < values.count; first += kSparseGroup) {
    HWY_ALIGN float x[kSparseGroup];
    read_floats(values, first, x);
    uint32_t ranks[kSparseGroup];
    for (int i = 0; i < kSparseGroup; ++i) ranks[i] = rank_of_entry(sparse_entry(x[i], i));
    // Subtracting the last one taken wraps those below it round to the top.
    uint32_t taken = 0;
    for (int turn = 0; turn < kept; ++turn, frame += 4) {
      uint32_t best = 0;
      for (const uint32_t rank : ranks) best = std::max(best, rank - taken);
      taken += best;
      const uint32_t entry = entry_of_rank(taken);
      std::memcpy(frame, &entry, 4);
    }
  }
}

void densify(int kept, const std::byte* frame, const Values& values) {
  for (int64_t first = 0; first < values.count; first += kSparseGroup) {
    HWY_ALIGN float x[kSparseGroup] = {};
    for (int turn = 0; turn < kept; ++turn, frame += 4) {
      uint32_t entry = 0;
      std::memcpy(&entry, frame, 4);
      x[place_of(entry)] = value_of(entry);
    }
    write_floats(x, 1, values, first);
  }
}

int64_t pack_frame(const Values& values, std::byte* frame, int64_t room) {
  return (values.dtype == DType::kF32 ? pack_as<uint32_t> : pack_as<uint16_t>)(values, frame, room);
}

void unpack_frame(const std::byte* frame, int64_t patches, const Values& values) {
  (values.dtype == DType::kF32 ? unpack_as<uint32_t> : unpack_as<uint16_t>)(frame, patches, values);
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include "device/dispatch.h"

namespace tare {

HWY_EXPORT(sum);
HWY_EXPORT(keep_error);
HWY_EXPORT(quantise_frame);
HWY_EXPORT(dequantise_frame);
HWY_EXPORT(sparsify);
HWY_EXPORT(densify);
HWY_EXPORT(pack_frame);
HWY_EXPORT(unpack_frame);

using comm::Quantiser;
using comm::Values;

void cpu::sum(dev::Cpu& /*device*/, std::span<const Values> terms, float scale, const Values& out) {
  TARE_DISPATCH(sum)(terms, scale, out);
}

void cpu::keep_error(dev::Cpu& /*device*/, float* wanted, const float* got, int64_t count) {
  TARE_DISPATCH(keep_error)(wanted, got, count);
}

void cpu::quantise_frame(dev::Cpu& /*device*/, Quantiser quantiser, const Values& values,
                         std::byte* frame) {
  TARE_DISPATCH(quantise_frame)(quantiser, values, frame);
}

void cpu::dequantise_frame(dev::Cpu& /*device*/, Quantiser quantiser, const std::byte* frame,
                           const Values& values) {
  TARE_DISPATCH(dequantise_frame)(quantiser, frame, values);
}

void cpu::sparsify(dev::Cpu& /*device*/, int kept, const Values& values, std::byte* frame) {
  TARE_DISPATCH(sparsify)(kept, values, frame);
}

void cpu::densify(dev::Cpu& /*device*/, int kept, const std::byte* frame, const Values& values) {
  TARE_DISPATCH(densify)(kept, frame, values);
}

int64_t cpu::pack_frame(dev::Cpu& /*device*/, const Values& values, std::byte* frame,
                        int64_t room) {
  return TARE_DISPATCH(pack_frame)(values, frame, room);
}

void cpu::unpack_frame(dev::Cpu& /*device*/, const std::byte* frame, int64_t patches,
                       const Values& values) {
  TARE_DISPATCH(unpack_frame)(frame, patches, values);
}

}  // namespace tare
#endif
