#include "llm/models/model.h"
#include "tare/simulate.h"

namespace tare::train {

ModelShape model_shape(std::string_view config) {
  const Model model = random_model(config);
  ModelShape shape{.layers = 0};
  for (const TensorSource& tensor : model.stored) {
    shape.parameters += static_cast<double>(tensor.elements());
  }
  int widths = 0;
  for (const Node& node : model.graph.nodes()) {
    if (node.results.empty()) continue;
    const int values = node.results[0].rows() * node.width();  // Of all the chosen experts.
    if (node.matrix && !node.is<op::Embed>()) {
      shape.active_parameters += values * static_cast<double>(node.matrix->shape.back());
    }
    if (node.is<op::Attention>()) widths += values;
    if (node.is<op::Attention>() || node.is<op::Delta>()) ++shape.layers;
  }
  shape.layers = std::max(shape.layers, 1);
  shape.attention_width = widths / shape.layers;
  return shape;
}

}  // namespace tare::train
