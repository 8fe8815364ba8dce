#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "check/gate/cases.h"
#include "check/rig.h"
#include "core/random_tensor.h"
#include "kernels/matmul/bf16_rows.h"
#include "layouts/codebook/format.h"
#include "layouts/encodings.h"
#include "layouts/ggml/format.h"
#include "layouts/scaled/format.h"
#include "layouts/sparse/prune.h"

namespace tare::checks {
namespace {

struct Format {
  std::string name;
  std::function<TensorSource(int rows, int columns)> make;
  Weights weights = Weights::kLossless;
  int column_multiple = 1;
};

auto plain_weights(DType dtype) {
  return [=](int rows, int columns) { return random_tensor({"weights", dtype, {rows, columns}}); };
}

auto pruned_weights(DType dtype, double zeros, bool may_be_sparse) {
  return [=](int rows, int columns) {
    TensorSource source = pruned_at_random(plain_weights(dtype)(rows, columns), zeros);
    source.zeros_are_alike = may_be_sparse;
    return source;
  };
}

auto scaled_weights(std::string_view kind, DType dtype, bool is_reordered = false) {
  return [=](int rows, int columns) {
    Encoding::Scaling scaling{96, dtype, kind != formats::kFp8};
    scaling.order.resize(is_reordered ? columns : 0);
    std::iota(scaling.order.rbegin(), scaling.order.rend(), 0);
    return random_scaled(scaled_encoding(kind, columns, scaling), dtype, rows, columns);
  };
}

/// Each is a kernel of its own.
std::vector<Format> formats_to_check() {
  using enum DType;
  using namespace formats;
  std::vector<Format> all = {
      {"lossless", plain_weights(kBF16)},
      {"lossless with zeros", pruned_weights(kBF16, 0.5, false)},
      {"dense BF16", plain_weights(kBF16), Weights::kDense},
      {"dense F16", plain_weights(kF16)},
      {"dense F32", plain_weights(kF32)},
      {"sparse BF16", pruned_weights(kBF16, 0.7, true)},
      {"sparse F16", pruned_weights(kF16, 0.7, true)},
      {"scaled int4 BF16, reordered", scaled_weights(kScaledInt4, kBF16, true)},
      {"scaled int4 F16", scaled_weights(kScaledInt4, kF16)},
      {"scaled int8 BF16", scaled_weights(kScaledInt8, kBF16)},
      {"scaled int8 F16", scaled_weights(kScaledInt8, kF16)},
      {"fp8", scaled_weights(kFp8, kBF16)}};
  for (const WeightFormat& format : weight_formats()) {
    if (format.encoding != nullptr) all.push_back({std::string(format.name), format.random});
  }
  for (const codebook::Type* type : {&codebook::kNf4, &codebook::kNvfp4}) {
    all.push_back({std::string(type->name), find_format(type->name)->random});
  }
  for (const ggml::Type& type : ggml::kTypes) {
    all.push_back({std::string(type.name), find_format(type.name)->random, Weights::kLossless,
                   type.block_columns});
  }
  return all;
}

/// A packed matrix, and the weights that its products should see.
struct Operands {
  Operands(const Subject& of, const Format& format, int rows, int columns)
      : subject(of),
        rig(of.device),
        source(format.make(rows, round_up(columns, format.column_multiple))),
        matrix(kernels::pack(rig.device(), source, format.weights)),
        weights(decode_rows(source)),
        label(fmt::format("{} x {}", rows, source.shape[1])) {
    if (rig.is_on_gpu() && !source.encoding.is_scaled() && format.name != codebook::kNvfp4.name)
      weights = rounded_to(source.dtype, weights);
  }

  /// Rows of x that lose nothing on their way into the kernel. Beside codes, the CPU makes
  /// integers of them.
  [[nodiscard]] std::vector<float> inputs(int count) const {
    std::vector<float> x = random_values("x", count, matrix->info().columns, source.dtype);
    if (source.encoding.is_plain()) return x;
    for (float& value : x) value = value > 0.4F ? 1.0F : value < -0.4F ? -1.0F : 0.0F;
    return x;
  }

  /// Holds variant 0 of a call on `rows` rows to the reference, and the others to variant 0's bits.
  void expect_from_each_variant(
      const std::string& name, int rows, std::span<const double> expected, double tolerance,
      const std::function<std::vector<float>(MatmulArguments)>& run) const {
    const auto variants = matrix->variants();
    const std::vector<float> first = run({.variant = variants.empty() ? -1 : 0});
    const std::string call = fmt::format("{} rows by {}", rows, label);
    expect_close(call, first, expected, tolerance);
    for (int variant = 1; variant < std::ssize(variants); ++variant) {
      const std::string what = fmt::format("{}, {}", call, variants[variant]);
      if (!subject.variants_seen.insert(name + what).second) continue;
      if (variants[variant] == kLibraryVariant) {
        expect_close(what, run({.prefill_rows = rows, .variant = variant}), first,
                     kRoundingTolerance);
      } else {
        expect_close(what, run({.variant = variant}), first);
      }
    }
    if (!subject.is_thorough) return;
    expect_close(call + ", as chosen", run({}), first);
    expect_close(call + ", in prefill", run({.prefill_rows = rows}), first, kRoundingTolerance);
  }

