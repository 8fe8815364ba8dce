#include "compiler/generated/program.h"

#include <sys/mman.h>

#include "core/error.h"
#include "core/hash.h"
#include "core/numeric.h"
#include "device/gpu.h"
#include "tare/guest_matrix.h"

namespace tare {
namespace gen {
namespace {

Buffer upload_numbers(dev::Device& device, const std::vector<int32_t>& numbers) {
  Buffer buffer = device.allocate(4 * std::ssize(numbers));
  device.upload(buffer.as(), std::as_bytes(std::span(numbers)));
  device.synchronize();
  return buffer;
}

/// A counting sort, which keeps the edges of a row in their order. Returns the starts of the rows.
template <class Index>
std::vector<int32_t> sort_edges(std::span<const std::byte> bytes, int64_t rows,
                                std::vector<int32_t>& edges) {
  const std::span index(reinterpret_cast<const Index*>(bytes.data()), edges.size());
  std::vector<int32_t> starts(rows + 2);
  for (const Index row : index) {
    if (row < 0 || row >= rows)
      fail("an index is out of range: it is {}, and its axis has {} places", row, rows);
    ++starts[row + 2];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int32_t edge = 0; const Index row : index) edges[starts[row + 1]++] = edge++;
  return starts;
}

}  // namespace

dev::Device& borrowed_device(Device kind, const Executor& executor) {
  if (kind == Device::kAuto) fail("generated kernels need the device of their memory, not auto");
  thread_local std::map<int, std::unique_ptr<dev::Device>> devices;
  std::unique_ptr<dev::Device>& device = devices[kind == Device::kCuda ? current_gpu() : -1];
  if (!device) device = dev::open_borrowing(kind);
  device->borrow(executor);
  return *device;
}

void require_operands(const TensorAddresses& operands, const TensorGraph& graph,
                      int64_t workspace_bytes) {
  const auto outputs = std::ranges::count(graph.results(), -1, &TensorResult::input);
  if (std::ssize(operands.inputs) != graph.inputs() || std::ssize(operands.outputs) != outputs) {
    fail("the graph has {} inputs and {} outputs, but was given {} and {}", graph.inputs(), outputs,
         operands.inputs.size(), operands.outputs.size());
  }
  if (workspace_bytes > 0 && operands.workspace == nullptr)
    fail("the workspace of {} is missing", describe_bytes(workspace_bytes));
}

void prefer_huge_pages(const dev::Device& device, void* data, int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  if (device.is_gpu() || bytes < 2 * kHugePage) return;
  const auto start = reinterpret_cast<int64_t>(data);
  const int64_t skipped = round_up(start, kHugePage) - start;
  // A kernel without them may refuse.
  static_cast<void>(madvise(static_cast<std::byte*>(data) + skipped,
                            (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE));
}

Kernels::Kernels(const TensorGraph& graph, const dev::Device& device)
    : plan_(graph, target_for(device.kind())) {
  std::vector<std::string> sources;
  for (const Grouping::Group& group : plan_.groups) {
    Source source = write_kernel(group.nest);
    if (source.arguments[0] > INT32_MAX) fail("a tensor is too large for a generated kernel");
    sources.push_back(source.whole(target_for(device.kind())));
    arguments_.push_back(std::move(source.arguments));
    for (const Slab& slab :
         slabs_.emplace_back(cut_slabs(plan_.nodes, group.nest, device.costs().cache_bytes / 4))) {
      decoded_bytes_ = std::max(decoded_bytes_, slab.bytes);
    }
  }
  kernels_ = dev::load_kernels(device, sources);
}

std::byte* Kernels::address(int node, const TensorAddresses& operands) const {
  const auto [kind, number] = plan_.homes.at(node);
  if (kind == Home::Kind::kWorkspace) return static_cast<std::byte*>(operands.workspace) + number;
  return static_cast<std::byte*>(
      (kind == Home::Kind::kInput ? operands.inputs : operands.outputs)[number]);
}

// A graph's edges seldom change, and their checksum takes far less time than sorting them.
std::shared_ptr<const Kernels::SortedEdges> Kernels::sorted_edges(
    dev::Device& device, int scatter, const TensorAddresses& operands) const {
  const TensorNode& node = plan_.nodes[scatter];
  const TensorNode& index = plan_.nodes[node.inputs[1]];
  const auto [holder, first] = find_index(plan_.nodes, scatter);
  std::span<const std::byte> bytes(address(holder, operands) + first * bits_of(index.dtype) / 8,
                                   index.bytes());
  std::vector<std::byte> downloaded(device.is_gpu() ? bytes.size() : 0);
  if (device.is_gpu()) {
    device.download(downloaded, bytes.data());
    bytes = downloaded;
  }
  const uint64_t sum = hash_bytes(bytes);
  const std::scoped_lock lock(sorting_);
  std::shared_ptr<const SortedEdges>& sorted = sorted_[scatter];
  if (!sorted || sorted->checksum != sum) {
    std::vector<int32_t> edges(index.elements());
    const auto sort = index.dtype == DType::kI64 ? sort_edges<int64_t> : sort_edges<int32_t>;
    const std::vector<int32_t> starts = sort(bytes, node.shape[node.as<Scatter>()->axis], edges);
    sorted = std::make_shared<SortedEdges>(
        SortedEdges{sum, upload_numbers(device, starts), upload_numbers(device, edges)});
  }
  return sorted;
}

int64_t Kernels::decode(int node, const Slab::Decoded& rows, const TensorAddresses& operands,
                        const Executor& executor) const {
  const auto& matrix = *reinterpret_cast<const GuestMatrix*>(address(node, operands));
  const Shape& expected = plan_.nodes[node].shape;
  if (Shape{matrix.rows(), matrix.columns()} != expected) {
    fail("a packed matrix is {} x {}; expected {} x {}", matrix.rows(), matrix.columns(),
         expected[0], expected[1]);
  }
  std::byte* room =
      static_cast<std::byte*>(operands.workspace) + plan_.workspace_bytes + rows.offset;
  matrix.unpack(rows.first, {room, rows.count, matrix.padded_columns()}, executor);
  return reinterpret_cast<int64_t>(room) - int64_t{2} * rows.first * matrix.padded_columns();
}

void Kernels::launch(dev::Device& device, const TensorAddresses& operands,
                     const Executor& executor) const {
  int has_bad_index = 0;
  std::map<int, std::shared_ptr<const SortedEdges>> sorted;
  std::vector<int64_t> arguments;
  for (size_t at = 0; at < kernels_.size(); ++at) {
    const Grouping::Group& group = plan_.groups[at];
    arguments = arguments_[at];
    arguments[kFlagArgument] = reinterpret_cast<int64_t>(&has_bad_index);
    for (int64_t* next = &arguments[kFirstBuffer]; const auto& [node, part] : group.nest.buffers) {
      if (part != Access::Part::kValue && !sorted[node])
        sorted[node] = sorted_edges(device, node, operands);
      *next++ =
          reinterpret_cast<int64_t>(part == Access::Part::kValue   ? address(node, operands)
                                    : part == Access::Part::kEdges ? sorted[node]->edges.as()
                                                                   : sorted[node]->row_starts.as());
    }
    for (const int member : group.members) {
      if (plan_.homes.at(member).kind != Home::Kind::kInput) {
        prefer_huge_pages(device, address(member, operands), plan_.nodes[member].bytes());
      }
    }
    for (const Slab& slab : slabs_[at]) {
      arguments[0] = slab.tasks;
      arguments[kFirstTaskArgument] = slab.first_task;
      for (const Slab::Decoded& rows : slab.decoded) {
        arguments[kFirstBuffer + rows.buffer] =
            decode(group.nest.buffers[rows.buffer].node, rows, operands, executor);
      }
      kernels_[at](device, arguments, 0);
    }
    if (has_bad_index != 0) fail("an index is out of range");
  }
}

}  // namespace gen

struct TensorProgram::State {
  State(const TensorGraph& source, Device kind)
      : graph(source), device(kind), kernels(graph, gen::borrowed_device(kind, {})) {}

