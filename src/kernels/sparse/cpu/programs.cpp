// A thread as the worker of sparse programs.
#include "kernels/sparse/programs.h"

#include <cmath>

#include "device/dispatch.h"
#include "kernels/sparse/cpu/tasks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/sparse/cpu/programs.cpp"
#include <hwy/foreach_target.h>

#include "kernels/rows/cpu/activation-inl.h"
#include "kernels/sparse/cpu/features-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {
namespace {

template <class T>
struct Thread {
  using Value = T;
  using Sum = csr::SumOf<T>;
  using Lanes = FeatureLanes<T>;
  using Vector = typename Lanes::Vector;
  static constexpr auto kTag = Lanes::kTag;
  static constexpr int kCount = Lanes::kCount;

  Sum* scratch;
  int columns[csr::kChunk] = {};

  template <class Work>
  void each(int count, const Work& work) {
#pragma GCC ivdep
    for (int i = 0; i < count; ++i) work(i);
  }

  template <class Work>
  void each(int outer, int inner, const Work& work) {
    for (int i = 0; i < outer; ++i) {
#pragma GCC ivdep
      for (int j = 0; j < inner; ++j) work(i, j);
    }
  }

  /// The first `count` lanes, and zeros. Heads are often narrower than a vector.
  static HWY_INLINE Vector load_rest(const T* from, int count) {
    if constexpr (std::is_same_v<T, Sum> && !HWY_MEM_OPS_MIGHT_FAULT) {
      return hn::MaskedLoad(hn::FirstN(kTag, count), kTag, from);
    } else {
      return Lanes::load_some(from, count, from);
    }
  }

  HWY_NOINLINE void dots(const T* own, const Rows& others, const csr::Chunk& chunk, Sum* into) {
    const int size = chunk.head_size;
    const int whole = size / kCount * kCount;
    for (int entry = 0; entry < chunk.entries; ++entry) {
      const T* row = others.row<T>(chunk.columns[entry]);
      for (int head = 0, at = 0; head < chunk.heads; ++head, at += size) {
        Vector sum = hn::Zero(kTag);
        for (int i = at; i < at + whole; i += kCount) {
          sum = hn::MulAdd(Lanes::load(own + i), Lanes::load(row + i), sum);
        }
        if (const int rest = size - whole; rest > 0) {
          sum =
              hn::MulAdd(load_rest(own + at + whole, rest), load_rest(row + at + whole, rest), sum);
        }
        *into++ = hn::GetLane(hn::SumOfLanes(kTag, sum));
      }
    }
  }

  /// Adds to `Vectors` vectors of one head or, with none, to its last `rest` features.
  template <int Vectors>
  static HWY_INLINE void add_part(const Sum* weights, const Rows& others, const csr::Chunk& chunk,
                                  Sum* sums, int at, int rest = 0) {
    Vector held[std::max(Vectors, 1)];
    for (Vector& vector : held) vector = hn::Zero(kTag);
    for (int entry = 0; entry < chunk.entries; ++entry) {
      const T* row = others.row<T>(chunk.columns[entry]) + at;
      const Vector weight = hn::Set(kTag, weights[entry * chunk.heads]);
      if constexpr (Vectors == 0) held[0] = hn::MulAdd(weight, load_rest(row, rest), held[0]);
      for (int v = 0; v < Vectors; ++v)
        held[v] = hn::MulAdd(weight, Lanes::load(row + v * kCount), held[v]);
    }
    if constexpr (Vectors == 0) {
      const Vector sum = hn::Add(held[0], Thread<Sum>::load_rest(sums + at, rest));
      FeatureLanes<Sum>::store_some(sum, sums + at, rest);
    }
    for (int v = 0; v < Vectors; ++v) {
      Sum* to = sums + at + v * kCount;
      hn::StoreU(hn::Add(held[v], hn::LoadU(kTag, to)), kTag, to);
    }
  }

  HWY_NOINLINE void add_weighted(const Sum* weights, const Rows& others, const csr::Chunk& chunk,
                                 Sum* sums) {
    for (int head = 0; head < chunk.heads; ++head) {
      int at = head * chunk.head_size;
      const int end = at + chunk.head_size;
      for (; at + 4 * kCount <= end; at += 4 * kCount)
        add_part<4>(weights + head, others, chunk, sums, at);
      for (; at + 2 * kCount <= end; at += 2 * kCount)
        add_part<2>(weights + head, others, chunk, sums, at);
      for (; at + kCount <= end; at += kCount) add_part<1>(weights + head, others, chunk, sums, at);
      if (at < end) add_part<0>(weights + head, others, chunk, sums, at, end - at);
    }
  }

  HWY_NOINLINE void exponentiate(Sum* values, int count) {
    if constexpr (std::is_same_v<Sum, double>) {
      for (int i = 0; i < count; ++i) values[i] = std::exp(values[i]);
    } else {
      int i = 0;
      for (; i + kCount <= count; i += kCount) store(exponential(load(values + i)), values + i);
      if (const int rest = count - i; rest > 0) {
        const Floats last = exponential(Thread<float>::load_rest(values + i, rest));
        FeatureLanes<float>::store_some(last, values + i, rest);
      }
    }
  }

  HWY_NOINLINE void prefetch(const csr::Pattern& a, int begin, int entries, const Rows& others,
                             int width) {
    constexpr int kAhead = 8;
    const int bytes = std::min<int>(width * sizeof(T), 1024);
    for (int entry = begin + kAhead; entry < begin + kAhead + entries; ++entry) {
      HWY_NAMESPACE::prefetch(others.row<T>(a.column(entry)), 0, bytes);
    }
  }
};

/// Programs are plain code, and dissolve into this function to become this target's.
template <class T, class Code>
HWY_FLATTEN void take_items(dev::Cpu& cpu, const Code& program,
                            std::span<const typename Code::Item> items, int worker) {
  using Sum = csr::SumOf<T>;
  Thread<T> thread{reinterpret_cast<Sum*>(cpu.scratch(worker, 2 * program.scratch()))};
  for (const auto& item : items) program(thread, item);
}

}  // namespace

void run_sparse_program(dev::Cpu& cpu, const csr::ProgramCall& call) {
  const auto run = [&]<class Code>(const Code& program) {
    const auto take = call.dtype == DType::kBF16  ? take_items<BFloat16, Code>
                      : call.dtype == DType::kF64 ? take_items<double, Code>
                                                  : take_items<float, Code>;
    if constexpr (csr::kTakesPieces<Code>) {
      csr::run_balanced(cpu, program.a, call.width,
                        std::bind_front(take, std::ref(cpu), std::cref(program)));
    } else {
      cpu.pool.run(program.a.cut_row_count, [&](int index, int worker) {
        take(cpu, program, {program.a.cut_rows + index, 1}, worker);
      });
    }
  };
  std::visit(run, call.program);
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE

namespace tare {

HWY_EXPORT(run_sparse_program);

void cpu::run_sparse_program(dev::Cpu& device, const csr::ProgramCall& call) {
  TARE_DISPATCH(run_sparse_program)(device, call);
}

}  // namespace tare
#endif
