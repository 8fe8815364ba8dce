#include <array>
#include <atomic>
#include <mutex>

#include "core/error.h"
#include "core/machine.h"
#include "kernels/matmul/shared_matrix.h"
#include "sparse/condense.h"
#include "sparse/operations.h"
#include "tare/sparse.h"

namespace tare {
namespace {

constexpr int kMostHeadSize = 4096;
/// Past this, a GPU's grid would have too many bands of features.
constexpr int64_t kMostFeatures = 1 << 21;

/// Made when it is first asked for, by any thread.
template <class T>
class Lazy {
 public:
  template <class Make>
  T& get(const Make& make) {
    const std::scoped_lock lock(making_);
    if (!value_) value_.emplace(make());
    return *value_;
  }

 private:
  ForkSafeMutex making_;
  std::optional<T> value_;
};

/// A matrix and its transpose, on the host.
struct Sides {
  Sides(csr::Csr a, const SparseOptions& options) : tiles(options.tiles), given(std::move(a)) {
    if (!options.reorder) return;
    const csr::Csr t = transpose_of(given);
    transpose.get([&] { return with_order(t, order_by_shared_columns(t, given)); });
    given = with_order(given, order_by_shared_columns(given, t));
  }

  const csr::Csr& side(bool is_transposed) {
    return is_transposed ? transpose.get([&] { return transpose_of(given); }) : given;
  }

  SparseTiles tiles;
  csr::Csr given;
  Lazy<csr::Csr> transpose;
};

Rows rows_of(const char* name, const DenseRows& rows, DType dtype, int count, int64_t width) {
  if (dtype != DType::kF32 && dtype != DType::kF64 && dtype != DType::kBF16) {
    fail("{} is {}; expected F32, F64 or BF16", name, name_of(dtype));
  }
  if (width < 0 || width > kMostFeatures) {
    fail("{} has {} features; expected at most {}", name, width, kMostFeatures);
  }
  if (rows.dtype != dtype || rows.count != count || rows.width != width) {
    fail("{} is {} [{}, {}]; expected {} [{}, {}]", name, name_of(rows.dtype), rows.count,
         rows.width, name_of(dtype), count, width);
  }
  if (count > 0 && width > 0 && (rows.data == nullptr || rows.stride < width)) {
    fail("the rows of {} are at {}, {} features apart; expected at least {}", name, rows.data,
         rows.stride, width);
  }
  return {rows.data, dtype, count, static_cast<int>(width), rows.stride};
}

csr::Values values_of(const View<1>& values, int entries) {
  const bool is_float = values.dtype == DType::kF32 || values.dtype == DType::kF64;
  if (values.data != nullptr && (values.count != entries || !is_float)) {
    fail("values are {} [{}]; expected F32 or F64 [{}]", name_of(values.dtype), values.count,
         entries);
  }
  return {values.data, values.dtype};
}

/// Rows of sums for each entry and head, if there are any.
Rows bias_of(const char* name, const DenseRows& bias, const SparseAttention& attention,
             int entries) {
  if (bias.data == nullptr) return {};
  return rows_of(name, bias, csr::sum_type(attention.queries.dtype), entries, attention.heads);
}

csr::Attention attention_of(const SparseAttention& given, const SparseMatrix& a) {
  const DType dtype = given.queries.dtype;
  const int heads = given.heads;
  for (const int64_t width : {given.queries.width, given.values.width}) {
    if (heads < 1 || width < heads || width % heads != 0 || width / heads > kMostHeadSize) {
      fail("{} features do not make {} heads of 1 to {}", width, heads, kMostHeadSize);
    }
  }
  if (given.is_additive && (given.queries.width != heads || !(given.factor >= 0))) {
    fail("additive attention needs one score a head and a slope of at least 0, not {} and {}",
         given.queries.width / heads, given.factor);
  }
  if (!(given.dropout >= 0 && given.dropout <= 1) || (given.dropout > 0 && given.seed == nullptr)) {
    fail("dropout is {}; expected 0, or up to 1 with a seed", given.dropout);
  }
  return {{rows_of("q", given.queries, dtype, a.rows(), given.queries.width),
           rows_of("k", given.keys, dtype, a.columns(), given.queries.width),
           rows_of("v", given.values, dtype, a.columns(), given.values.width), heads,
           given.is_additive, given.factor, bias_of("the bias", given.bias, given, a.entries()),
           given.dropout, given.seed},
          rows_of("out", given.out, dtype, a.rows(), given.values.width),
          rows_of("softmax", given.softmax, csr::sum_type(dtype), a.rows(), 2 * heads)};
}

}  // namespace

Executor own_threads(int threads) {
  if (threads < 0 || threads > kMaxThreads) {
    fail("threads is {}; expected 1 to {}, or 0 for all cores", threads, kMaxThreads);
  }
  if (threads == 0) threads = available_cores();
  const auto shared = std::make_shared<SharedDevice>(std::make_unique<dev::Cpu>(threads));
  return {threads, [shared](int count, const std::function<void(int)>& work) {
            const std::scoped_lock lock(shared->in_use);
            static_cast<dev::Cpu&>(*shared->device).pool.run(count, [&](int index, int) {
              work(index);
            });
          }};
}

struct SparseMatrix::State {
  explicit State(std::shared_ptr<Sides> host) : sides(std::move(host)) {}

