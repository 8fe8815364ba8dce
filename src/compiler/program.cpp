#include "tare/program.h"

#include <algorithm>

#include "compiler/describe.h"
#include "compiler/executable.h"
#include "compiler/ops.h"
#include "core/ending.h"
#include "core/error.h"
#include "device/device_rows.h"

namespace tare {

struct Program::State {
  State(const Graph& graph, const ProgramOptions& options)
      : device(dev::open_batch_invariant(options.device).device),
        executable(*device, graph, {.weights = options.device.weights, .fuse = options.fuse}),
        piece_rows(executable.plan().piece_rows()) {
    executable.reserve(piece_rows, 0);
    for (const Node& node : graph.nodes()) {
      if (node.is<op::Input>())
        input_widths.push_back(size_t{1} * node.results[0].rows() * node.width());
    }
  }

  [[nodiscard]] size_t width() const {
    const PlanNode& last = executable.plan().nodes.back();
    return size_t{1} * last.rows_each * last.width;
  }

  void run_piece(const std::vector<std::span<const float>>& inputs, size_t first,
                 std::span<float> result, int rows) {
    const Batch batch({rows});
    const PlanNodes& nodes = executable.plan().nodes;
    for (int i = 0; i < std::ssize(nodes); ++i) {
      const auto* input = nodes[i].kernel.as<op::Input>();
      if (input == nullptr) continue;
      const size_t each = input_widths[input->index];
      upload_rows(*device, executable.rows({i}, batch.size),
                  inputs[input->index].subspan(first * each, rows * each));
    }
    executable.launch(batch);
    const Rows out = executable.result(batch.size);
    download_rows(*device, result.subspan(first * width(), rows * width()), out);
  }

  std::unique_ptr<dev::Device> device;
  Executable executable;
  int piece_rows;
  std::vector<size_t> input_widths;
  ForkSafeMutex in_use;
};

Program::Program(const Graph& graph, const ProgramOptions& options)
    : state_(std::make_unique<State>(graph, options)) {}

Program::Program(Program&&) noexcept = default;
Program& Program::operator=(Program&&) noexcept = default;
Program::~Program() = default;

int Program::width() const { return static_cast<int>(state_->width()); }

void Program::run(const std::vector<std::span<const float>>& inputs,
                  std::span<float> result) const {
  const std::vector<size_t>& widths = state_->input_widths;
  if (inputs.size() != widths.size()) {
    fail("the graph has {} inputs, but was given {}", widths.size(), inputs.size());
  }
  if (result.size() % width() != 0) {
    fail("the result has room for {} values, which are not whole rows of {}", result.size(),
         width());
  }
  const size_t rows = result.size() / width();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].size() != rows * widths[i]) {
      fail("input {} has {} values; expected {} rows, as in the result, of {}", i, inputs[i].size(),
           rows, widths[i]);
    }
  }
  const std::scoped_lock lock(state_->in_use);
  for (size_t first = 0; first < rows; first += state_->piece_rows) {
    state_->run_piece(inputs, first, result,
                      static_cast<int>(std::min<size_t>(state_->piece_rows, rows - first)));
  }
}

Explanation explain(const Graph& graph, int rows, const DeviceOptions& device) {
  if (rows < 1) fail("rows must be at least 1, but is {}", rows);
  return describe_plans(graph, dev::open_batch_invariant(device), Batch({rows}), device.weights);
}

}  // namespace tare
