// Vectors on a CPU, as GCC's and Clang's vector types. A boolean is an int of all ones or all
// zeros.
template <class T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kLanes * sizeof(T))));
};
template <class T>
using V = typename VectorOf<T>::Type;

/// A bit for each lane.
using Mask = unsigned;
constexpr Mask kAllLanes = (1U << kLanes) - 1;
constexpr bool kIsGpu = false;

template <class X>
constexpr bool kIsVector = sizeof(X) > 8;

template <class X>
INLINE auto first_lane(X x) {
  if constexpr (kIsVector<X>)
    return x[0];
  else
    return x;
}

template <class T>
INLINE V<T> splat(T x) {
  return x - V<T>{};
}

template <class T, class X>
INLINE auto convert(X x) {
#ifdef __AVX2__
  // GCC would widen each half by itself.
  if constexpr (__is_same(X, V<u16>) && __is_same(T, int) && kLanes >= 8) {
    V<int> wide;
    asm("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(x));
    return wide;
  } else
#endif
      if constexpr (__is_same(X, V<u8>) || __is_same(X, V<u16>) || kIsVector<X>)
    return __builtin_convertvector(x, V<T>);
  else
    return static_cast<T>(x);
}

template <class T, class X>
INLINE auto reinterpret(X x) {
  if constexpr (kIsVector<X>)
    return same_bits<V<T>>(x);
  else
    return same_bits<T>(x);
}

/// The boolean for a comparison's result.
template <class X>
INLINE auto truth(X x) {
  if constexpr (kIsVector<X>)
    return convert<int>(x);
  else
    return -int{x};
}

template <class T>
INLINE V<T> lane_numbers() {
  alignas(64) static constexpr T kNumbers[] = {0, 1, 2,  3,  4,  5,  6,  7,
                                               8, 9, 10, 11, 12, 13, 14, 15};
  V<T> numbers;
  __builtin_memcpy(&numbers, kNumbers, sizeof numbers);
  return numbers;
}

INLINE Mask first_lanes(i64 count) { return count >= kLanes ? kAllLanes : (1U << count) - 1; }

template <class X>
INLINE Mask mask_of(X x) {
  Mask mask = 0;
  if constexpr (!kIsVector<X>) {
    mask = x;
  } else {
#if defined(__AVX512DQ__)
    asm("vpmovd2m %1, %0" : "=k"(mask) : "v"(x));
#elif defined(__AVX__)
    asm("vmovmskps %1, %0" : "=r"(mask) : "x"(x));
#else
    for (int lane = 0; lane < kLanes; ++lane) mask |= x[lane] & 1 << lane;
#endif
  }
  return mask;
}

/// For the last, partial vector of a reduction.
template <class X>
INLINE X keep_first(i64 count, X fresh, X old) {
  using Integer = typename IntegerOfSize<sizeof fresh[0]>::Type;
  if (__builtin_expect(count >= kLanes, 1)) return fresh;
  return lane_numbers<Integer>() < static_cast<Integer>(count) ? fresh : old;
}

template <class T>
INLINE V<T> load_each(const T* from, V<i64> offsets, Mask mask) {
  V<T> x = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    if (mask >> lane & 1) x[lane] = from[offsets[lane]];
  }
  return x;
}

template <class T>
__attribute__((noinline)) V<T> load_strided(const T* from, i64 stride, Mask mask) {
  V<T> x = {};
  if (mask == kAllLanes) {
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = from[lane * stride];
    return x;
  }
  for (; mask != 0; mask &= mask - 1) x[__builtin_ctz(mask)] = from[__builtin_ctz(mask) * stride];
  return x;
}

template <class T>
__attribute__((noinline)) void store_strided(T* to, i64 stride, V<T> x, Mask mask) {
  for (; mask != 0; mask &= mask - 1) to[__builtin_ctz(mask) * stride] = x[__builtin_ctz(mask)];
}

template <class T>
INLINE V<T> load(const T* from) {
  typedef V<T> Unaligned __attribute__((aligned(sizeof(T))));
  return *reinterpret_cast<const Unaligned*>(from);
}

