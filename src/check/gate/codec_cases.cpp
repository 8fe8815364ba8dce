// The cases for what codes values: on the wire, in archives and in converted models.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "check/gate/cases.h"
#include "check/wire_rig.h"
#include "codecs/archive/kernels.h"
#include "codecs/array/stored_arrays.h"
#include "codecs/array/writer.h"
#include "core/random_tensor.h"
#include "kernels/sampling/cpu/softmax.h"
#include "layouts/encodings.h"
#include "layouts/integer/quantise.h"

namespace tare::checks {
namespace {

using ByteVector = std::vector<uint8_t>;

constexpr std::array kWireTypes = {DType::kF32, DType::kBF16, DType::kF16};
constexpr int kWireValues = 256 + 77;

void expect_bytes(std::string_view what, const ByteVector& found, const ByteVector& expected) {
  expect_close(what, std::vector<float>(found.begin(), found.end()),
               std::vector<float>(expected.begin(), expected.end()));
}

ByteVector noise_bytes(int count, uint64_t seed) {
  ByteVector bytes(count);
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(seed = mix_bits(seed + 1));
  return bytes;
}

void check_scaled_codec(comm::WireRig& rig, const char* name, double bound) {
  for (const DType dtype : kWireTypes) {
    const std::vector<float> values = comm::normal_values(1, kWireValues, dtype);
    const ByteVector frame = rig.encode(name, comm::TestTensor(*rig.borrowing, dtype, values, 1));
    const std::vector<float> plain = comm::decode_plainly(name, frame, kWireValues);
    if (const double error = comm::relative_error(plain, values); !(error < bound)) {
      throw Mismatch(fmt::format("encoding {} leaves an error of {:.3g}", name_of(dtype), error));
    }
    expect_close(fmt::format("decoding {}", name_of(dtype)),
                 rig.decode(name, frame, dtype, kWireValues).floats(), plain,
                 dtype == DType::kF32 ? kF32Tolerance : kRoundingTolerance);
  }
}

void check_top_k_codec(comm::WireRig& rig) {
  for (const DType dtype : kWireTypes) {
    const std::vector<float> values = comm::normal_values(3, 256 + 3, dtype);
    expect_close(name_of(dtype), rig.through("topk-20", dtype, values),
                 comm::largest_of_each_group(values, 20), 1e-4);  // A frame keeps 24 bits.
  }
}

void check_lossless_codec(comm::WireRig& rig) {
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    const comm::TestTensor tensor(*rig.borrowing, dtype, kWireValues, 1);
    const ByteVector noise = noise_bytes(static_cast<int>(tensor->bytes()), 4);
    tensor.write(noise);
    const ByteVector frame = rig.encode("lossless", tensor, int64_t{4} * kWireValues);
    if (frame.empty()) throw Mismatch("a frame did not fit its room");
    expect_bytes(name_of(dtype), rig.decode("lossless", frame, dtype, kWireValues).read(), noise);
  }
}

void check_wire_sums(comm::WireRig& rig) {
  std::vector<comm::TestTensor> tensors;
  std::vector<comm::Values> terms;
  std::vector<float> expected(kWireValues);
  for (int term = 0; term < 4; ++term) {
    const DType dtype = kWireTypes[term % 3];
    const std::vector<float> values = comm::normal_values(term, kWireValues, dtype);
    terms.push_back(*tensors.emplace_back(*rig.borrowing, dtype, values, term % 2));
    std::ranges::transform(expected, values, expected.begin(), std::plus());
  }
  kernels::sum(*rig.borrowing, terms, 1, terms[0]);
  expect_close("a sum", tensors[0].floats(), expected);
  kernels::keep_error(*rig.borrowing, static_cast<float*>(terms[0].data),
                      static_cast<float*>(terms[3].data), kWireValues);
  std::ranges::transform(expected, tensors[3].floats(), expected.begin(), std::minus());
  expect_close("error feedback", tensors[0].floats(), expected);
}

/// At each precision, a slope with noise and holes must come back within the bound.
template <class T>
void check_bounded_array(comm::WireRig& rig) {
  constexpr int kCount = 5 * 7 * 19;
  constexpr T kFill = 1e35;
  const std::vector<float> noise = comm::normal_values(5, kCount, DType::kF32);
  std::vector<T> values(kCount);
  for (int i = 0; i < kCount; ++i) values[i] = i % 61 == 0 ? kFill : noise[i] * i / kCount + i % 19;
  const comm::TestTensor tensor(*rig.borrowing, sizeof(T) == 4 ? DType::kF32 : DType::kF64, kCount);
  tensor.write(values);
  const array::View view = {tensor->data, tensor->dtype, {5, 7, 19}};
  array::Workers workers(*rig.borrowing);
  const std::vector<std::byte> bytes = array::compress(workers, view, {{0.02}});
  array::StoredArrays stored(bytes);
  const array::Entry& entry = stored.entries()[0];
  for (int rung = 0; rung < entry.rungs; ++rung) {
    stored.read(workers, entry, rung, {}, array::field_of(view));
    const auto is_close = [&](T a, T b) { return std::abs(a - b) <= entry.bound_at(rung); };
    if (!std::ranges::equal(tensor.read<T>(), values, is_close)) {
      throw Mismatch(fmt::format("a value is off by more than {:g}", entry.bound_at(rung)));
    }
  }
}

/// Beside docs/formats/archive.md.
template <class T>
void check_planes() {
  constexpr int kWidth = sizeof(T);
  constexpr int kCount = 333;
  const ByteVector values = noise_bytes(kWidth * kCount, 1);
  const ByteVector base = noise_bytes(kWidth * kCount, 2);
  ByteVector planes(values.size());
  ByteVector differences(values.size());
  for (int i = 0; i < kCount; ++i) {
    T value = 0;
    T other = 0;
    std::memcpy(&value, &values[i * kWidth], kWidth);
    std::memcpy(&other, &base[i * kWidth], kWidth);
    constexpr T kSign = T{1} << (8 * kWidth - 1);
    T difference = value - other;
    if (difference > kSign) difference = kSign + static_cast<T>(other - value);
    std::memcpy(&differences[i * kWidth], &difference, kWidth);
    for (int plane = 0; plane < kWidth; ++plane) {
      planes[plane * kCount + i] = values[(i + 1) * kWidth - 1 - plane];
    }
    if (kWidth == 1) continue;
    const uint16_t top = std::rotl(static_cast<uint16_t>(planes[i] << 8 | planes[kCount + i]), 1);
    planes[i] = top >> 8;
    planes[kCount + i] = static_cast<uint8_t>(top);
  }
  ByteVector found(values.size());
  archive::split_planes(values, kWidth, found.data());
  expect_bytes("splitting", found, planes);
  archive::subtract_base(values, base, kWidth, found.data());
  expect_bytes("subtracting a base", found, differences);
  archive::add_base(found, base, kWidth);
  expect_bytes("adding a base", found, values);
  if (kWidth == 1) return;
  std::array<const uint8_t*, kWidth> starts{};
  for (int plane = 0; plane < kWidth; ++plane) starts[plane] = &planes[plane * kCount];
  archive::merge_planes(starts, differences);
  expect_bytes("merging", differences, values);
}

void check_entropy_coder() {
  constexpr uint8_t kFirst = 100;
  ByteVector plane = noise_bytes(2 * 1237, 3);
  ByteVector pairs(plane.size() / 2);
  ByteVector escapes;
  for (size_t i = 0; i < plane.size(); ++i) {
    if (i % 41 != 0) plane[i] = kFirst + std::popcount(plane[i]);
    const int nibble = std::min<int>(static_cast<uint8_t>(plane[i] - kFirst), archive::kWindow);
    if (nibble == archive::kWindow) escapes.push_back(plane[i]);
    pairs[i / 2] |= nibble << 4 * (i % 2);
  }
  ByteVector found(pairs.size());
  ByteVector escaped(plane.size());
  escaped.resize(archive::join_pairs(plane, kFirst, found.data(), escaped.data()));
  expect_bytes("joining pairs", found, pairs);
  expect_bytes("their escapes", escaped, escapes);

  ByteVector block(2 * plane.size());
  archive::FieldWriter out{block.data()};
  archive::HuffmanEncoder(pairs).write(out);
  archive::FieldReader in(block);
  std::ranges::fill(found, 0);
  archive::decode_huffman(in, found);
  expect_bytes("Huffman coding", found, pairs);

  archive::FieldReader rest(escapes);
  found.resize(plane.size());
  archive::part_pairs(pairs, kFirst, rest, found.data());
  expect_bytes("parting pairs", found, plane);
}

void check_quantiser() {
  const TensorSource source = random_tensor({"weights", DType::kBF16, {3, 77}});
  for (const auto& [kind, tolerance] : {std::pair{formats::kInt8, 0.02}, {formats::kInt4, 0.2}}) {
    for (const Importance& importance : {Importance(), Importance(77, 1.0F)}) {
      expect_close("a quantised matrix", decode_rows(quantise(source, kind, importance)),
                   read_floats(source), tolerance);
    }
  }
}

void check_softmax() {
  const std::vector<float> logits = random_values("logits", 1, 777);
  const double log_mass = log_mass_of(logits);
  double mean = 0;
  for (const float logit : logits) mean += std::exp(logit - log_mass) * logit;
  const cpu::SoftmaxSums sums = cpu::softmax_sums(logits, std::vector<float>(logits.size()));
  expect_close("the sums",
               std::array{static_cast<float>(sums.log_mass), static_cast<float>(sums.mean_lead),
                          logits.at(sums.top)},
               std::array<double, 3>{log_mass, mean, std::ranges::max(logits)}, kF32Tolerance);
}

}  // namespace

