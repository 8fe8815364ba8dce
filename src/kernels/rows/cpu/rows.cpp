// The CPU's kernels that work on each row alone.
#include <cmath>
#include <numeric>

#include "kernels/attention/cpu/cache.h"
#include "kernels/rows/rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/rows/cpu/rows.cpp"
#include <hwy/foreach_target.h>

#include "kernels/rows/cpu/activation-inl.h"
#include "kernels/rows/cpu/norm_rope-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {
namespace {

/// A NaN in either is the result.
HWY_INLINE Floats larger(Floats a, Floats b) {
  return hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(a)), a, b);
}

void normalise_groups(const NormRopeCall& call, int row) {
  float* out = call.out.row(row);
  for (int first = 0; first < call.x.width; first += call.group_size) {
    normalise({call.norm_weights, call.epsilon}, call.group_size, call.x.row(row) + first,
              out + first);
  }
  for (int i = 0; call.residual.data != nullptr && i < call.x.width; i += kLanes) {
    const int left = call.x.width - i;
    const Floats sum = hn::Add(load(out + i, left), load(call.residual.row(row) + i, left));
    store(hn::Mul(sum, splat(call.scale)), out + i, left);
  }
}

void process_heads(const NormRopeCall& call, int row) {
  const int size = call.group_size;
  const int half = call.rope_table.width / 2;
  // The padding of a head in the cache is zeros.
  const int stored =
      call.target == NormRopeCall::Target::kRows ? size : cpu::padded_head_size(call.cache);
  float head[kMaxHeadSize];
  std::fill(head + size, head + stored, 0);
  for (int first = 0; first < call.x.width; first += size) {
    if (call.norm_weights != nullptr) {
      normalise({call.norm_weights, call.epsilon}, size, call.x.row(row) + first, head);
    } else {
      std::copy_n(call.x.row(row) + first, size, head);
    }
    for (int i = 0; i < half; i += kLanes) {
      Floats a = load(head + i, half - i);
      Floats b = load(head + half + i, half - i);
      rotate_pair(call, row, i, a, b);
      store(a, head + i, half - i);
      store(b, head + half + i, half - i);
    }
    deliver(call, row, first / size, 0, std::span(head).first(stored));
  }
}

}  // namespace

void norm_rope(dev::Cpu& device, std::span<const NormRopeCall> calls) {
  device.pool.run(calls[0].x.count, [&](int row, int) {
    for (const NormRopeCall& call : calls) {
      (is_plain_norm(call) ? normalise_groups : process_heads)(call, row);
    }
  });
}

void elementwise(dev::Cpu& device, const ElementwiseCall& call) {
  device.pool.run(call.out.count, [&](int row, int) HWY_ATTR {
    const float* a = call.a.row(call.picked_rows != nullptr ? call.picked_rows[row] : row);
    for (int i = 0; i < call.out.width; i += kLanes) {
      const int left = call.out.width - i;
      Floats value = call.a.width == 1 ? splat(*a) : load(a + i, left);
      value = activate(call.activation, hn::Mul(value, splat(call.scale)));
      if (call.combine != ElementwiseCall::Combine::kNone) {
        const Floats b = load(call.b.row(row) + i, left);
        value =
            call.combine == ElementwiseCall::Combine::kAdd ? hn::Add(value, b) : hn::Mul(value, b);
      }
      value = hn::IfThenElse(hn::Lt(value, splat(call.lowest)), splat(call.lowest), value);
      value = hn::IfThenElse(hn::Gt(value, splat(call.highest)), splat(call.highest), value);
      store(value, call.out.row(row) + i, left);
    }
  });
}

void clamped_gate(dev::Cpu& device, const ClampedGateCall& call) {
  device.pool.run(call.out.count, [&](int row, int) HWY_ATTR {
    const Floats limit = splat(call.limit);
    const auto capped = [&](Floats x)
                            HWY_ATTR { return hn::IfThenElse(hn::Gt(x, limit), limit, x); };
    for (int i = 0; i < call.out.width; i += kLanes) {
      const int left = call.out.width - i;
      const float* pairs = call.x.row(row) + int64_t{2} * i;
      const Floats lower = load(pairs, 2 * left);
      const Floats upper = 2 * left > kLanes ? load(pairs + kLanes, 2 * left - kLanes) : lower;
      const Floats gate = capped(hn::ConcatEven(kFloats, upper, lower));
      const Floats negated = capped(hn::Neg(capped(hn::ConcatOdd(kFloats, upper, lower))));
      const Floats opened = times_sigmoid(gate, hn::Mul(gate, splat(call.sharpness)));
      store(hn::Mul(opened, hn::Sub(splat(1), negated)), call.out.row(row) + i, left);
    }
  });
}

