// The start of every generated kernel. It includes no header, since parsing one would take longer
// than all the rest. kLanes comes before it.
using i64 = long long;
using u16 = unsigned short;
using u8 = unsigned char;

#define INLINED __attribute__((always_inline))
#define INLINE INLINED inline

template <int Bytes>
struct IntegerOfSize {
  using Type = int;
};
template <>
struct IntegerOfSize<8> {
  using Type = i64;
};

template <class To, class From>
INLINE To same_bits(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
INLINE T least(T a, T b) {
  return a < b ? a : b;
}

template <class T>
INLINE T most(T a, T b) {
  return a < b ? b : a;
}
