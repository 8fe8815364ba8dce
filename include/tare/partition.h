// A graph divided among ranks, and the features that cross its boundaries.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "tare/sparse.h"

namespace tare {

/// Each node's part, by METIS. Parts are about equal, and few edges run between them.
TARE_API std::vector<std::int32_t> partition(const SparseMatrix& graph, int parts);

/// The rows of one part. Its columns are its own nodes and then its halo: the others that its rows
/// name, by owner and then ascending. An all-to-all of the rows `sent` therefore gives the halo's.
struct Subgraph {
  std::vector<std::int32_t> nodes;      ///< Its own, ascending.
  std::vector<std::int32_t> positions;  ///< Of its entries among the whole graph's.
  SparseMatrix::Entries entries;
  std::vector<std::int32_t> sent;  ///< Its rows that each other part needs, part after part.
  std::vector<std::int64_t> send_counts;
  std::vector<std::int64_t> receive_counts;
};

TARE_API Subgraph subgraph(const SparseMatrix& graph, std::span<const std::int32_t> owners,
                           int parts, int part);

/// Sends the same rows again and again, as only the channels that have changed enough, after Sift.
/// One coder encodes, and another of the same size decodes each of its messages in turn.
class TARE_API ChangeCoder {
 public:
  /// No value is off by more than `error`, from 0.0001 to 1, times its row's largest magnitude, or
  /// by 2^-127. A row with a NaN or an infinity arrives as NaNs.
  ChangeCoder(std::int64_t rows, int width, double error);
  ~ChangeCoder();

  /// Both take F32 [rows, width] on the host.
  std::vector<std::uint8_t> encode(const DenseRows& rows);
  void decode(std::span<const std::uint8_t> message, const DenseRows& rows);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tare
