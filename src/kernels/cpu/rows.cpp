// The CPU's kernels that work on each row alone.
#include <cmath>

#include "kernels/cpu/cache.h"
#include "kernels/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/rows.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {
namespace {

void normalise(const GroupsCall& call, const float* from, float* to) {
  const int size = call.group_size;
  Floats squares = splat(0);
  for (int i = 0; i < size; i += kLanes) {
    const Floats x = load(from + i, size - i);
    squares = hn::MulAdd(x, x, squares);
  }
  const float mean = sum_of(squares) / static_cast<float>(size);
  const Floats scale = splat(1 / std::sqrt(mean + call.epsilon));
  for (int i = 0; i < size; i += kLanes) {
    const Floats x = hn::Mul(load(from + i, size - i), scale);
    store(hn::Mul(x, load(call.norm_weights + i, size - i)), to + i, size - i);
  }
}

void rotate(const float* rotations, int half, const float* from, float* to) {
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const Floats cosine = load(rotations + i, left);
    const Floats sine = load(rotations + half + i, left);
    const Floats a = load(from + i, left);
    const Floats b = load(from + half + i, left);
    store(hn::NegMulAdd(b, sine, hn::Mul(a, cosine)), to + i, left);
    store(hn::MulAdd(a, sine, hn::Mul(b, cosine)), to + half + i, left);
  }
}

void process_groups(const GroupsCall& call, int row) {
  const bool cached = call.target != GroupsCall::Target::kRows;
  for (int first = 0; first < call.x.width; first += call.group_size) {
    float head[kMaxHeadSize];
    const float* from = call.x.row(row) + first;
    float* to = cached ? head : call.out.row(row) + first;
    if (call.norm_weights != nullptr) {
      normalise(call, from, to);
      from = to;
    }
    if (call.rotations.data != nullptr) {
      rotate(call.rotations.row(row), call.group_size / 2, from, to);
      from = to;
    }
    if (!cached) continue;
    with_type(call.cache.dtype, [&]<class T>(T) {
      cpu::store_head<T>(call, call.places[row], first / call.group_size, from);
    });
  }
}

}  // namespace

void groups(cpu::Workers& workers, std::span<const GroupsCall> calls) {
  workers.pool.run(calls[0].x.count, [&](int row, int) {
    for (const GroupsCall& call : calls) process_groups(call, row);
  });
}

void elementwise(cpu::Workers& workers, const ElementwiseCall& call) {
  workers.pool.run(call.out.count, [&](int row, int) HWY_ATTR {
    const float* a = call.a.row(call.picked_rows != nullptr ? call.picked_rows[row] : row);
    for (int i = 0; i < call.out.width; i += kLanes) {
      const int left = call.out.width - i;
      Floats value = activate(call.activation, hn::Mul(load(a + i, left), splat(call.scale)));
      if (call.combine != ElementwiseCall::Combine::kNone) {
        const Floats b = load(call.b.row(row) + i, left);
        value =
            call.combine == ElementwiseCall::Combine::kAdd ? hn::Add(value, b) : hn::Mul(value, b);
      }
      store(value, call.out.row(row) + i, left);
    }
  });
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tare {

HWY_EXPORT(groups);
HWY_EXPORT(elementwise);

void cpu::groups(Workers& workers, std::span<const GroupsCall> calls) {
  HWY_DYNAMIC_DISPATCH(groups)(workers, calls);
}

void cpu::elementwise(Workers& workers, const ElementwiseCall& call) {
  HWY_DYNAMIC_DISPATCH(elementwise)(workers, call);
}

void cpu::rotations(Workers& workers, const RotationsCall& call) {
  workers.pool.run(call.out.count, [&](int row, int) {
    for (int i = 0; i < call.out.width / 2; ++i) write_rotation(call, row, i);
  });
}

}  // namespace tare
#endif