  const csr::Plan& plan(dev::Device& device, bool is_transposed) {
    return plans[is_transposed].get([&] {
      const csr::Csr& a = sides->side(is_transposed);
      csr::Plan made(device, a, sides->tiles != SparseTiles::kNever);
      const bool is_in_doubt = made.tiled && sides->tiles == SparseTiles::kIfFaster;
      if (is_in_doubt && !are_tiles_faster(device, made, a.rows, a.columns))
        return csr::Plan(device, a);
      return made;
    });
  }

  /// Calls work(device) with the executor's threads or stream.
  template <class Work>
  auto use(const Executor& executor, const Work& work) {
    if (!gpu) {
      thread_local dev::Cpu cpu(1);
      cpu.borrow(executor);
      return work(cpu);
    }
    if (current_gpu() != gpu_index) {
      fail("the matrix is on GPU {}, but the current one is GPU {}", gpu_index, current_gpu());
    }
    const std::scoped_lock lock(gpu->in_use);
    gpu->device->borrow(executor);
    return work(*gpu->device);
  }

  /// A GPU has made both of its plans.
  const csr::Plan& plan(bool is_transposed) {
    dev::Cpu cpu(1);
    return plan(cpu, is_transposed);
  }

  std::shared_ptr<Sides> sides;
  std::optional<SharedDevice> gpu;
  int gpu_index = 0;
  std::array<Lazy<csr::Plan>, 2> plans;
};

SparseMatrix SparseMatrix::from_csr(int64_t rows, int64_t columns, const View<1>& starts,
                                    const View<1>& column_indices, const View<1>& values,
                                    const SparseOptions& options) {
  csr::Csr a =
      csr::from_compressed(rows, columns, starts, column_indices, values, options.sum_repeats);
  return {std::make_shared<State>(std::make_shared<Sides>(std::move(a), options)), false};
}

SparseMatrix SparseMatrix::from_coo(int64_t rows, int64_t columns, const View<1>& row_indices,
                                    const View<1>& column_indices, const View<1>& values,
                                    const SparseOptions& options) {
  csr::Csr a = csr::from_coordinates(rows, columns, row_indices, column_indices, values,
                                     options.sum_repeats);
  return {std::make_shared<State>(std::make_shared<Sides>(std::move(a), options)), false};
}

SparseMatrix SparseMatrix::on_gpu(Allocate allocate, const Executor& executor) const {
  const auto state = std::make_shared<State>(state_->sides);
  const auto allocator = [allocate = std::move(allocate)](int64_t bytes) {
    const std::shared_ptr<void> memory = allocate(bytes);
    if (bytes > 0 && (!memory || reinterpret_cast<uintptr_t>(memory.get()) % 16 != 0)) {
      fail("the allocator gave {} for {}; expected a multiple of 16", memory.get(),
           describe_bytes(bytes));
    }
    return Buffer(memory.get(), bytes, [memory](void*) {});
  };
  state->gpu.emplace(dev::open_borrowing(Device::kCuda, allocator));
  state->gpu_index = current_gpu();
  // Both plans are made now, since a CUDA graph cannot capture that.
  state->use(executor, [&](dev::Device& device) {
    for (const bool is_transposed : {false, true}) state->plan(device, is_transposed);
  });
  return {state, is_transposed_};
}

SparseMatrix SparseMatrix::transposed() const { return {state_, !is_transposed_}; }

int SparseMatrix::rows() const {
  return is_transposed_ ? state_->sides->given.columns : state_->sides->given.rows;
}

int SparseMatrix::columns() const { return transposed().rows(); }

int SparseMatrix::entries() const { return state_->sides->given.entries(); }

int64_t SparseMatrix::bytes() const { return state_->plan(is_transposed_).arrays.bytes(); }

bool SparseMatrix::is_on_gpu() const { return state_->gpu.has_value(); }

bool SparseMatrix::uses_tiles() const { return state_->plan(is_transposed_).tiled.has_value(); }

bool SparseMatrix::has_values() const { return state_->sides->given.values().data != nullptr; }

SparseMatrix::Entries SparseMatrix::list_entries() const {
  const csr::Csr& a = state_->sides->given;
  Entries list{csr::Indices(entries()), csr::Indices(entries()),
               std::vector<double>(has_values() ? entries() : 0)};
  for (int place = 0; place < a.rows; ++place) {
    for (int entry = a.starts[place]; entry < a.starts[place + 1]; ++entry) {
      list.rows[a.position(entry)] = a.row_in(place);
      list.columns[a.position(entry)] = a.column(entry);
      if (!list.values.empty()) list.values[a.position(entry)] = a.values().at<double>(entry);
    }
  }
  if (is_transposed_) std::swap(list.rows, list.columns);
  return list;
}

std::vector<int32_t> SparseMatrix::row_sizes() const {
  const csr::Csr& a = state_->sides->side(is_transposed_);
  csr::Indices sizes(a.rows);
  for (int place = 0; place < a.rows; ++place) sizes[a.row_in(place)] = a.size_in(place);
  return sizes;
}

void SparseMatrix::multiply(const DenseRows& x, const DenseRows& out, const Executor& executor,
                            Reduce reduce, const View<1>& values) const {
  using enum csr::Aggregation;
  const csr::SpmmCall call{.values = values_of(values, entries()),
                           .aggregation = reduce == Reduce::kSum    ? kSum
                                          : reduce == Reduce::kMean ? kMean
                                                                    : kMax,
                           .x = rows_of("x", x, x.dtype, columns(), x.width),
                           .out = rows_of("out", out, x.dtype, rows(), x.width)};
  state_->use(executor, [&](dev::Device& device) {
    csr::aggregate(device, state_->plan(device, is_transposed_), call);
  });
}

void SparseMatrix::max_backward(const DenseRows& x, const DenseRows& out, const DenseRows& of_out,
                                const DenseRows& shares, const DenseRows& of_x,
                                const Executor& executor, const View<1>& values) const {
  const DType dtype = csr::sum_type(x.dtype);
  const csr::MaxBackward call{values_of(values, entries()),
                              rows_of("x", x, dtype, columns(), x.width),
                              rows_of("out", out, dtype, rows(), x.width),
                              rows_of("the gradient of out", of_out, dtype, rows(), x.width),
                              rows_of("shares", shares, dtype, rows(), x.width),
                              rows_of("the gradient of x", of_x, dtype, columns(), x.width)};
  state_->use(executor, [&](dev::Device& device) {
    csr::max_backward(device, state_->plan(device, is_transposed_),
                      state_->plan(device, !is_transposed_), call);
  });
}

void SparseMatrix::sample_product(const DenseRows& x, const DenseRows& y, const View<1>& out,
                                  const Executor& executor) const {
  const Rows left = rows_of("x", x, x.dtype, rows(), x.width);
  const Rows right = rows_of("y", y, x.dtype, columns(), x.width);
  rows_of("out", {out.data, out.dtype, out.count, 1}, x.dtype, entries(), 1);
  state_->use(executor, [&](dev::Device& device) {
    csr::sample_product(device, state_->plan(device, is_transposed_), left, right, out.data);
  });
}

void SparseMatrix::attend(const SparseAttention& attention, const Executor& executor) const {
  const csr::Attention call = attention_of(attention, *this);
  state_->use(executor, [&](dev::Device& device) {
    csr::attend(device, state_->plan(device, is_transposed_), call);
  });
}

void SparseMatrix::attend_backward(const SparseAttention& attention,
                                   const SparseAttentionGradients& gradients,
                                   const Executor& executor) const {
  const csr::Attention call = attention_of(attention, *this);
  const auto like = [](const char* name, const DenseRows& gradient, const Rows& of) {
    return rows_of(name, gradient, of.dtype, of.count, of.width);
  };
  const csr::AttentionGradients of{
      like("the gradient of out", gradients.out, call.out),
      like("the gradient of q", gradients.queries, call.in.queries),
      like("the gradient of k", gradients.keys, call.in.keys),
      like("the gradient of v", gradients.values, call.in.values),
      bias_of("the gradient of the bias", gradients.bias, attention, entries())};
  state_->use(executor, [&](dev::Device& device) {
    csr::attend_backward(device, state_->plan(device, is_transposed_),
                         state_->plan(device, !is_transposed_), call, of);
  });
}

}  // namespace tare
