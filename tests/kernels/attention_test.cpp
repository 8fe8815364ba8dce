#include <cmath>

#include "check/attention_rig.h"
#include "kernels/harness.h"

namespace tare {
namespace {

constexpr std::array kLossyFormats = {KvFormat::kFp8, KvFormat::kInt4, KvFormat::kPq};

using Shape = AttentionShape;

class Attention : public On<AttentionRig> {
 protected:
  void check(int prompt_tokens, int single_tokens) {
    EXPECT_TRUE(is_close(attend(prompt_tokens, true), expected(prompt_tokens), tolerance()));
    EXPECT_TRUE(is_close(attend(single_tokens, false), expected(single_tokens), tolerance()));
  }
};

TEST_P(Attention, IsRightForEachTypeHeadSizeAndGroup) {
  for (const Shape& shape : std::vector<Shape>{{DType::kBF16, 64, 3, 3, 70},
                                               {DType::kBF16, 128, 2, 4, 33},
                                               {DType::kBF16, 256, 1, 7, 45},
                                               {DType::kBF16, 512, 1, 2, 37},
                                               {DType::kBF16, 10, 2, 11, 31},
                                               {DType::kF16, 64, 2, 1, 32},
                                               {DType::kF16, 80, 1, 2, 65},
                                               {DType::kF16, 200, 1, 1, 20},
                                               {DType::kF32, 7, 2, 2, 40},
                                               {DType::kF32, 96, 1, 1, 35},
                                               {DType::kF32, 256, 1, 1, 19}}) {
    SCOPED_TRACE(testing::Message() << name_of(shape.dtype) << ", heads of " << shape.head_size);
    fill(shape);
    check(std::min(shape.tokens, 37), 2);
  }
}

TEST_P(Attention, CapsScoresAndLosesWeightToSinks) {
  for (Shape shape : std::vector<Shape>{{DType::kBF16, 64, 2, 3, 300, 270},
                                        {DType::kF32, 40, 2, 2, 70},
                                        {DType::kBF16, 64, 1, 2, 70, 0, KvFormat::kFp8}}) {
    shape.cap = 1.5F;
    shape.has_sinks = true;
    fill(shape);
    check(21, 2);
  }
}

TEST_P(Attention, ReadsALatentAsKeyAndValue) {
  for (Shape shape : std::vector<Shape>{{DType::kBF16, 576, 1, 9, 40},
                                        {DType::kF16, 64, 1, 2, 300},
                                        {DType::kF32, 640, 1, 1, 35}}) {
    shape.is_latent = true;
    fill(shape);
    check(5, 2);
  }
}

TEST_P(Attention, MergesTheRangesOfALongSequence) {
  for (const int tokens : {257, 4200}) {
    fill({DType::kBF16, 32, 1, 2, tokens});
    check(3, 2);
  }
}

TEST_P(Attention, SeesExactlyItsWindow) {
  for (const int window : {1, 31, 32, 33, 130, 299, 300, 301}) {
    SCOPED_TRACE(window);
    fill({DType::kBF16, 16, 1, 2, 300, window});
    check(40, 3);
  }
}

TEST_P(Attention, ATokensResultDoesNotDependOnTheOthers) {
  fill({DType::kBF16, 64, 1, 3, 290, 270});
  const std::vector<float> alone = attend(1, false);
  const auto last = [&](const std::vector<float>& all) {
    return std::vector(all.end() - std::ssize(alone), all.end());
  };
  EXPECT_EQ(last(attend(66, false)), alone);
  EXPECT_EQ(last(attend(50, true)), on_gpu() ? attend(1, true) : alone);
}

TEST_P(Attention, ReachesPagesBeyondFourGigabytes) {
  fill({DType::kBF16, 64, 1, 1, 70}, int64_t{9} << 28);
  check(5, 1);
}

TEST_P(Attention, ReadsEncodedPagesForEachTypeHeadSizeAndGroup) {
  for (Shape shape : std::vector<Shape>{{DType::kBF16, 64, 2, 3, 100},
                                        {DType::kBF16, 128, 1, 4, 66},
                                        {DType::kBF16, 256, 1, 1, 66},
                                        {DType::kBF16, 288, 1, 1, 66},
                                        {DType::kF16, 80, 1, 9, 66},
                                        {on_gpu() ? DType::kF16 : DType::kF32, 7, 2, 2, 97, 50}}) {
    for (const KvFormat format : kLossyFormats) {
      SCOPED_TRACE(testing::Message() << int(format) << ", heads of " << shape.head_size);
      shape.format = format;
      fill(shape);
      check(shape.head_size == 64 ? 21 : 5, 3);
    }
  }
}

TEST_P(Attention, ChunkingDoesNotChangeWhichPagesAreReadEncoded) {
  fill({DType::kBF16, 32, 1, 2, 290, 250, KvFormat::kInt4});
  check(40, 3);
  const std::vector<float> together = attend(40, !on_gpu());
  const std::vector<float> apart = attend(3, false);
  EXPECT_EQ(std::vector(together.end() - std::ssize(apart), together.end()), apart);
}

TEST_P(Attention, EncodingIsPreciseDespiteHugeKeyChannels) {
  const auto add_outliers = [](std::vector<float>& keys, std::vector<float>& /*values*/) {
    for (size_t i = 0; i < keys.size(); i += 64) {
      keys[i] *= 256;
      keys[i + 2] += 300;
    }
  };
  // The other channels are of size 1, and 16 even steps from -2.5 to 2.5 leave an error of 0.009.
  for (const auto& [format, limit] :
       {std::pair{KvFormat::kFp8, 0.001}, {KvFormat::kInt4, 0.009}, {KvFormat::kPq, 0.007}}) {
    fill({DType::kF32, 64, 1, 1, 160, 0, format}, 0, add_outliers);
    EXPECT_LT(coding_error(kv::Part::kKeys, 2), limit);
    EXPECT_LT(coding_error(kv::Part::kValues), 1.6 * limit);
  }
}

TEST_P(Attention, EncodingDoesNotHideWhatIsNotFinite) {
  for (const KvFormat format : kLossyFormats) {
    for (const bool in_keys : {true, false}) {
      fill({DType::kBF16, 16, 1, 1, 65, 0, format}, 0,
           [&](auto& keys, auto& values) { (in_keys ? keys : values)[40 * 16 + 3] = INFINITY; });
      EXPECT_TRUE(std::isnan(attend(1, false)[3]));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Attention, testing::ValuesIn(all_targets()), name_of_target);

}  // namespace
}  // namespace tare
