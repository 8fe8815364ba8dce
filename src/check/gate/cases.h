// The cases of `tare check`. Each runs some kernels on small awkward shapes, and throws a Mismatch
// if their results are not the reference's.
#pragma once

#include <functional>
#include <memory>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/matmul/matmul.h"

namespace tare::checks {

class Mismatch : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// These are wider than the conformance tests': a false alarm here would cost a user a device.
constexpr double kF32Tolerance = 2e-4;
/// For results that pass through BF16, as weights may on their way to cuBLASLt.
constexpr double kRoundingTolerance = 2e-2;

/// Throws unless each value is within `tolerance`, relative to the largest that is expected.
void expect_close(std::string_view what, std::span<const float> found,
                  std::span<const double> expected, double tolerance);
void expect_close(std::string_view what, std::span<const float> found,
                  std::span<const float> expected, double tolerance = 0);

struct Case {
  std::string name;
  std::function<void()> run;
};

/// What the cases run on.
struct Subject {
  std::shared_ptr<dev::Device> device;
  bool is_thorough;  ///< The short form has fewer shapes.
  /// The matmul variants, by case, that this device has run already under other features.
  std::set<std::string>& variants_seen;
};

using Cases = std::vector<Case>;

/// Every format's decoders and its matmul in every variant; the prologue, epilogues and experts.
Cases matmul_cases(const Subject& subject);
/// KV writes and encoding, and attention for decoding and for prefill.
Cases attention_cases(const Subject& subject);
Cases delta_cases(const Subject& subject);
Cases sampling_cases(const Subject& subject);
/// Activations, norms, pooling, low-rank updates, RoPE, and the choice and combination of experts.
Cases row_cases(const Subject& subject);
/// Kernels that each read the one before's result, launched together and replayed.
Cases chain_cases(const Subject& subject);
/// The codecs and sums of collectives, and arrays within an error bound.
Cases wire_cases(const Subject& subject);
/// Products and attention with a sparse matrix, shortest paths, and sparse tensors.
Cases sparse_cases(const Subject& subject);
/// What only the CPU does: the archive's loops, quantising, and the softmax of `tare eval`.
Cases host_cases(const Subject& subject);

}  // namespace tare::checks
