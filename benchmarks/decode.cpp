// `tare bench decode` for machines that have no Python package.
#include <fmt/format.h>

#include <charconv>
#include <exception>
#include <filesystem>
#include <iostream>
#include <map>
#include <string>
#include <string_view>

#include "tare/bench_decode.h"

namespace {

constexpr std::string_view kUsage =
    "usage: bench_decode FOLDER|SHAPE [device=auto|cpu|cuda] [weights=lossless|dense]\n"
    "                    [batch=N] [prompt=N] [tokens=N] [repeats=N] [threads=N] [deterministic]\n"
    "                    [draft=self] [gpu_gib=N]";

/// Returns whether the argument is one of those in kUsage.
bool apply(std::string_view argument, tare::DecodeBenchOptions& options) {
  tare::DeviceOptions& device = options.engine.device;
  int gibibytes = 0;
  const std::map<std::string_view, int*> numbers = {
      {"batch=", &options.batch},    {"prompt=", &options.prompt_tokens},
      {"tokens=", &options.tokens},  {"repeats=", &options.repeats},
      {"threads=", &device.threads}, {"gpu_gib=", &gibibytes}};
  for (const auto& [name, number] : numbers) {
    if (!argument.starts_with(name)) continue;
    const char* end = argument.data() + argument.size();
    const auto [stop, error] = std::from_chars(argument.data() + name.size(), end, *number);
    if (gibibytes != 0) device.gpu_memory = int64_t{gibibytes} << 30;
    return error == std::errc() && stop == end;
  }
  if (argument == "device=cpu") {
    device.device = tare::Device::kCpu;
  } else if (argument == "device=cuda") {
    device.device = tare::Device::kCuda;
  } else if (argument == "weights=dense") {
    device.weights = tare::Weights::kDense;
  } else if (argument == "draft=self") {
    options.engine.draft = tare::Draft::kSelf;
  } else if (argument == "deterministic") {
    device.deterministic = true;
  } else {
    return argument == "device=auto" || argument == "weights=lossless";
  }
  return true;
}

void print(const tare::DecodeBenchOptions& options, const tare::DecodeBenchResult& result) {
  const tare::EngineInfo& engine = result.engine;
  const auto held = static_cast<double>(engine.weight_bytes);
  for (const std::string& note : engine.notes) fmt::print(stderr, "{}\n", note);
  fmt::print("device   {}\n", engine.device_description);
  fmt::print("weights  {:.3f} GB, {:.1f}% of dense, loaded in {:.1f} s\n", held / 1e9,
             100 * held / static_cast<double>(engine.dense_bytes), engine.load_seconds);
  fmt::print("prompt   {:.1f} tokens/s ({} x {} tokens)\n", result.prompt_tokens_per_second,
             options.batch, options.prompt_tokens);
  fmt::print("decode   {:.1f} tokens/s ({} x {} tokens), {:.0f}% of the memory's {:.1f} GB/s\n",
             result.decode_tokens_per_second, options.batch, options.tokens,
             100 * result.fraction_of_limit, result.read_bytes_per_second / 1e9);
  if (result.draft_step_seconds > 0) {
    fmt::print("draft    {:.2f} ms a step\n", 1e3 * result.draft_step_seconds);
  }
  for (const auto& [drafts, seconds] : result.checks) {
    fmt::print("check    {:.2f} ms with {} drafts\n", 1e3 * seconds, drafts);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  tare::DecodeBenchOptions options;
  bool understood = argc > 1 && argv[1][0] != '-';
  for (int i = 2; i < argc; ++i) understood = understood && apply(argv[i], options);
  if (!understood) {
    fmt::print(stderr, "{}\n", kUsage);
    return 2;
  }
  tare::ModelSource model = tare::RandomModel{argv[1]};
  if (std::filesystem::is_directory(argv[1])) model = argv[1];
  print(options, tare::bench_decode(model, options));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