  const Subject& subject;
  Rig rig;
  TensorSource source;
  std::unique_ptr<PackedMatrix> matrix;
  std::vector<float> weights;
  std::string label;
};

void check_decoders(Operands& operands) {
  auto& [subject, rig, source, matrix, weights, label] = operands;
  if (!source.encoding.scaling.order.empty()) return;  // They give the order of the codes.
  const PackedMatrix::Info info = matrix->info();
  std::vector<std::byte> bytes(bytes_of(info.dtype) * weights.size());
  matrix->unpack(bytes);
  const std::vector<float> rounded = rounded_to(info.dtype, weights);
  expect_close("unpacking " + label,
               read_floats(view_of("", info.dtype, {info.rows, info.columns}, bytes)), rounded);
  const DeviceRows row(rig.device(), DType::kF32, 1, info.columns);
  matrix->gather(rig.on_device(std::vector{info.rows - 1}), *row);
  expect_close("the last row of " + label, row.download(),
               std::span(rig.is_on_gpu() ? rounded : weights).last(info.columns));
}

/// With a bias, an addend, a gate and a residual.
void check_products(const std::string& name, Operands& operands, int count) {
  const int rows = operands.matrix->info().rows;
  const std::vector<float> x = operands.inputs(count);
  const auto products = product_of(operands.weights, x, operands.matrix->info().columns);
  // All are as small as the products, so that they hide no error in those.
  std::vector<float> bias(products.begin(), products.begin() + rows);
  const std::vector<float> added(products.rbegin(), products.rend());
  std::vector<float> residual(products.size() / 2);
  std::vector<double> expected(residual.size());
  for (size_t i = 0; i < expected.size(); ++i) {
    const auto sum = [&](size_t at) { return products[at] + bias[at % rows] + added[at]; };
    residual[i] = static_cast<float>(products[i] * products[i] / 4);
    expected[i] = activated(Activation::kSilu, sum(2 * i)) * sum(2 * i + 1) + residual[i];
  }
  Rig& rig = operands.rig;
  const DeviceRows addend(rig.device(), DType::kF32, added, rows);
  const DeviceRows stream(rig.device(), DType::kF32, residual, rows / 2);
  const float* biases = rig.on_device(bias);
  operands.expect_from_each_variant(name, count, expected, kF32Tolerance,
                                    [&](MatmulArguments call) {
                                      call.bias = biases;
                                      call.addend = *addend;
                                      call.gate = Activation::kSilu;
                                      call.residual = *stream;
                                      return rig.multiply(*operands.matrix, x, call);
                                    });
}

void check_prologue(Operands& operands) {
  Rig& rig = operands.rig;
  const PackedMatrix::Info info = operands.matrix->info();
  const std::vector<float> values = random_values("x", 3, info.columns);
  const std::vector<float> weights = random_values("norm", 1, info.columns);
  const std::vector<double> normalised = rms_normalised(values, weights, 1e-5);
  const DeviceRows x(rig.device(), DType::kF32, values, info.columns);
  const DeviceRows out(rig.device(), DType::kF32, 3, info.rows);
  operands.matrix->multiply(
      {.x = *x, .result = IntoRows{*out}, .norm = {rig.on_device(weights), 1e-5F}});
  const std::vector<float> narrowed(normalised.begin(), normalised.end());
  expect_close("RMSNorm before " + operands.label, out.download(),
               product_of(operands.weights, narrowed, info.columns), 2 * kRoundingTolerance);
}

/// x times the matrix as it stands, for the layouts that another framework's weights take.
void check_untransposed(Operands& operands) {
  const PackedMatrix::Info info = operands.matrix->info();
  if (info.dtype != DType::kBF16) return;
  if (info.format != "dense" && !info.format.starts_with("lossless")) return;
  constexpr int kCount = 19;
  std::vector<float> transposed(operands.weights.size());
  for (size_t i = 0; i < transposed.size(); ++i) {
    transposed[i] = operands.weights[i % info.rows * info.columns + i / info.rows];
  }
  dev::Device& device = operands.rig.device();
  const std::vector<float> values = random_values("x", kCount, info.rows, DType::kBF16);
  const DeviceRows x(device, DType::kBF16, values, info.rows);
  const DeviceRows out(device, DType::kBF16, kCount, info.columns);
  kernels::multiply_untransposed_bf16(device, *operands.matrix, *x, *out);
  expect_close("rows by the untransposed " + operands.label, out.download(),
               product_of(transposed, values, info.rows), kRoundingTolerance);
}

/// Some variants do the norm that follows them.
void check_next_norm(const Subject& subject) {
  constexpr int kWidth = 70;
  constexpr int kCount = 18;
  Operands operands(subject, formats_to_check()[0], kWidth, 200);
  Rig& rig = operands.rig;
  dev::Device& device = rig.device();
  const std::vector<float> values = operands.inputs(kCount);
  const std::vector<double> products = product_of(operands.weights, values, 200);
  const std::vector<float> weights = random_values("norm", 1, kWidth);
  const DeviceRows x(device, device.operand_type(DType::kBF16), values, 200);
  const auto run = [&](MatmulArguments call) {
    const DeviceRows product(device, DType::kF32, kCount, kWidth);
    const DeviceRows out(device, DType::kF32, kCount, kWidth);
    const NormRopeCall norm{
        .x = *product, .group_size = kWidth, .norm_weights = rig.on_device(weights), .out = *out};
    call.x = *x;
    call.out = *product;
    if (!operands.matrix->run_before(call, norm)) kernels::norm_rope(device, {&norm, 1});
    return out.download();
  };
  const std::vector<float> narrowed(products.begin(), products.end());
  operands.expect_from_each_variant("next norm", kCount, rms_normalised(narrowed, weights, 0),
                                    kF32Tolerance, run);
}

void check_format(const Subject& subject, const Format& format) {
  // Neither side is whole tiles, and the columns make several segments.
  Operands operands(subject, format, 62, 330);
  check_decoders(operands);
  check_products(format.name, operands, 19);
  check_prologue(operands);
  check_untransposed(operands);
  // A CPU has a kernel for each of the first few numbers of rows.
  if (subject.is_thorough || !operands.rig.is_on_gpu()) {
    for (const int count : {1, 2, 3}) check_products(format.name, operands, count);
  }
  if (!subject.is_thorough) return;
  for (const auto [rows, columns, count] : {std::array{2, 33, 8}, {290, 70, 137}, {34, 2100, 33}}) {
    Operands others(subject, format, rows, columns);
    check_decoders(others);
    check_untransposed(others);
    check_products(format.name, others, count);
  }
}

void check_experts(const Subject& subject, const Format& format) {
  constexpr int kExperts = 3;  // Of four: the last is on another device.
  constexpr int kRows = 32;
  constexpr int kTokens = 37;
  const int columns = round_up(200, format.column_multiple);
  Operands operands(subject, format, kExperts * kRows, columns);
  const std::vector<float> x = operands.inputs(kTokens);
  const std::vector<double> products = product_of(operands.weights, x, columns);
  std::vector<float> topk;
  std::vector<double> expected;
  for (int token = 0; token < kTokens; ++token) {
    for (const int expert : {1, token % 5 == 0 ? 3 : 2}) {  // Expert 0 has no token.
      topk.push_back(static_cast<float>(expert));
      for (int row = 0; row < kRows; ++row) {
        expected.push_back(expert < kExperts ? products[(token * kExperts + expert) * kRows + row]
                                             : 0);
      }
    }
    topk.insert(topk.end(), {0.5F, 0.5F});
  }
  dev::Device& device = operands.rig.device();
  const DeviceRows routes(device, DType::kF32, topk, 4);
  const DeviceRows in(device, device.operand_type(operands.source.dtype), x, columns);
  const auto run = [&](MatmulArguments call) {
    const DeviceRows out(device, DType::kF32, 2 * kTokens, kRows);
    call.x = *in;
    call.out = *out;
    call.routing = {*routes, {0, kExperts}};
    operands.matrix->run(call);
    return out.download();
  };
  operands.expect_from_each_variant(format.name, kTokens, expected, kF32Tolerance, run);
}

/// One head of queries is rotated, and one of values goes into a KV page.
void check_heads(const Subject& subject) {
  constexpr int kSize = 64;
  constexpr int kTokens = 21;
  Operands operands(subject, formats_to_check()[0], 2 * kSize, 200);
  Rig& rig = operands.rig;
  dev::Device& device = rig.device();
  const std::vector<float> x = operands.inputs(kTokens);
  const std::vector<double> products = product_of(operands.weights, x, 200);
  const int32_t* pages = rig.on_device(std::vector{0});
  std::vector<TokenPosition> places;
  std::vector<float> queries;
  for (int token = 0; token < kTokens; ++token) {
    places.push_back({pages, token});
    for (int i = 0; i < kSize; ++i) {
      const int row = i % (kSize / 2) * 2 + i / (kSize / 2);
      queries.push_back(static_cast<float>(products[token * 2 * kSize + row]));
    }
  }
  const std::vector<float> frequencies = random_values("frequencies", 1, kSize / 2);
  std::vector<double> expected = rope_rotated(queries, places, frequencies, 1);
  for (int i = 0; i < kTokens * kSize; ++i) {
    expected.push_back(products[(i / kSize * 2 + 1) * kSize + i % kSize]);
  }

  const DType operand = device.operand_type(DType::kBF16);
  const DeviceRows in(device, operand, x, 200);
  const DeviceRows turns(device, DType::kF32, kTokens, kSize);
  const TokenPosition* positions = rig.on_device(places);
  kernels::rope_table(device, {positions, rig.on_device(frequencies), {}, *turns});
  const auto run = [&](MatmulArguments call) {
    const DeviceRows rotated(device, operand, kTokens, kSize);
    Cache cache{nullptr, DType::kBF16, 1, kSize};
    cache.page_stride = kernels::page_bytes(device, cache);
    BFloat16* page = rig.on_device(std::vector<BFloat16>(cache.page_stride / 2));
    cache.data = page;
    const Rows head{nullptr, DType::kF32, kTokens, kSize};
    call.x = *in;
    call.out = {nullptr, DType::kF32, kTokens, 2 * kSize};
    call.heads = {{{.x = head, .group_size = kSize, .rope_table = *turns, .out = *rotated},
                   {.x = head,
                    .group_size = kSize,
                    .target = NormRopeCall::Target::kValues,
                    .cache = cache,
                    .places = positions}},
                  2};
    operands.matrix->run(call);
    std::vector<float> found = rotated.download();
    const std::vector<BFloat16> stored = rig.from_device(page, cache.page_stride / 2);
    for (int i = 0; i < kTokens * kSize; ++i) {
      const int index =
          kernels::index_in_head(device, cache, kv::Part::kValues, i / kSize, i % kSize);
      found.push_back(widen(stored[index]));
    }
    return found;
  };
  operands.expect_from_each_variant("heads", kTokens, expected, kRoundingTolerance, run);
}

void check_chain(const Subject& subject, int count) {
  constexpr int kWidth = 96;
  Operands operands(subject, formats_to_check()[0], kWidth, kWidth);
  dev::Device& device = operands.rig.device();
  const DeviceRows start(device, DType::kF32, random_values("x", count, kWidth), kWidth);
  const DeviceRows stream(device, DType::kF32, count, kWidth);
  const DeviceRows normalised(device, device.operand_type(DType::kBF16), count, kWidth);
  const DeviceRows product(device, DType::kF32, count, kWidth);
  const float* weights = operands.rig.on_device(random_values("norm", 1, kWidth));
  const NormRopeCall norm{*stream, kWidth, weights, 1e-5F, {}, {}, *normalised};
  const auto launch_layers = [&](const std::function<void()>& between) {
    kernels::elementwise(device, {*start, *stream});
    for (int layer = 0; layer < 3; ++layer) {
      between();
      kernels::norm_rope(device, {&norm, 1});
      between();
      operands.matrix->multiply({*normalised, IntoRows{.out = *product, .residual = *stream}});
      between();
      kernels::elementwise(device, {*product, *stream, 1, Activation::kTanh});
    }
  };
  launch_layers([&] { device.synchronize(); });
  const std::vector<float> one_by_one = stream.download();
  const auto together = [&] { launch_layers([] {}); };
  together();
  expect_close("launched together", stream.download(), one_by_one);
  const std::function<void()> replay = device.record(together);
  kernels::elementwise(device, {*start, *stream});
  replay();
  expect_close("replayed", stream.download(), one_by_one);
}

}  // namespace

Cases matmul_cases(const Subject& subject) {
  Cases cases;
  for (const Format& format : formats_to_check()) {
    cases.push_back(
        {fmt::format("matmul, {}", format.name), [=] { check_format(subject, format); }});
  }
  cases.push_back({"matmul, RoPE and KV write", [=] { check_heads(subject); }});
  cases.push_back({"matmul and the next RMSNorm", [=] { check_next_norm(subject); }});
  for (const Format& format : formats_to_check()) {
    cases.push_back(
        {fmt::format("routed matmul, {}", format.name), [=] { check_experts(subject, format); }});
    if (!subject.is_thorough) break;  // Routing is the same code in every format.
  }
  return cases;
}

Cases chain_cases(const Subject& subject) {
  return {{"dependent launches and replay", [=] {
             check_chain(subject, 3);
             check_chain(subject, 21);
           }}};
}

}  // namespace tare::checks
