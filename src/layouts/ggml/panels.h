// ggml's blocks, for the CPU. They keep every byte as it is: a block's words go to WordPanels,
// where four neighbouring codes already are a quad. One or two bytes may be left over, which are
// then the block's scale, and lie apart as [panel][block][row].
#pragma once

#include "core/thread_pool.h"
#include "layouts/ggml/format.h"
#include "layouts/quads.h"

namespace tare::ggml {

constexpr int words_in(const Type& type) { return type.block_bytes / 4; }
constexpr int spare_bytes(const Type& type) { return type.block_bytes % 4; }
/// The byte of a block at which its words begin.
constexpr int words_at(const Type& type) { return type.scale_at == 0 ? spare_bytes(type) : 0; }

class Panels {
 public:
  using Element = BFloat16;

  Panels(const Type& type, const TensorSource& source, ThreadPool& pool, HostArena& arena);

  [[nodiscard]] const Type& type() const { return *type_; }
  [[nodiscard]] std::string_view name() const { return type_->name; }
  [[nodiscard]] const PanelShape& shape() const { return shape_; }
  [[nodiscard]] int64_t bytes() const { return words_.bytes() + spares_.bytes(); }
  [[nodiscard]] WordPanels::Cursor words(int panel) const { return words_.of(panel); }
  [[nodiscard]] uint8_t* spares(int panel) const {
    return spares_.as<uint8_t>() + int64_t{panel} * blocks() * kPanelRows * spare_bytes(*type_);
  }

  /// The plain decoders: of a row, and of [kPanelRows][columns], rounding to BF16.
  void decode_row(int row, float* weights) const;
  void decode_panel(int panel, std::span<BFloat16> rows) const;

 private:
  [[nodiscard]] int blocks() const { return shape_.columns / type_->block_columns; }

  const Type* type_;
  PanelShape shape_;
  WordPanels words_;
  Buffer spares_;
};

}  // namespace tare::ggml
