#include "tare/convert.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <regex>
#include <set>

#include "core/error.h"
#include "core/files/file.h"
#include "core/files/untrusted_text.h"
#include "core/slices.h"
#include "io/archive_writer.h"
#include "io/converted.h"
#include "io/model_files.h"
#include "io/quantised/scheme.h"
#include "io/safetensors.h"
#include "layouts/binary/binarise.h"
#include "layouts/integer/quantise.h"
#include "layouts/recode.h"
#include "layouts/sparse/prune.h"
#include "llm/models/adapter.h"
#include "llm/models/weight_store.h"
#include "llm/ops/experts.h"
#include "tare/gguf.h"
#include "tools/calibration.h"
#include "tools/planned_output.h"

namespace tare {
namespace {

namespace fs = std::filesystem;
using Tensors = decltype(Checkpoint::tensors);
using Sums = std::map<std::string, ColumnSums>;

constexpr const char* kWeightFile = "model.safetensors.tare";
constexpr std::array<std::string_view, 5> kFormatNames = {"int8", "int4", "sparse", "binary",
                                                          "none"};

std::string_view name_of(LossyFormat format) { return kFormatNames.at(static_cast<int>(format)); }

Pruning check_options(const ConvertOptions& options) {
  if (options.format == LossyFormat::kNone && options.lora.empty())
    fail("there is nothing to do without a format or an adapter");
  const bool is_sparse = options.format == LossyFormat::kSparse;
  if (options.sparsity && !is_sparse && options.format != LossyFormat::kBinary) {
    fail("sparsity is for the sparse and binary formats, and not for {}", name_of(options.format));
  }
  const Pruning pruning{options.sparsity.value_or(Pruning().sparsity), options.block};
  if (!(pruning.sparsity >= 0 && pruning.sparsity <= 1)) {
    fail("sparsity must be from 0 to 1, but is {}", pruning.sparsity);
  }
  if (options.block < 0 || (options.block > 0 && !is_sparse)) {
    fail("a block or pattern is for the sparse format, and its size must be positive");
  }
  if (options.resident_bytes < 0) fail("resident_bytes is negative: {}", options.resident_bytes);
  return pruning;
}

/// Settings, tokenizers, templates and licences, rather than weights in any form.
bool is_carried_over(const fs::path& name) {
  const fs::path ending = name.extension();
  if (name.filename().string().starts_with('.') || name.string().ends_with(".index.json"))
    return false;
  // sentence-transformers keeps each module in a folder such as 1_Pooling.
  static const std::regex module("[0-9]+_[A-Za-z]+");
  if (name.has_parent_path())
    return name.parent_path() == kTemplateFolder ||
           std::regex_match(name.parent_path().string(), module);
  return ending.empty() || ending == ".json" || ending == ".jinja" || ending == ".txt" ||
         ending == ".model" || ending == ".md";
}

/// The last file is that of the weights.
ArchivePlan plan_files(const fs::path& source, const fs::path& weights) {
  ArchivePlan plan{.source = source, .is_folder = true};
  std::vector<std::string> notes;
  const Tree tree = list_model(source, notes);
  for (const fs::path& name : tree.leaves()) {
    if (!is_carried_over(name)) continue;
    const fs::path path = source / name;
    if (name.has_parent_path() && std::ranges::count(plan.folders, name.parent_path()) == 0)
      plan.folders.push_back(name.parent_path());
    const bool is_link = !std::ranges::binary_search(tree.files, name);
    if (is_link && followed_type_of(path) != fs::file_type::regular) continue;
    // A link inside the source becomes a file, since what it leads to may not be carried over.
    if (is_link && !lies_within(path, source)) {
      plan.links.push_back({name, target_of(path)});
    } else {
      plan.files.push_back({path, name});
    }
  }
  plan.files.push_back({source / weights, weights, true});
  return plan;
}

/// The names of a graph's matrices, by the part they play.
struct Roles {
  /// Matrices that multiply one input.
  struct Readers {
    const TensorSource* first = nullptr;  ///< As the graph has it: a matrix, or a stack of experts.
    std::vector<std::string> names;
  };

  explicit Roles(const TokenGraph& graph) : routers(routers_in(graph.nodes())) {
    std::set<std::string> counted;
    for (const Node& node : graph.nodes()) {
      const std::optional<TensorSource>& matrix = node.matrix;
      if (const auto* stack = node.op.as<op::ExpertLinear>()) {
        // Those of heads are made of one stored matrix, which stays exact.
        for (const std::string& name : stack->expert_names) {
          if (!stack->is_per_head) add(node, name);
        }
        weights += matrix->shape[1] * node.width() * stack->total;
      } else if (matrix && counted.insert(matrix->name).second) {
        add(node, stored_name(matrix->name));
        weights += matrix->elements();
      }
    }
  }

