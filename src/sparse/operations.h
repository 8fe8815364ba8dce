// Whole operations on a planned matrix, as kernels and the scratch between them. Their arguments
// have been checked. See SparseMatrix.
#pragma once

#include "kernels/mttkrp/mttkrp.h"
#include "kernels/sparse/programs.h"
#include "sparse/plan.h"

namespace tare::csr {

/// Fills in the call's pattern and scratch, and its values if it has none. Values that it has are
/// in the caller's order.
void aggregate(dev::Device& device, const Plan& a, SpmmCall call);

struct MaxBackward {
  Values values;
  Rows x;
  Rows out;
  Rows of_out;
  Rows shares;
  Rows of_x;
};

void max_backward(dev::Device& device, const Plan& a, const Plan& transpose,
                  const MaxBackward& call);

void sample_product(dev::Device& device, const Plan& a, const Rows& x, const Rows& y, void* out);

struct Attention {
  AttentionInputs in;
  Rows out;
  Rows softmax;
};

struct AttentionGradients {
  Rows out;
  Rows queries;
  Rows keys;
  Rows values;
  Rows bias;
};

void attend(dev::Device& device, const Plan& a, const Attention& attention);
void attend_backward(dev::Device& device, const Plan& a, const Plan& transpose,
                     const Attention& attention, const AttentionGradients& of);

/// Fills in the call's scratch.
void mttkrp(dev::Device& device, MttkrpCall call);

/// Times a BF16 product with and without the plan's tiles.
bool are_tiles_faster(dev::Device& device, Plan& a, int rows, int columns);

}  // namespace tare::csr
