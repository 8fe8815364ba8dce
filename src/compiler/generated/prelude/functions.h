// The functions of a graph, each written once for scalars and vectors, and for both devices.
template <class X>
using Lane = decltype(first_lane(X{}));
template <class X>
using LaneInteger = typename IntegerOfSize<sizeof(Lane<X>)>::Type;
template <class X>
constexpr bool kIsFloat = Lane<X>(0.5) != 0;
template <class X>
constexpr bool kIsF32 = kIsFloat<X> && sizeof(Lane<X>) == 4;

#define FUNCTION(name, ...) \
  template <class X>        \
  INLINE auto name(__VA_ARGS__)

FUNCTION(filled, Lane<X> value) { return value - X{}; }
FUNCTION(bits_of, X x) { return reinterpret<LaneInteger<X>>(x); }
FUNCTION(sign_of, X x) { return bits_of(x) & bits_of(-Lane<X>{}); }

FUNCTION(negate, X x) { return -x; }
FUNCTION(add, X a, X b) { return a + b; }
FUNCTION(subtract, X a, X b) { return a - b; }
FUNCTION(multiply, X a, X b) { return a * b; }
FUNCTION(invert, X x) { return ~x; }
FUNCTION(both, X a, X b) { return a & b; }
FUNCTION(either, X a, X b) { return a | b; }
FUNCTION(differ, X a, X b) { return a ^ b; }
FUNCTION(equal, X a, X b) { return truth(a == b); }
FUNCTION(less, X a, X b) { return truth(a < b); }
FUNCTION(at_most, X a, X b) { return truth(a <= b); }
FUNCTION(maximum, X a, X b) { return b != b ? b : greater_of(b, a); }
FUNCTION(minimum, X a, X b) { return b != b ? b : b < a ? b : a; }

template <class Boolean, class X>
INLINE X choose(Boolean condition, X a, X b) {
  return convert<LaneInteger<X>>(condition) != 0 ? a : b;
}

FUNCTION(magnitude, X x) {
  if constexpr (kIsFloat<X>)
    return reinterpret<Lane<X>>(bits_of(x) ^ sign_of(x));
  else
    return x < 0 ? -x : x;
}

FUNCTION(divide, X a, X b) {
  if constexpr (kIsFloat<X>)
    return a / b;
  else
    return each_lane([](auto p, auto q) { return q == 0 || q == -1 ? p * q : p / q; }, a, b);
}

/// `size` must not be negative.
FUNCTION(with_sign_of, X size, X x) { return reinterpret<Lane<X>>(bits_of(size) | sign_of(x)); }

FUNCTION(round_even, X x) {
  constexpr Lane<X> kWhole = kIsF32<X> ? 0x1p23 : 0x1p52;  // From here on, there are no fractions.
  return magnitude(x) < kWhole ? with_sign_of(magnitude(x) + kWhole - kWhole, x) : x;
}

FUNCTION(round_down, X x) { return round_even(x) > x ? round_even(x) - 1 : round_even(x); }

/// The library's function, lane by lane.
#define BY_LIBRARY(name, ...)                   \
  each_lane(                                    \
      [](auto a, auto b) {                      \
        if constexpr (sizeof a == 4)            \
          return LIBRARY(name##f)(__VA_ARGS__); \
        else                                    \
          return LIBRARY(name)(__VA_ARGS__);    \
      },                                        \
      x, y)

FUNCTION(sine, X x, X y = X{}) { return BY_LIBRARY(sin, a); }
FUNCTION(cosine, X x, X y = X{}) { return BY_LIBRARY(cos, a); }
FUNCTION(exp_minus_1, X x, X y = X{}) { return BY_LIBRARY(expm1, a); }
FUNCTION(power, X x, X y) { return BY_LIBRARY(pow, a, b); }

/// From the constant term up. The coefficients below interpolate at Chebyshev points.
template <class X, class... Rest>
INLINE X polynomial(X x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0)
    return filled<X>(first);
  else
    return multiply_add(polynomial(x, rest...), x, filled<X>(first));
}

FUNCTION(exponential, X x, X y = X{}) {
  if constexpr (kIsF32<X>) {
    // e^x = 2^k e^r, with |r| <= ln(2) / 2. The sum leaves k in the low bits.
    x = greater_of(filled<X>(-104), x > 89 ? filled<X>(89) : x);
    const X sum = multiply_add(x, filled<X>(1.44269504F), filled<X>(0x1.8p23F));
    const X k = sum - 0x1.8p23F;
    const X r =
        multiply_add(k, filled<X>(2.12194440e-4F), multiply_add(k, filled<X>(-0.693359375F), x));
    X near =
        polynomial(r, 1, 1.0F, 0.5F, 0.16666577F, 0.0416665546F, 0.00836317763F, 0.00139261818F);
#ifdef __AVX512VL__
    if constexpr (kIsVector<X>) {
      asm("vscalefps %1, %0, %0" : "+v"(near) : "v"(k));
      return near;
    }
#endif
    const auto whole = bits_of(sum) - bits_of(0x1.8p23F);
    const auto half = whole >> 1;
    return near * reinterpret<float>((half + 127) << 23) *
           reinterpret<float>((whole - half + 127) << 23);
  } else {
    return BY_LIBRARY(exp, a);
  }
}

