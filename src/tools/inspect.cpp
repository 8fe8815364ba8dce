#include "tare/inspect.h"

#include <algorithm>
#include <limits>

#include "core/error.h"
#include "core/files/untrusted_text.h"
#include "core/slices.h"
#include "io/checkpoint.h"
#include "io/quantised/modules.h"
#include "kernels/matmul/matmul.h"

namespace tare {
namespace {

/// Convolutions have three dimensions too, but rows far too short to pack.
bool is_stack_of_experts(const TensorSource& tensor) {
  return tensor.shape.size() == 3 && tensor.shape[0] <= kMaxExperts && tensor.shape[2] >= 32 &&
         tensor.shape[1] <= kMaxMatrixSide / std::max<int64_t>(tensor.shape[0], 1);
}

bool is_computable_matrix(const TensorSource& tensor) {
  const auto fits = [](int64_t size) {
    return size > 0 && size <= std::numeric_limits<int>::max();
  };
  return is_computable(tensor.dtype) && (tensor.shape.size() == 2 || is_stack_of_experts(tensor)) &&
         std::ranges::all_of(flatten(tensor).shape, fits);
}

TensorReport report_on(const TensorSource& tensor, dev::Device& device, Weights weights) {
  TensorReport report{tensor.name,
                      tensor.dtype,
                      tensor.shape,
                      "stored",
                      {tensor.elements(), tensor.bytes(), tensor.bytes()}};
  if (!is_computable_matrix(tensor)) return report;
  const TensorSource matrix = flatten(tensor);
  const int64_t needed = estimate_bytes(device, matrix, weights);
  // Asking for the free memory takes longer than packing a small matrix.
  if (needed > 1 << 24 && needed > device.available_bytes()) {
    fail("packing {} takes {}, but only {} are free", quote(tensor.name), describe_bytes(needed),
         describe_bytes(device.available_bytes()));
  }
  const PackedMatrix::Info info = kernels::pack(device, for_products(matrix), weights)->info();
  report.format = info.format;
  report.footprint.held_bytes = info.bytes;
  return report;
}

/// Gives a quantised folder's matrices the form in which they run, and returns their stored bytes.
/// The tensors of one that cannot run are left as they are.
std::map<std::string, int64_t> restore_if_quantised(Checkpoint& checkpoint,
                                                    const std::filesystem::path& folder) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(folder / "config.json", ignored)) return {};
  try {
    const auto scheme = read_quantisation(Config::read(folder / "config.json"), folder);
    if (!scheme) return {};
    Checkpoint restored = checkpoint;
    auto stored_bytes = restore_quantised(restored, *scheme, folder.string());
    checkpoint = std::move(restored);
    return stored_bytes;
  } catch (const Error& error) {
    checkpoint.notes.push_back(fmt::format("it cannot run: {}", error.what()));
    return {};
  }
}

}  // namespace

Inspection inspect(const std::filesystem::path& path, const InspectOptions& options) {
  Checkpoint checkpoint = open_checkpoint(path);
  auto stored_bytes = restore_if_quantised(checkpoint, path);
  const auto [device, notes] = dev::open(options.device);
  Inspection inspection{
      .device = device->kind(), .device_description = device->description(), .notes = notes};
  inspection.notes.insert(inspection.notes.end(), checkpoint.notes.begin(), checkpoint.notes.end());

  int64_t all_bytes = 0;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    all_bytes += stored_bytes.try_emplace(name, tensor.bytes()).first->second;
  }
  Footprint& total = inspection.total;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    inspection.tensors.push_back(report_on(tensor, *device, options.device.weights));
    Footprint& footprint = inspection.tensors.back().footprint;
    footprint.stored_bytes = stored_bytes.at(name);
    total.values += footprint.values;
    total.stored_bytes += footprint.stored_bytes;
    total.held_bytes += footprint.held_bytes;
    if (options.on_progress) options.on_progress(total.stored_bytes, all_bytes);
  }
  return inspection;
}

}  // namespace tare