void reduce(dev::Cpu& device, const ReduceCall& call) {
  device.pool.run(call.x.count, [&](int row, int) HWY_ATTR {
    Floats so_far = splat(call.identity());
    for (int i = 0; i < call.x.width; i += kLanes) {
      const Floats next = load(call.x.row(row) + i, call.x.width - i, call.identity());
      so_far = call.reduction == Reduction::kSum ? hn::Add(so_far, next) : larger(next, so_far);
    }
    float lanes[kLanes];
    store(so_far, lanes);
    *call.out.row(row) = std::accumulate(lanes, lanes + kLanes, call.identity(), call);
  });
}

void layer_norm(dev::Cpu& device, const LayerNormCall& call) {
  const int size = call.x.width;
  device.pool.run(call.x.count, [&](int row, int) HWY_ATTR {
    const float* x = call.x.row(row);
    float* out = call.out.row(row);
    Floats sums = splat(0);
    for (int i = 0; i < size; i += kLanes) sums = hn::Add(sums, load(x + i, size - i));
    const Floats mean = splat(sum_of(sums) / static_cast<float>(size));
    for (int i = 0; i < size; i += kLanes)
      store(hn::Sub(load(x + i, size - i), mean), out + i, size - i);
    normalise({call.weights, call.epsilon}, size, out, out);
    for (int i = 0; i < size; i += kLanes) {
      store(hn::Add(load(out + i, size - i), load(call.weights + size + i, size - i)), out + i,
            size - i);
    }
  });
}

void pool(dev::Cpu& device, const PoolCall& call) {
  device.pool.run(call.out.count, [&](int index, int) HWY_ATTR {
    const TextRows text = call.texts[index];
    const bool is_max = call.mode == Pooling::kMax;
    float* out = call.out.row(index);
    std::fill_n(out, call.out.width, is_max ? -INFINITY : 0);
    for (int row = call.begin(text); row < call.end(text); ++row) {
      const Floats weight = splat(call.weight(text, row));
      for (int i = 0; i < call.out.width; i += kLanes) {
        const int left = call.out.width - i;
        const Floats next = load(call.x.row(text.first + row) + i, left);
        const Floats so_far = load(out + i, left);
        store(is_max ? larger(next, so_far) : hn::MulAdd(next, weight, so_far), out + i, left);
      }
    }
  });
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include "device/dispatch.h"

namespace tare {

HWY_EXPORT(norm_rope);
HWY_EXPORT(elementwise);
HWY_EXPORT(clamped_gate);
HWY_EXPORT(reduce);
HWY_EXPORT(layer_norm);
HWY_EXPORT(pool);

void cpu::norm_rope(dev::Cpu& device, std::span<const NormRopeCall> calls) {
  TARE_DISPATCH(norm_rope)(device, calls);
}

void cpu::elementwise(dev::Cpu& device, const ElementwiseCall& call) {
  TARE_DISPATCH(elementwise)(device, call);
}

void cpu::clamped_gate(dev::Cpu& device, const ClampedGateCall& call) {
  TARE_DISPATCH(clamped_gate)(device, call);
}

void cpu::join_heads(dev::Cpu& device, const JoinHeadsCall& call) {
  device.pool.run(call.tokens, [&](int token, int) {
    for (int number = token * call.heads; number < (token + 1) * call.heads; ++number) {
      const JoinHeadsCall::Head head = call.head_in(call.out, number);
      float* to = call.out.row(head.row) + head.first;
      float* end = to + head.size;
      for (const Rows& part : {call.a, call.b}) {
        const auto [row, first, size] = call.head_in(part, number);
        to = std::copy_n(part.row(row) + first, std::min<int64_t>(size, end - to), to);
      }
      std::fill(to, end, 0);
    }
  });
}

void cpu::reduce(dev::Cpu& device, const ReduceCall& call) { TARE_DISPATCH(reduce)(device, call); }

void cpu::layer_norm(dev::Cpu& device, const LayerNormCall& call) {
  TARE_DISPATCH(layer_norm)(device, call);
}

void cpu::pool(dev::Cpu& device, const PoolCall& call) { TARE_DISPATCH(pool)(device, call); }

void cpu::rope_table(dev::Cpu& device, const RopeTableCall& call) {
  device.pool.run(call.out.count, [&](int row, int) {
    for (int i = 0; i < call.out.width / 2; ++i) write_rope_entry(call, row, i);
  });
}

}  // namespace tare
#endif