template <class T>
INLINE void store(T* to, V<T> x) {
  typedef V<T> Unaligned __attribute__((aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(to) = x;
}

template <class T>
INLINE V<T> load(const T* from, Mask mask) {
  if (__builtin_constant_p(mask) && mask == kAllLanes) return load(from);
#ifdef __AVX512BW__
  if constexpr (sizeof(V<T>) >= 16 && sizeof(V<T>) <= 64) {
    V<T> x;
    asm("vmovdqu%c3 %1, %0%{%2%}%{z%}"
        : "=v"(x)
        : "m"(*reinterpret_cast<const V<T>*>(from)), "Yk"(mask), "n"(8 * sizeof(T)));
    return x;
  }
#endif
  return __builtin_expect(mask == kAllLanes, 1) ? load(from) : load_strided(from, 1, mask);
}

template <class T>
INLINE void store(T* to, V<T> x, Mask mask) {
  if (__builtin_expect(mask == kAllLanes, 1)) return store(to, x);
#ifdef __AVX512BW__
  if constexpr (sizeof(V<T>) >= 16 && sizeof(V<T>) <= 64) {
    asm("vmovdqu%c3 %1, %0%{%2%}"
        : "+m"(*reinterpret_cast<V<T>*>(to))
        : "v"(x), "Yk"(mask), "n"(8 * sizeof(T)));
    return;
  }
#endif
  store_strided(to, 1, x, mask);
}

/// Past the caches, to an aligned address. finish_streams() makes it visible to other threads.
template <class T>
INLINE void stream(T* to, V<T> x) {
#ifdef __AVX__
  asm("vmovntps %1, %0" : "=m"(*reinterpret_cast<V<T>*>(to)) : "v"(x));
#else
  store(to, x);
#endif
}

INLINE void finish_streams() {
#ifdef __AVX__
  asm volatile("sfence" ::: "memory");
#endif
}

template <class T>
INLINE void store_one(T* to, T x) {
  *to = x;
}

INLINE void prefetch(const void* from) { __builtin_prefetch(from, 0, 2); }

/// Lanes of a and b side by side.
template <class X, class Numbers>
INLINE X pick(X a, X b, Numbers numbers) {
#ifdef __clang__
  X x;
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane)
    x[lane] = (numbers[lane] < kLanes ? a : b)[numbers[lane] % kLanes];
  return x;
#else
  return __builtin_shuffle(a, b, numbers);
#endif
}

/// Each lane gets the value of the one whose number differs from its own by that bit.
template <int Bit, class X>
INLINE X exchange(X x) {
  return pick(x, x, lane_numbers<typename IntegerOfSize<sizeof x[0]>::Type>() ^ Bit);
}

/// The vector at so many elements from an aligned address. Any other load of 64 bytes would cross
/// cache lines, so it is picked from aligned ones, which neighbouring taps share.
template <int Shift, class T>
INLINE V<T> load_shifted(const T* aligned) {
  constexpr int kLane = Shift & (kLanes - 1);
  if constexpr (kLane == 0 || sizeof(V<T>) != 64) return load(aligned + Shift);
  const T* below = aligned + (Shift - kLane);
  return pick(load(below), load(below + kLanes),
              lane_numbers<typename IntegerOfSize<sizeof(T)>::Type>() + kLane);
}

template <class X, class Scalar>
INLINE X each_lane(Scalar function, X a, X b) {
  if constexpr (!kIsVector<X>) {
    return function(a, b);
  } else {
    for (int lane = 0; lane < kLanes; ++lane) a[lane] = function(a[lane], b[lane]);
    return a;
  }
}

template <class X>
INLINE X square_root(X x) {
#ifdef __AVX__
  if constexpr (kIsVector<X>) {
    if constexpr (sizeof x[0] == 4) asm("vsqrtps %0, %0" : "+v"(x));
    if constexpr (sizeof x[0] == 8) asm("vsqrtpd %0, %0" : "+v"(x));
    return x;
  }
#endif
  return each_lane(
      [](auto a, auto) { return sizeof a == 4 ? __builtin_sqrtf(a) : __builtin_sqrt(a); }, x, x);
}

/// a * b + c, of F32. It is rounded once where the processor can do that.
template <class X>
INLINE X multiply_add(X a, X b, X c) {
#ifdef __FMA__
  if constexpr (kIsVector<X>)
    asm("vfmadd213ps %2, %1, %0" : "+v"(a) : "v"(b), "vm"(c));
  else
    a = __builtin_fmaf(a, b, c);
  return a;
#else
  return a * b + c;
#endif
}

/// b, unless a is greater.
template <class X>
INLINE X greater_of(X a, X b) {
#ifdef __AVX__
  if constexpr (__is_same(X, V<float>)) {
    asm("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
  }
#endif
  return a > b ? a : b;
}

/// A stencil's task is one thread.
INLINE int warp_number() { return 0; }
constexpr int kWarps = 1;
INLINE void meet() {}

INLINE void report_bad_index(i64 flag) {
  __atomic_store_n(reinterpret_cast<int*>(flag), 1, __ATOMIC_RELAXED);
}

#define LIBRARY(name) __builtin_##name

#define KERNEL(words, is_block)                                           \
  extern "C" void kernel(const i64* arguments, i64 task, char* scratch) { \
    run(arguments, task, scratch);                                        \
  }
