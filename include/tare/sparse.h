// Sparse matrices for graphs: products, sampled products and attention, with their gradients.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "tare/device.h"
#include "tare/view.h"

namespace tare {

/// `count` rows of `width` F32, F64 or BF16 features, which begin `stride` features apart. The
/// features of one call have one type, and are added up in F32, or in F64 if they are that.
struct DenseRows {
  void* data = nullptr;
  DType dtype = DType::kF32;
  std::int64_t count = 0;
  std::int64_t width = 0;
  std::int64_t stride = width;
};

enum class Reduce : std::uint8_t { kSum, kMean, kMax };

/// Whether a GPU adds up BF16 features on tensor cores, if BF16 holds the values exactly. They add
/// in another order, so this changes a sum's last bits.
enum class SparseTiles : std::uint8_t {
  kNever,
  kAlways,
  kIfFaster,  ///< Both ways are timed once, at a width of 128.
};

struct SparseOptions {
  /// Entries of the same row and column become one, where the first of them was, with the sum of
  /// their values. Otherwise each counts by itself, as parallel edges do.
  bool sum_repeats = true;
  /// Takes rows that share columns one after another, which fills tiles and spares caches. Rows
  /// keep their numbers.
  bool reorder = false;
  SparseTiles tiles = SparseTiles::kNever;
};

/// Row i attends to the columns j of its entries, in each head by itself. The matrix's values play
/// no part. Rows of queries, keys and values hold their heads side by side.
struct SparseAttention {
  DenseRows queries;
  DenseRows keys;
  DenseRows values;
  int heads = 1;
  /// A score is factor * q[i] . k[j] + bias. In GAT's additive form, heads of q and k have one
  /// feature, and it is the leaky ReLU of q[i] + k[j] + bias, whose slope is the factor.
  bool is_additive = false;
  double factor = 1;
  DenseRows bias;  ///< [entries, heads] in the type of the sums, or none.
  /// The share of the weights that are dropped, as the integer at `seed`, on the device, decides.
  float dropout = 0;
  const std::int64_t* seed = nullptr;

  // What attend() writes, and attend_backward() reads.
  DenseRows out;
  DenseRows softmax;  ///< [rows, 2 * heads] in the type of the sums.
};

struct SparseAttentionGradients {
  DenseRows out;  ///< This one is given.
  DenseRows queries;
  DenseRows keys;
  DenseRows values;
  DenseRows bias;  ///< Or none.
};

/// An executor with threads of its own, or with as many as there are cores.
TARE_API Executor own_threads(int threads = 0);

/// A sparse matrix, planned once. Copies share it, and any thread may call any method. Its entries
/// keep the order in which they were given. An empty row gives zeros, and no result depends on the
/// threads. Pointers are to the memory of its device, and no result may overlap an argument. On a
/// GPU a method only launches kernels, so it may be captured in a CUDA graph.
class TARE_API SparseMatrix {
 public:
  /// Gives memory on the GPU, fit for use and for release in the order of the executor's stream.
  using Allocate = std::function<std::shared_ptr<void>(std::int64_t bytes)>;

  /// Indices are I32 or I64, in any order. Values are F32, F64 or BF16, or without data all 1.
  /// Rows, columns and entries each number below 2^31 - 1024. The arrays are on the host, and are
  /// copied.
  static SparseMatrix from_csr(std::int64_t rows, std::int64_t columns, const View<1>& starts,
                               const View<1>& column_indices, const View<1>& values = {},
                               const SparseOptions& options = {});
  static SparseMatrix from_coo(std::int64_t rows, std::int64_t columns, const View<1>& row_indices,
                               const View<1>& column_indices, const View<1>& values = {},
                               const SparseOptions& options = {});

  /// The same matrix on the calling thread's current GPU. Calls take scratch from `allocate` too.
  [[nodiscard]] SparseMatrix on_gpu(Allocate allocate, const Executor& executor) const;
  /// Has the same entries in the same order, and shares its plans with this one.
  [[nodiscard]] SparseMatrix transposed() const;

  [[nodiscard]] int rows() const;
  [[nodiscard]] int columns() const;
  [[nodiscard]] int entries() const;
  /// Held on its device for products, not counting the transpose's.
  [[nodiscard]] std::int64_t bytes() const;
  [[nodiscard]] bool is_on_gpu() const;
  [[nodiscard]] bool uses_tiles() const;

  struct Entries {
    std::vector<std::int32_t> rows;
    std::vector<std::int32_t> columns;
    std::vector<double> values;  ///< Empty if all are 1.
  };
  [[nodiscard]] Entries list_entries() const;
  [[nodiscard]] std::vector<std::int32_t> row_sizes() const;
  [[nodiscard]] bool has_values() const;

  /// out[i] is the sum, mean or maximum of value * x[j] over row i's entries. `values`, which are
  /// F32 or F64, replace the matrix's own.
  void multiply(const DenseRows& x, const DenseRows& out, const Executor& executor,
                Reduce reduce = Reduce::kSum, const View<1>& values = {}) const;
  /// The gradient of x for Reduce::kMax, in F32 or F64. Entries that tie share it equally, and each
  /// one's share is left in `shares`, which has the shape of `out`.
  void max_backward(const DenseRows& x, const DenseRows& out, const DenseRows& of_out,
                    const DenseRows& shares, const DenseRows& of_x, const Executor& executor,
                    const View<1>& values = {}) const;
  /// out[entry] = x[i] . y[j], which is the gradient of the values if x is that of a sum of y.
  void sample_product(const DenseRows& x, const DenseRows& y, const View<1>& out,
                      const Executor& executor) const;

  /// Heads have at most 4,096 features.
  void attend(const SparseAttention& attention, const Executor& executor) const;
  void attend_backward(const SparseAttention& attention, const SparseAttentionGradients& gradients,
                       const Executor& executor) const;

 private:
  struct State;
  SparseMatrix(std::shared_ptr<State> state, bool is_transposed)
      : state_(std::move(state)), is_transposed_(is_transposed) {}

  std::shared_ptr<State> state_;
  bool is_transposed_;
};

}  // namespace tare