Cases wire_cases(const Subject& subject) {
  const auto on_rig = [kind = subject.device->kind()](auto check, auto... arguments) {
    return [=] {
      comm::WireRig rig;
      rig.open(kind);
      check(rig, arguments...);
    };
  };
  return {{"collectives, sums", on_rig(check_wire_sums)},
          {"collectives, lossless", on_rig(check_lossless_codec)},
          {"collectives, fp8", on_rig(check_scaled_codec, "fp8", 0.04)},
          {"collectives, int8", on_rig(check_scaled_codec, "int8", 0.015)},
          {"collectives, int4", on_rig(check_scaled_codec, "int4", 0.15)},
          {"collectives, topk", on_rig(check_top_k_codec)},
          {"arrays, F32", on_rig(check_bounded_array<float>)},
          {"arrays, F64", on_rig(check_bounded_array<double>)}};
}

Cases host_cases(const Subject& /*subject*/) {
  const auto check_each_width = [] {
    check_planes<uint8_t>();
    check_planes<uint16_t>();
    check_planes<uint32_t>();
  };
  return {{"archives, byte planes", check_each_width},
          {"archives, entropy coding", check_entropy_coder},
          {"quantising", check_quantiser},
          {"softmax", check_softmax}};
}

}  // namespace tare::checks
