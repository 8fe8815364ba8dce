// Fuses a graph that is no language model: a residual network that gives points in space a colour.
#include <tare/program.h>

#include <cmath>
#include <exception>
#include <iostream>
#include <list>
#include <random>
#include <string>
#include <vector>

namespace {

constexpr int kFeatures = 3;
constexpr int kHidden = 256;

/// Made-up weights, and the memory that their tensors point to.
class Weights {
 public:
  tare::Tensor make(int rows, int columns) {
    std::normal_distribution<float> normal(0, 1 / std::sqrt(static_cast<float>(columns)));
    std::vector<float>& values = kept_.emplace_back(std::size_t{1} * rows * columns);
    for (float& value : values) value = normal(random_);
    return {"weights " + std::to_string(kept_.size()),
            tare::DType::kF32,
            {rows, columns},
            std::as_bytes(std::span(values))};
  }

 private:
  std::mt19937 random_;  // NOLINT(bugprone-random-generator-seed): the same network each time
  std::list<std::vector<float>> kept_;
};

tare::Graph colour_field(Weights& weights) {
  tare::Graph graph;
  const auto layer = [&](tare::Value x, int outputs) {
    const tare::Value product = graph.linear(x, weights.make(outputs, graph.width(x)));
    return graph.add_bias(product, weights.make(1, outputs));
  };
  tare::Value x = layer(graph.input(kFeatures), kHidden);
  for (int block = 0; block < 4; ++block) {
    const tare::Value normalised = graph.rms_norm(x, weights.make(1, kHidden));
    const tare::Value inner = graph.activate(layer(normalised, kHidden), tare::Activation::kRelu);
    x = graph.add(x, graph.scale(layer(inner, kHidden), 0.5F));
  }
  graph.activate(layer(x, 3), tare::Activation::kSigmoid);
  return graph;
}

}  // namespace

int main() try {
  Weights weights;
  const tare::Graph graph = colour_field(weights);
  const tare::Explanation plans = tare::explain(graph, 1);
  for (const tare::LaunchReport& launch : plans.fused.launches) std::cout << launch.work << '\n';
  std::cout << plans.fused.launches.size() << " launches instead of "
            << plans.unfused.launches.size() << '\n';

  std::vector<float> points(std::size_t{1000} * kFeatures);
  for (std::size_t i = 0; i < points.size(); ++i) points[i] = std::sin(static_cast<float>(i));
  std::vector<float> colours(std::size_t{1000} * 3);
  std::vector<float> unfused(colours.size());
  tare::Program(graph).run({points}, colours);
  tare::Program(graph, {.device = {}, .fuse = false}).run({points}, unfused);
  std::cout << "the colours are " << (colours == unfused ? "equal" : "different") << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
