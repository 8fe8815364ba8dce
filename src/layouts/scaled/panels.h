// Scaled integers and FP8, for the CPU.
//
// A row's codes are cut into units, which are dealt to four planes in turn: [plane][panel][turn]
// [row]. A unit of integers is a word, paired for products of 16-bit lanes, and one of FP8 is two
// bytes. Each group of a panel has a record: the 32 rows' scales, then their zero points if any.
#pragma once

#include "core/thread_pool.h"
#include "layouts/panel.h"
#include "layouts/scaled/format.h"

namespace tare {

/// What does not depend on the code.
class ScaledPlanes {
 public:
  using Element = float;
  static constexpr int kPlanes = 4;

  ScaledPlanes(const TensorSource& source, ThreadPool& pool, HostArena& arena);

  [[nodiscard]] const PanelShape& shape() const { return shape_; }
  [[nodiscard]] const Encoding::Scaling& scaling() const { return encoding_.scaling; }
  [[nodiscard]] int64_t bytes() const {
    return codes_.bytes() + records_.bytes() + 4 * std::ssize(scaling().order);
  }
  [[nodiscard]] int64_t plane_bytes() const { return codes_.stride(); }
  /// In the first plane.
  [[nodiscard]] std::byte* codes(int panel) const {
    return codes_.first() + panel * row_.scales * (kPanelRows / kPlanes);
  }
  [[nodiscard]] int record_bytes() const {
    return kPanelRows * (row_.scale_bytes + (scaling().has_zeros ? 1 : 0));
  }
  [[nodiscard]] std::byte* record(int panel, int group) const {
    return records_.as() + (int64_t{panel} * row_.groups + group) * record_bytes();
  }

  /// The plain decoder: fills [kPanelRows][padded_columns], in the order of the codes.
  void decode_panel(int panel, std::span<float> rows) const;

 private:
  template <class Unit>
  [[nodiscard]] Unit* unit(int panel, int64_t index) const {
    return reinterpret_cast<Unit*>(codes(panel) + index % kPlanes * plane_bytes()) +
           index / kPlanes * kPanelRows;
  }

  void write_panel(int panel, const std::byte* rows);

  PanelShape shape_;
  Encoding encoding_;
  ScaledRow row_;
  Planes codes_;
  Buffer records_;
};

template <class Code>
struct ScaledPanels : ScaledPlanes {
  static constexpr std::string_view kName = Code::kName;
  using ScaledPlanes::ScaledPlanes;
};

}  // namespace tare
