// The child's side of trial.h.
#include <dlfcn.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>

#include "check/gate/groups.h"
#include "check/gate/process.h"
#include "check/gate/trial.h"
#include "check/reference.h"
#include "core/error.h"

namespace tare::checks {
namespace {

/// On the timeout, where the driver compiles kernels from PTX as they are first launched.
constexpr int kPtxFactor = 20;
/// The same for cuBLASLt, whose kernels come from a file of hundreds of megabytes.
constexpr int kLibraryFactor = 4;

void report(std::vector<std::string> fields) {
  for (std::string& field : fields) {
    std::ranges::replace_if(
        field, [](char letter) { return letter == '\t' || letter == '\n'; }, ' ');
  }
  const std::string line = fmt::format("{}\n", fmt::join(fields, "\t"));
  if (write(kReportDescriptor, line.data(), line.size()) != std::ssize(line)) _exit(1);
}

/// Returns whether all passed. After an error, a GPU refuses all further work.
bool run_cases(const std::string& group, const Cases& cases, bool is_thorough) {
  bool has_failed = false;
  for (const auto& [name, run] : cases) {
    report({"try", group, name});
    try {
      run();
      report({"result"});
    } catch (const std::bad_alloc&) {
      throw;
    } catch (const std::exception& failure) {
      const auto* error = dynamic_cast<const Error*>(&failure);
      if (error != nullptr && error->kind() == ErrorKind::kSystem) throw;
      report({"result", failure.what()});
      if (!is_thorough || dynamic_cast<const Mismatch*>(&failure) == nullptr) return false;
      has_failed = true;
    }
  }
  return !has_failed;
}

Cases basic_cases(const Subject& subject) {
  Cases all;
  for (const auto more : {row_cases, matmul_cases, attention_cases, delta_cases, sampling_cases,
                          chain_cases, wire_cases, sparse_cases}) {
    std::ranges::copy(more(subject), std::back_inserter(all));
  }
  if (subject.device->kind() == Device::kCpu) {
    std::ranges::copy(host_cases(subject), std::back_inserter(all));
  }
  return all;
}

void try_simd_targets(const Trial& trial, std::span<const std::string> groups) {
  for (const std::string& group : groups) {
    if (group.starts_with('+')) continue;
    const auto target = std::ranges::find(simd_targets(), group, &SimdTarget::name);
    if (target == simd_targets().end())
      fail("the process that checks {} has no such target", group);
    hwy::SetSupportedTargetsForTest(target->bit);
    std::set<std::string> variants;
    const Cases cases = basic_cases({std::make_unique<dev::Cpu>(1), trial.is_thorough, variants});
    report({"wait", "1"});
    if (!run_cases(group, cases, trial.is_thorough)) return;
  }
}

/// Its number may differ from the parent's, whose environment may have changed since CUDA read it.
int gpu_with_uuid(const std::string& uuid) {
  for (int index = 0; index < gpu_count(); ++index) {
    try {
      if (find_gpu(index).uuid == uuid) return index;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): another GPU may be too old
    }
  }
  fail("the GPU is not visible to a child process");
}

void try_gpu_groups(const Trial& trial, std::span<const std::string> groups) {
  const int index = gpu_with_uuid(trial.gpu);
  const SelectedGpu selected(index);
  const dev::Abilities abilities = dev::abilities_of(index);
  const int factor = abilities.runs_from_ptx ? kPtxFactor : 1;
  cuda::Features features;
  for (const FeatureGroup& group : kFeatureGroups) {
    features.set(group.feature, std::ranges::count(groups, fmt::format("+{}", group.name)) > 0);
  }
  std::set<std::string> variants;
  const auto open = [&] {
    return Subject{dev::make_cuda({.threads = 1, .gpu = index}, features), trial.is_thorough,
                   variants};
  };
  if (std::ranges::count(groups, kBasicKernels) > 0) {
    const Cases cases = basic_cases(open());
    report({"wait", std::to_string(factor)});
    if (!run_cases(std::string(kBasicKernels), cases, trial.is_thorough)) return;
  }
  for (const FeatureGroup& group : kFeatureGroups) {
    const std::string name(group.name);
    if (std::ranges::count(groups, name) == 0 || !abilities.features.has(group.feature)) continue;
    const bool is_library = group.feature == cuda::Feature::kCublasLt;
    report({"wait", std::to_string(std::max(factor, is_library ? kLibraryFactor : 1))});
    features.set(group.feature, true);
    Cases cases;
    const auto prepare = [&] {
      if (is_library) dlopen(trial.cublaslt.c_str(), RTLD_NOW);  // Blas takes one that is loaded.
      cases = group.cases(open());
    };
    if (!run_cases(name, {{"opening the GPU", prepare}}, false)) return;
    if (!run_cases(name, cases, trial.is_thorough)) return;
  }
}

}  // namespace

void expect_close(std::string_view what, std::span<const float> found,
                  std::span<const double> expected, double tolerance) {
  const std::string mismatch = first_mismatch(found, expected, tolerance);
  if (!mismatch.empty()) throw Mismatch(fmt::format("{}: {}", what, mismatch));
}

void expect_close(std::string_view what, std::span<const float> found,
                  std::span<const float> expected, double tolerance) {
  expect_close(what, found, std::vector<double>(expected.begin(), expected.end()), tolerance);
}

void run_as_child(std::span<const std::string> arguments, std::string_view build) {
  constexpr size_t kFields = 5;
  try {
    if (arguments.size() < kFields || arguments[1] != build) {
      fail("Tare's library has been replaced since this process loaded it");
    }
    const Trial trial{arguments[0], arguments[1], arguments[2], arguments[3],
                      arguments[4] == "thorough"};
    (trial.gpu.empty() ? try_simd_targets : try_gpu_groups)(trial, arguments.subspan(kFields));
    report({"end"});
  } catch (const std::exception& error) {
    report({"stop", error.what()});
  }
}

}  // namespace tare::checks