  void add(const Node& node, const std::string& name) {
    if (name.ends_with(kTransposed))
      fail("this family stores its matrices transposed, and cannot be converted");
    if (!all.insert(name).second) return;
    if (node.inputs.empty() || node.results[0].outputs_only) {
      ends.push_back(name);
    } else if (!routers.contains(name)) {
      Readers& readers = by_input[node.inputs[0].node];
      if (readers.first == nullptr) readers.first = &*node.matrix;
      readers.names.push_back(name);
    }
  }

  std::set<std::string> all;
  std::set<std::string> routers;
  std::vector<std::string> ends;    ///< The embedding and the head.
  std::map<int, Readers> by_input;  ///< The others.
  int64_t weights = 0;
};

/// Gives each of the experts that are stored fused a matrix of its own.
void split_experts(Tensors& tensors, const Roles& roles) {
  std::vector<TensorSource> stacks;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.shape.size() == 3 && roles.all.contains(part_name(name, 0)))
      stacks.push_back(tensor);
  }
  for (const TensorSource& stack : stacks) {
    tensors.erase(stack.name);
    for (const TensorSource& expert : unstack(stack)) tensors[expert.name] = expert;
  }
}

/// Reads every vector and matrix once, and throws unless all their values are finite.
Sums survey(const Tensors& tensors, const ConvertOptions& options, int threads) {
  std::vector<const TensorSource*> waiting;
  int64_t total = 0;
  for (const auto& [name, tensor] : tensors) {
    const bool has_rows = tensor.shape.size() == 1 || tensor.shape.size() == 2;
    if (!is_computable(tensor.dtype) || !has_rows || tensor.elements() == 0) continue;
    waiting.push_back(&tensor);
    total += tensor.bytes();
  }
  std::ranges::stable_sort(waiting, std::greater(), &TensorSource::bytes);
  Stage stage(options, "Checking", total);
  ThreadPool pool(threads);
  Sums sums;
  for (size_t first = 0; first < waiting.size(); first += threads) {
    std::vector<ColumnSums> found(std::min<size_t>(threads, waiting.size() - first));
    pool.run(static_cast<int>(found.size()),
             [&](int i, int) { found[i] = sum_columns(*waiting[first + i]); });
    for (size_t i = 0; i < found.size(); ++i) {
      const TensorSource& tensor = *waiting[first + i];
      if (!std::ranges::all_of(found[i].squares, [](double sum) { return std::isfinite(sum); })) {
        fail("the weights {} are not finite: they hold a NaN or an infinity", quote(tensor.name));
      }
      sums[tensor.name] = std::move(found[i]);
      stage.advance(tensor.bytes());
    }
  }
  return sums;
}

void binarise_layers(Tensors& tensors, const Roles& roles, const Sums& sums,
                     const Calibration& calibration, double sparsity) {
  std::vector<Siblings> all;
  for (const auto& [input, readers] : roles.by_input) {
    Siblings& siblings = all.emplace_back();
    siblings.importance = calibration.importance_of(*readers.first);
    for (const std::string& name : readers.names) {
      siblings.matrices.push_back(tensors.at(name));
      siblings.sums.push_back(sums.at(name));
      siblings.own_importance.push_back(calibration.importance_of(tensors.at(name)));
    }
  }
  const std::vector<int> kept = allot_kept(all, sparsity);
  for (size_t i = 0; i < all.size(); ++i) {
    for (const TensorSource& coded : binarise(all[i], kept[i])) tensors.at(coded.name) = coded;
  }
}

/// Replaces each matrix by one that converts it as it is read. The embedding and the head suffer
/// most from coarse weights, so they are never pruned, and get no fewer than 8 bits. Routers stay
/// as they are.
void recode_matrices(Tensors& tensors, const Roles& roles, const Sums& sums,
                     const Calibration& calibration, LossyFormat format, const Pruning& pruning) {
  using namespace formats;
  // A tied head that is stored twice would no longer equal the embedding.
  const std::vector<int64_t> end_shape = tensors.at(roles.ends.at(0)).shape;
  std::erase_if(tensors, [&](const auto& entry) {
    return entry.second.shape == end_shape && !roles.all.contains(entry.first);
  });
  for (const std::string& name : roles.all) {
    if (roles.routers.contains(name)) continue;
    TensorSource& matrix = tensors.at(name);
    const bool is_end = std::ranges::count(roles.ends, name) > 0;
    const Importance importance = calibration.importance_of(matrix);
    if (format == LossyFormat::kSparse) {
      if (!is_end) matrix = prune(matrix, pruning, importance);
    } else if (is_end || format != LossyFormat::kBinary) {
      matrix = quantise(matrix, is_end || format == LossyFormat::kInt8 ? kInt8 : kInt4, importance);
    }
  }
  if (format == LossyFormat::kBinary) {
    binarise_layers(tensors, roles, sums, calibration, pruning.sparsity);
  }
}