  TensorGraph graph;
  Device device;
  gen::Kernels kernels;
};

TensorProgram::TensorProgram(const TensorGraph& graph, Device device)
    : state_(std::make_unique<State>(graph, device)) {}
TensorProgram::TensorProgram(TensorProgram&&) noexcept = default;
TensorProgram::~TensorProgram() = default;

int64_t TensorProgram::workspace_bytes() const { return state_->kernels.workspace_bytes(); }

void TensorProgram::run(const TensorAddresses& operands, const Executor& executor) const {
  gen::require_operands(operands, state_->graph, workspace_bytes());
  state_->kernels.launch(gen::borrowed_device(state_->device, executor), operands, executor);
}

std::vector<KernelReport> explain(const TensorGraph& graph, Device device) {
  const gen::Grouping plan(graph, gen::target_for(device));
  std::vector<KernelReport> reports;
  for (const auto& [members, nest] : plan.groups) {
    KernelReport report{.work = gen::describe_work(nest), .source = gen::write_kernel(nest).text};
    for (const auto& [at, part] : nest.buffers) {
      const TensorNode& node = plan.nodes[at];
      if (part == gen::Access::Part::kValue) {
        (std::ranges::count(members, at) > 0 ? report.written_bytes : report.read_bytes) +=
            node.bytes();
      } else {
        report.read_bytes +=
            4 * (part == gen::Access::Part::kEdges ? plan.nodes[node.inputs[1]].elements()
                                                   : node.shape[node.as<gen::Scatter>()->axis]);
      }
    }
    reports.push_back(std::move(report));
  }
  return reports;
}

}  // namespace tare
