// `tare bench matmul` for machines that have no Python package.
#include <fmt/format.h>

#include <exception>
#include <iostream>
#include <string>

#include "tare/bench_matmul.h"

/// Arguments are batch sizes, shapes such as 4096x14336, a format, and a sparsity such as 0.5.
int main(int argc, char** argv) try {
  tare::MatmulBenchOptions options;
  std::vector<tare::MatrixShape> shapes;
  std::vector<int> batches;
  for (int i = 1; i < argc; ++i) {
    const std::string argument = argv[i];
    if (const size_t times = argument.find('x'); times != std::string::npos) {
      shapes.push_back({std::stoi(argument), std::stoi(argument.substr(times + 1))});
    } else if (argument.starts_with("0.")) {
      options.sparsity = std::stod(argument);
    } else if (argument.find_first_not_of("0123456789") != std::string::npos) {
      options.format = argument;
    } else {
      batches.push_back(std::stoi(argument));
    }
  }
  if (!shapes.empty()) options.shapes = shapes;
  if (!batches.empty()) options.batches = batches;

  const tare::MatmulBenchResult result = tare::bench_matmul(options);
  for (const std::string& note : result.notes) fmt::print(stderr, "{}\n", note);
  fmt::print("{}, reading {:.1f} GB/s\n", result.device_description,
             result.read_bytes_per_second / 1e9);
  fmt::print("  rows x columns batch  bits  packed us   dense us  cuBLASLt us  ratio  of limit\n");
  for (const tare::MatmulTiming& each : result.timings) {
    const double peer = each.library_seconds > 0 ? each.library_seconds : each.dense_seconds;
    fmt::print("{:6} x {:7} {:5} {:5.2f} {:10.1f} {:10.1f} {:12.1f} {:6.2f} {:8.0f}%\n",
               each.shape.rows, each.shape.columns, each.batch, each.bits_per_weight,
               each.seconds * 1e6, each.dense_seconds * 1e6, each.library_seconds * 1e6,
               peer / each.seconds, 100 * each.fraction_of_limit);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