void copy_small_files(const ArchivePlan& plan, PlannedOutput& output) {
  ChunkWorkers workers(1, 0);
  for (const ArchivePlan::File& file : plan.files) {
    if (!file.is_coded) output.copy(file, workers);
  }
}

/// Those that all of a folder's files of weights allow.
fs::perms weight_permissions(const fs::path& source) {
  auto permissions = fs::perms{0666};
  std::vector<std::string> notes;
  for (const fs::path& name : list_model(source, notes).files) {
    if (names_safetensors(name) || names_safetensors_archive(name)) {
      permissions &= permissions_of(source / name);
    }
  }
  return permissions;
}

/// Returns the file's size.
int64_t write_weights(const Tensors& tensors, OutputFile& out, const ConvertOptions& options) {
  std::vector<TensorSource> list;
  for (const auto& [name, tensor] : tensors) list.push_back(tensor);
  const ArchiveWriter writer(converted_file(name_of(options.format), list));
  Stage stage(options, "Converting", writer.unpacked_bytes());
  ChunkWorkers workers(options.device.threads, writer.unpacked_bytes(),
                       [&](int64_t bytes) { stage.advance(bytes); });
  const int64_t size =
      writer.write(workers, [&](int64_t offset, auto bytes) { out.write(offset, bytes); });
  out.finish();
  return size;
}

ConvertReport write_merged(const fs::path& source, const fs::path& destination, const Model& model,
                           const Tensors& tensors, const ConvertOptions& options) {
  const ArchivePlan plan = plan_files(source, "model.safetensors");
  PlannedOutput output(plan, destination, options.base, options.force);
  copy_small_files(plan, output);
  std::vector<TensorSource> list;
  for (const auto& [name, tensor] : tensors) list.push_back(tensor);
  const ByteSource file = safetensors_file(list, {{"format", "pt"}});
  OutputFile out(output.root() / plan.files.back().name, weight_permissions(source));
  Stage stage(options, "Merging", file.size);
  std::vector<std::byte> room(4 << 20);
  for (int64_t offset = 0; offset < file.size; offset += std::ssize(room)) {
    const auto bytes =
        file.view(offset, std::span(room).first(std::min(std::ssize(room), file.size - offset)));
    out.write(bytes);
    stage.advance(std::ssize(bytes));
  }
  out.finish();
  output.commit();
  ConvertReport report{
      .weights = Roles(model.graph).weights, .stored_bytes = file.size, .notes = model.notes};
  for (const TensorSource& tensor : list) report.held_bytes = report.source_bytes += tensor.bytes();
  return report;
}

}  // namespace

ConvertReport convert(const fs::path& source, const fs::path& destination,
                      const ConvertOptions& options) {
  const Pruning pruning = check_options(options);
  if (is_gguf(source))
    fail("{} is GGUF, and runs as it is: convert its source instead", source.string());
  const bool only_merges = options.format == LossyFormat::kNone;
  OpenOptions opening{
      options.base, false, only_merges ? ModelTask::kAuto : ModelTask::kGenerate, {}, true};
  if (!options.lora.empty()) opening.adapters["merged"] = options.lora;
  const Model model = open_model(source, opening);
  Checkpoint checkpoint = open_checkpoint(source, options.base);
  if (checkpoint.is_converted) {
    fail("{} is already converted, and the losses would add up: convert its source instead",
         source.string());
  }
  if (read_quantisation(Config::read(source / "config.json"), source)) {
    fail("{} is already quantised, and runs as it is: convert its source instead", source.string());
  }
  if (!options.lora.empty()) {
    attach_adapter(options.lora, 0, checkpoint);
    merge_updates(checkpoint);
  }
  if (only_merges) return write_merged(source, destination, model, checkpoint.tensors, options);
  const ArchivePlan plan = plan_files(source, kWeightFile);
  PlannedOutput output(plan, destination, options.base, options.force);
  const auto [device, notes] = dev::open(options.device);
  Calibration calibration(*device, model, options);
  copy_small_files(plan, output);

  const Roles roles(model.graph);
  ConvertReport report{.weights = roles.weights, .notes = notes};
  report.notes.insert(report.notes.end(), model.notes.begin(), model.notes.end());
  for (const auto& [name, tensor] : checkpoint.tensors) report.source_bytes += tensor.bytes();

  split_experts(checkpoint.tensors, roles);
  const Sums sums = survey(checkpoint.tensors, options, device->threads());
  calibration.run();
  recode_matrices(checkpoint.tensors, roles, sums, calibration, options.format, pruning);
  OutputFile out(output.root() / kWeightFile, weight_permissions(source));
  report.stored_bytes = write_weights(checkpoint.tensors, out, options);
  // What is measured is the file, as any engine will load it.
  calibration.measure(open_model(output.root(), {.task = ModelTask::kGenerate}).graph, report);
  output.commit();
  return report;
}

}  // namespace tare
