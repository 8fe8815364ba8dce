// Runs the sparse kernels on an awkward matrix, beside what they should compute.
#pragma once

#include <string>

#include "check/rig.h"
#include "sparse/operations.h"

namespace tare {

class SparseRig : public Rig {
 public:
  struct Comparison {
    std::string what;
    std::vector<float> found;
    std::vector<double> expected;
  };
  using Comparisons = std::vector<Comparison>;

  struct Shape {
    DType dtype = DType::kF32;
    int rows = 21;
    int columns = 37;
    int heavy = 70;  ///< The further entries of one row, and of one column.
    bool has_values = true;
    bool is_reordered = false;
    bool has_tiles = false;
  };

  /// The matrix has empty rows and repeats, and its entries come in no order.
  SparseRig(std::shared_ptr<dev::Device> device, const Shape& shape);

  [[nodiscard]] const csr::Plan& plan() const { return *plan_; }
  [[nodiscard]] double tolerance() const { return shape_.dtype == DType::kBF16 ? 2e-2 : 2e-5; }

  /// Sums, means, maxima with their gradient, and sampled products.
  Comparisons products(int width);
  /// The result and all gradients, with a bias and dropout. Keys of size 0 make it additive.
  Comparisons attention(int heads, int key_size, int value_size);
  /// Sums, of which those of the rows that meet the first column are NaNs.
  Comparison sums_with_nan(int width);

 private:
  /// Numbers on the host and on the device, where the rows are not quite contiguous.
  struct Dense {
    std::vector<double> values;
    Rows rows;

    double& operator()(int row, int column) { return values[row * rows.width + column]; }
  };

  Dense dense(DType dtype, int count, int width, std::vector<float> values = {});
  Dense random(const std::string& name, int count, int width);
  Comparison compare(std::string what, const Dense& result);
  Comparison aggregated(csr::Aggregation how, Dense& x, Dense& out);

  Shape shape_;
  csr::Indices rows_;
  csr::Indices columns_;
  std::vector<float> values_;
  csr::Csr a_;
  csr::Csr transpose_;
  std::optional<csr::Plan> plan_;
  std::optional<csr::Plan> transposed_plan_;
};

}  // namespace tare
