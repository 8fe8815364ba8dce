#include <gtest/gtest.h>

#include <cmath>

#include "core/numeric.h"
#include "core/slices.h"
#include "io/quantised/modules.h"
#include "layouts/encodings.h"
#include "tare/error.h"

namespace tare {
namespace {

constexpr const char* kStack = "model.layers.0.mlp.experts.gate_up_proj";
constexpr int kExperts = 3;
constexpr int kRows = 6;
constexpr int kBlocks = 2;

/// A stack of experts as transformers' `mxfp4` method stores it, with its bias.
class Mxfp4Stack : public testing::Test {
 protected:
  Mxfp4Stack() : scales(size_t{kExperts} * kRows * kBlocks), codes(16 * scales.size()) {
    for (size_t i = 0; i < scales.size(); ++i) scales[i] = static_cast<uint8_t>(110 + i);
    for (size_t i = 0; i < codes.size(); ++i) codes[i] = static_cast<uint8_t>(mix_bits(i));
  }

  void restore(int64_t block_bytes = 16) {
    const auto add = [&](const std::string& name, std::vector<uint8_t> bytes,
                         std::vector<int64_t> shape) {
      (checkpoint.tensors[name] = tensor_of(name, std::move(bytes))).shape = std::move(shape);
    };
    add(kStack + std::string("_blocks"), codes, {kExperts, kRows, kBlocks, block_bytes});
    add(kStack + std::string("_scales"), scales, {kExperts, kRows, kBlocks});
    add(kStack + std::string("_bias"), scales, {kExperts, kRows});
    const auto scheme = read_quantisation(
        Config::parse(R"({"quantization_config": {"quant_method": "mxfp4"}})", "config.json"));
    stored_bytes = restore_quantised(checkpoint, scheme.value(), "model");
  }

  std::vector<uint8_t> scales;
  std::vector<uint8_t> codes;
  Checkpoint checkpoint;
  std::map<std::string, int64_t> stored_bytes;
};

TEST_F(Mxfp4Stack, EachExpertBecomesAMatrixOfItsOwnWeights) {
  restore();
  EXPECT_EQ(checkpoint.tensors.size(), kExperts + 1);
  EXPECT_TRUE(checkpoint.tensors.contains(kStack + std::string("_bias")));
  constexpr std::array kMagnitudes = {0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  size_t at = 0;
  for (int expert = 0; expert < kExperts; ++expert) {
    const TensorSource& matrix = checkpoint.tensors.at(part_name(kStack, expert));
    EXPECT_EQ(matrix.encoding.format, "MXFP4");
    EXPECT_EQ(matrix.shape, (std::vector<int64_t>{kRows, 32 * int64_t{kBlocks}}));
    EXPECT_EQ(stored_bytes.at(matrix.name), 17 * kRows * kBlocks);
    for (const float weight : decode_rows(matrix)) {
      const int code = codes[at / 2] >> at % 2 * 4 & 15;
      ASSERT_EQ(weight,
                std::ldexp(kMagnitudes[code % 8], scales[at / 32] - 127) * (code < 8 ? 1 : -1));
      ++at;
    }
  }
}

TEST_F(Mxfp4Stack, BlocksOfAnotherSizeAreRefused) { EXPECT_THROW(restore(8), Error); }

TEST_F(Mxfp4Stack, AScaleThatIsNaNIsRefused) {
  scales.back() = 255;
  restore();
  EXPECT_THROW(decode_rows(checkpoint.tensors.at(part_name(kStack, kExperts - 1))), Error);
}

}  // namespace
}  // namespace tare