FUNCTION(logarithm, X x, X y = X{}) {
  if constexpr (kIsF32<X>) {
    // x = 2^k m, with m within a factor of sqrt(2) of 1. Then ln(m) = 2 atanh((m - 1) / (m + 1)).
    const auto bits = bits_of(x < 0x1p-126F ? x * 0x1p23F : x);
    const auto exponent = (bits - bits_of(0.70710678F)) >> 23;
    const X m = reinterpret<float>(bits - (exponent << 23));
    const X k = convert<float>(exponent) - (x < 0x1p-126F ? filled<X>(23) : X{});
    const X s = (m - 1) / (m + 1);
    const X near = s * polynomial(s * s, 2, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9);
    const X infinity = filled<X>(same_bits<float>(0x7f800000));
    const X finite = multiply_add(k, filled<X>(0.693147181F), near);
    return x > 0 ? (x < infinity ? finite : x) : x == 0 ? -infinity : infinity * 0;
  } else {
    return BY_LIBRARY(log, a);
  }
}

/// The quotient makes up for the rounding of the sum.
FUNCTION(log_1_plus, X x) {
  const X sum = x + 1;
  return sum == 1 ? x : logarithm(sum) * (sum == x ? filled<X>(1) : x / (sum - 1));
}

FUNCTION(hyperbolic_tan, X x, X y = X{}) {
  if constexpr (kIsF32<X>) {
    const X near = x * polynomial(x * x, 1, -0.33333329F, 0.13332773F, -0.0538514094F,
                                  0.0209995525F, -0.00610017095F);
    const X size = magnitude(x);
    return size < 0.62F ? near : with_sign_of(1 - 2 / (exponential(size + size) + 1), x);
  } else {
    return BY_LIBRARY(tanh, a);
  }
}

FUNCTION(error_function, X x, X y = X{}) {
  if constexpr (kIsF32<X>) {
    const X near = x * polynomial(x * x, 1.12837917F, -0.376126267F, 0.112835947F, -0.026854212F,
                                  0.00518908742F, -0.000801686429F, 7.87587508e-05F);
    const X size = magnitude(x);
    const X log_of_rest = polynomial((size > 4 ? filled<X>(4) : size) - 1, -1.84960584F,
                                     -2.63895347F, -0.843204155F, -0.0413113347F, 0.00973253801F,
                                     -0.00180944884F, 0.00022403049F, -1.32723618e-05F);
    return size < 1 ? near : with_sign_of(1 - exponential(log_of_rest), x);
  } else {
    return BY_LIBRARY(erf, a);
  }
}

// Half types are computed as F32, and booleans as ints.

FUNCTION(round_bf16, X x) {
  const auto bits = bits_of(x);
  return reinterpret<float>((x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) &
                            ~0xffff);
}

/// Adding a number with the right last place rounds to that place.
FUNCTION(round_f16, X x) {
  const X size = magnitude(x);
  const X large =
      greater_of(reinterpret<float>(bits_of(size) & 0x7f800000) * 0x1p13F, filled<X>(0.5F));
  return with_sign_of(size < 65520.0F ? size + large - large : size * 0x1p127F, x);
}

FUNCTION(from_bf16, X x) { return reinterpret<float>(convert<int>(x) << 16); }
FUNCTION(to_bf16, X x) { return convert<u16>(bits_of(x) >> 16); }

FUNCTION(from_f16, X x) {
  const auto bits = convert<int>(x);
  const auto size = (bits & 0x7fff) << 13;
  const auto finite = bits_of(reinterpret<float>(size) * 0x1p112F);
  return reinterpret<float>((size >= 0x7c00 << 13 ? size | 0x7f800000 : finite) | (bits >> 15)
                                                                                      << 31);
}

FUNCTION(to_f16, X x) {
  return convert<u16>((bits_of(magnitude(x) * 0x1p-112F) >> 13 & 0x7fff) |
                      (bits_of(x) >> 16 & 0x8000));
}

FUNCTION(from_bool, X x) { return truth(convert<int>(x) != 0); }
FUNCTION(to_bool, X x) { return convert<u8>(x & 1); }

template <class T>
INLINE T load_one(const T* from, int guard = -1) {
  return guard != 0 ? *from : T{};
}

template <class T>
INLINE V<T> load_ahead(const T* from, i64 distance, Mask mask) {
  prefetch(from + distance);
  return load(from, mask);
}

/// body(place, places left), for so many vectors at a time. On a CPU, whole ones need no masks.
template <int Vectors, class Body>
INLINE void each_vector(i64 at, i64 end, const Body& body) {
  constexpr i64 kStep = Vectors * kLanes;
  if constexpr (kIsGpu) {
    for (; at < end; at += kStep) body(at, end - at);
  } else {
    for (; at + kStep <= end; at += kStep) body(at, kStep);
    if (at < end) body(at, end - at);
  }
}

template <int Bit = kLanes / 2, class X, class Function>
INLINE auto fold_lanes(X x, Function function) {
  if constexpr (Bit == 0)
    return first_lane(x);
  else
    return fold_lanes<Bit / 2>(function(x, exchange<Bit>(x)), function);
}

FUNCTION(within, X place, i64 extent) { return truth(place >= 0) & truth(place < Lane<X>(extent)); }

/// For the places first + step * lane, without vectors of 64 bits.
INLINE V<int> within(i64 first, i64 step, i64 extent) {
  const auto bound = [](i64 place) {
    return static_cast<int>(most(least(place, 1LL << 30), -(1LL << 30)));
  };
  const V<int> places = lane_numbers<int>() * static_cast<int>(step);
  return truth(places >= bound(-first)) & truth(places < bound(extent - first));
}

FUNCTION(checked, X place, i64 extent, Mask mask, i64 flag) {
  const auto is_valid = within(place, extent);
  if (mask_of(~is_valid) & mask) report_bad_index(flag);
  return choose(is_valid, place, X{});
}
