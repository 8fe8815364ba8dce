// The same vectors on a GPU. A warp is one vector, and each of its threads holds a lane.
template <class T>
using V = T;

/// Whether this thread's lane is in use.
using Mask = bool;
constexpr bool kIsGpu = true;
constexpr int kWarps = 8;

template <class X>
INLINE X first_lane(X x) {
  return x;
}

template <class T>
INLINE T splat(T x) {
  return x;
}

template <class T, class X>
INLINE T convert(X x) {
  return static_cast<T>(x);
}

template <class T, class X>
INLINE T reinterpret(X x) {
  return same_bits<T>(x);
}

INLINE int truth(bool x) { return -int{x}; }

template <class T>
INLINE T lane_numbers() {
  return threadIdx.x % kLanes;
}

INLINE Mask first_lanes(i64 count) { return lane_numbers<int>() < count; }
INLINE Mask mask_of(int x) { return x != 0; }

template <class X>
INLINE X keep_first(i64 count, X fresh, X old) {
  return first_lanes(count) ? fresh : old;
}

template <class T>
INLINE T load_each(const T* from, i64 offset, Mask mask) {
  return mask ? from[offset] : T{};
}

template <class T>
INLINE T load_strided(const T* from, i64 stride, Mask mask) {
  return load_each(from, lane_numbers<int>() * stride, mask);
}

template <class T>
INLINE void store_strided(T* to, i64 stride, T x, Mask mask) {
  if (mask) to[lane_numbers<int>() * stride] = x;
}

template <class T>
INLINE T load(const T* from, Mask mask = true) {
  return load_strided(from, 1, mask);
}

template <class T>
INLINE void store(T* to, T x, Mask mask = true) {
  store_strided(to, 1, x, mask);
}

template <class T>
INLINE void stream(T* to, T x) {
  store(to, x);
}

INLINE void finish_streams() {}

/// The other lanes may have yet to read what it replaces.
template <class T>
INLINE void store_one(T* to, T x) {
  __syncwarp();
  if (first_lanes(1)) *to = x;
}

INLINE void prefetch(const void*) {}

template <int Bit, class X>
INLINE X exchange(X x) {
  return __shfl_xor_sync(~0U, x, Bit);
}

template <int Shift, class T>
INLINE T load_shifted(const T* from) {
  return load(from + Shift);
}

template <class X, class Scalar>
INLINE X each_lane(Scalar function, X a, X b) {
  return function(a, b);
}

INLINE float square_root(float x) { return sqrtf(x); }
INLINE double square_root(double x) { return sqrt(x); }
INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }

template <class X>
INLINE X greater_of(X a, X b) {
  return a > b ? a : b;
}

INLINE int warp_number() { return threadIdx.x / kLanes; }
INLINE void meet() { __syncthreads(); }

/// As PyTorch's own kernels do, since a flag could not be read without waiting for the GPU.
INLINE void report_bad_index(i64) { __trap(); }

#define LIBRARY(name) name

extern __shared__ double shared_memory[];

/// A task is a warp or a whole block. The first argument is the number of tasks.
#define KERNEL(words, is_block)                                                                    \
  struct Arguments {                                                                               \
    i64 all[words];                                                                                \
  };                                                                                               \
  extern "C" __global__ void __launch_bounds__(kWarps* kLanes, 2)                                  \
      kernel(const __grid_constant__ Arguments arguments) {                                        \
    const i64 task = is_block ? blockIdx.x : i64{blockIdx.x} * kWarps + warp_number();             \
    if (task < arguments.all[0]) run(arguments.all, task, reinterpret_cast<char*>(shared_memory)); \
  }
