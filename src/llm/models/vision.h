// A model's vision tower, and the blocks that such towers are made of.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "io/config.h"
#include "llm/models/weight_store.h"
#include "llm/ops/token_graph.h"
#include "tare/request.h"

namespace tare {

/// A square of pixels, in a grid of `rows` by `columns`.
struct Patch {
  int row;
  int column;
  int rows;
  int columns;
};

struct WeightedRow {
  int row;
  float weight = 1;
};

struct Vision {
  enum Input : uint8_t { kPixels, kPositions, kAngles };

  /// From a row for each patch to a row for each token. A token's patches are consecutive rows.
  TokenGraph graph;
  int patch = 1;                 ///< The pixels along a patch's side.
  int merge = 1;                 ///< The patches along a token's side.
  int side = 0;                  ///< If not zero, every image is a square of so many pixels a side.
  int most_tokens = 0;           ///< If not zero, no image has more.
  std::set<int> unfit_adapters;  ///< Those that would change the tower, which takes none.

  /// kPixels is [channel][frame][y][x], with each frame alike, or else [y][x][channel].
  int frames = 1;
  bool channels_last = false;
  std::array<std::array<float, 256>, 3> levels = {};  ///< What each channel's bytes stand for.
  /// kPositions is a weighted sum of some rows of this table.
  TensorSource position_table;
  std::function<std::vector<WeightedRow>(const Patch&)> position_of;
  /// kAngles is a rope table, of these times the patch's row and then of these times its column.
  std::vector<float> frequencies;

  // For the decoder.
  Token token = 0;     ///< A prompt has it in the place of each of an image's tokens.
  Token stand_in = 0;  ///< The id that tables are looked up by there.
  /// A token's features are so many hidden states. The first is its embedding, and each other is
  /// added after a layer, from the first on: DeepStack (Meng et al., 2024).
  int parts = 1;
  /// If not zero, an image's tokens all see each other, and are at most so many.
  int span = 0;
  bool spans_need_window = false;  ///< Whether layers without a window stay causal.
  RopeSections rope_sections = {};

  /// The pixels along a token's side.
  [[nodiscard]] int cell() const { return patch * merge; }
  /// The span in a layer with that window.
  [[nodiscard]] int span_in(int window) const {
    return spans_need_window && window == 0 ? 0 : span;
  }
  /// Throws if the model does not take an image of that size.
  [[nodiscard]] int64_t tokens_of(const Image& image) const;
};

struct VisionSettings {
  Config model;         ///< config.json.
  Config text;          ///< Its `text_config`, with the family's defaults.
  Config preprocessor;  ///< What transformers' image processor is made from.
};

/// A layer of a plain vision transformer: the names of its modules, and their settings.
struct VitLayer {
  std::string first_norm;
  std::vector<std::string> qkv;  ///< Three matrices, or one with the rows of all.
  std::string output;
  std::string second_norm;
  std::string up;
  std::string down;
  int heads;
  int intermediate;
  Activation activation;
  float epsilon;
};

/// Adds blocks to a tower's graph. Names lack the "model." that a checkpoint may have before them.
class TowerBuilder : public TokenGraph {
 public:
  TowerBuilder(const Checkpoint& checkpoint, std::string origin);

  Vision vision;

  [[nodiscard]] bool has(const std::string& name) const { return weights_.has_outer(name); }
  TensorSource weight(const std::string& name, std::vector<int64_t> shape);
  /// Sets the levels, as a preprocessor with those defaults rescales and normalises.
  void read_levels(const Config& preprocessor, std::string_view defaults);

  // The inputs, in this order. Set the fields of `vision` that describe each first.
  Value pixels();
  Value positions();
  Value angles(int head_size, const Config& config, double usual_theta);

  /// A module's product. Its weights have `outputs` rows of that `kernel`, or else are a matrix.
  Value dense(Value x, const std::string& name, int outputs, bool bias = true,
              std::vector<int64_t> kernel = {});
  Value layer_norm(Value x, const std::string& name, float epsilon);
  /// Without weights, of each group of `size` elements.
  Value plain_norm(Value x, int size, float epsilon);
  /// A vector times `factor`, as every row of a value like `x`.
  Value constant(Value x, const TensorSource& values, float factor = 1);
  Value clamp(Value x, float lowest, float highest);
  /// Among all of an image's patches.
  Value attend(Value queries, Value keys, Value values, int head_size, float scale);
  Value layer(Value x, const std::string& prefix, const VitLayer& block,
              std::optional<Value> rope_table = {});
  /// A row for each token: those of its patches side by side, or their mean times `scale`.
  Value shuffle(Value x);
  Value average(Value x, float scale = 1);
  /// Side by side.
  Value join(std::vector<Value> parts);

  Vision finish() &&;

 private:
  CheckpointWeights weights_;
  DType dtype_ = DType::kF32;  ///< That of the latest module's weights.
};

/// A width of up to 65536, under that key.
int read_width(const Config& config, std::string_view key);
/// A number of heads under that key, which must divide `hidden` into heads that Tare takes.
int read_heads(const Config& config, std::string_view key, int hidden);

/// Null if the model has no tower that Tare knows, or no settings for its preprocessing. If it has
/// one that cannot run, a line in `notes` says why. No matrix is read.
std::shared_ptr<const Vision> open_vision(const std::filesystem::path& folder, const Config& config,
                                          const Config& text, const Checkpoint& checkpoint,
                                          std::vector<std::string>& notes);

}  // namespace tare
