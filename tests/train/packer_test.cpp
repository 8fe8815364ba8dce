#include "tare/packer.h"

#include "check/wire_rig.h"
#include "kernels/harness.h"
#include "support/errors.h"

namespace tare::train {
namespace {

class Packing : public OnTarget {
 protected:
  Packer packer() {
    return Packer(device().kind(), [this](int64_t bytes) {
      const auto buffer = std::make_shared<Buffer>(device().allocate(bytes));
      return std::shared_ptr<void>(buffer, buffer->as());
    });
  }

  /// What comes back, and the share of the bytes that was held.
  std::pair<std::vector<float>, double> through(std::string_view codec, DType dtype, DType held_as,
                                                const std::vector<float>& values) {
    Packer own = packer();
    const comm::TestTensor in(device(), dtype, values);
    const comm::TestTensor out(device(), dtype, std::ssize(values));
    const PackedValues packed = own.pack(*in, codec, held_as, {});
    own.unpack(packed, *out, {});
    EXPECT_TRUE(
        fails_with([&] { own.unpack(packed, out->slice(0, 1), {}); }, {"there is room for 1"}));
    return {out.floats(), static_cast<double>(packed.bytes()) / static_cast<double>(in->bytes())};
  }
};

TEST_P(Packing, LosslessGivesBackEveryValueInThreeQuartersOfBf16) {
  const std::vector<float> values = comm::normal_values(1, 40001, DType::kBF16);
  for (const auto& [dtype, most] : {std::pair{DType::kBF16, 0.77}, {DType::kF32, 0.385}}) {
    const auto [found, share] = through("lossless", dtype, DType::kBF16, values);
    EXPECT_EQ(found, values);
    EXPECT_LT(share, most);
  }
}

TEST_P(Packing, ValuesThatWouldGrowAreHeldAsTheyAre) {
  std::vector<float> values(3000);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = std::ldexp(1.0F, static_cast<int>(mix_bits(i) % 200) - 100);
  }
  EXPECT_EQ(through("lossless", DType::kBF16, DType::kBF16, values), std::pair(values, 1.0));
}

TEST_P(Packing, LossyCodecsStayClose) {
  const std::vector<float> values = comm::normal_values(2, 4096, DType::kBF16);
  for (const auto& [codec, bits, bound] : {std::tuple{"fp8", 8.25, 0.035}, {"int4", 4.25, 0.14}}) {
    const auto [found, share] = through(codec, DType::kBF16, DType::kBF16, values);
    EXPECT_LT(comm::relative_error(found, values), bound);
    EXPECT_EQ(share, bits / 16);
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, Packing, testing::ValuesIn(all_targets()), name_of_target);

}  // namespace
}  // namespace tare::train
