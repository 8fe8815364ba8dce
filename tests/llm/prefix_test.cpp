// Prefixes that move between engines, on every device.
#include "tare/prefix.h"

#include <gtest/gtest.h>

#include <bit>
#include <optional>

#include "kernels/matmul/matmul.h"
#include "llm/tiny_model.h"
#include "support/errors.h"

namespace tare {
namespace {

using Stream = std::vector<std::byte>;

Stream stream_of(Engine& engine, const std::vector<Token>& prompt) {
  PrefixExport stream(engine, prompt);
  Stream all;
  for (auto bytes = stream.next(); !bytes.empty(); bytes = stream.next()) {
    all.insert(all.end(), bytes.begin(), bytes.end());
  }
  return all;
}

void take(Engine& engine, const Stream& stream) {
  PrefixImport into(engine, KvProfile::kLossless, "the stream");
  for (size_t at = 0, size = 1; at < stream.size(); at += size++) {
    into.feed(std::span(stream).subspan(at, std::min(size, stream.size() - at)));
  }
  into.finish();
}

Engine engine_on(Device device, KvFormat kv, int64_t kv_bytes = 0,
                 const std::string& shape = tiny_shape(0, 1)) {
  return Engine(RandomModel{shape},
                {.device = {.device = device, .threads = 1, .deterministic = true},
                 .kv_bytes = kv_bytes,
                 .kv = kv});
}

class Prefixes : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    try {
      dev::open({.device = GetParam(), .threads = 1});
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }
};

TEST_P(Prefixes, PassThroughTheCpuAndChangeNoBit) {
  const Request request{.prompt = random_tokens(66, 1), .max_tokens = 1, .logprobs = 0};
  for (const auto& [kv, shape] : {std::pair{KvFormat::kExact, tiny_shape(0, 1)},
                                  {KvFormat::kInt4, tiny_shape(0, 1)},
                                  {KvFormat::kExact, tiny_mamba_shape()},
                                  {KvFormat::kInt4, tiny_recurrent_shape()}}) {
    SCOPED_TRACE(shape);
    Engine source = engine_on(GetParam(), kv, 0, shape);
    const float expected = source.generate(request).logprobs.at(0).chosen.logprob;
    const Stream stream = stream_of(source, request.prompt);

    Engine cpu = engine_on(Device::kCpu, kv, 0, shape);
    take(cpu, stream);
    EXPECT_EQ(stream_of(cpu, request.prompt), stream);
    EXPECT_NEAR(cpu.generate(request).logprobs.at(0).chosen.logprob, expected, 0.02);

    Engine target = engine_on(GetParam(), kv, 0, shape);
    take(target, stream);
    const Output output = target.generate(request);
    EXPECT_EQ(output.usage.cached_tokens, 64);
    EXPECT_EQ(std::bit_cast<uint32_t>(output.logprobs.at(0).chosen.logprob),
              std::bit_cast<uint32_t>(expected));
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, Prefixes, testing::Values(Device::kCpu));
INSTANTIATE_TEST_SUITE_P(Cuda, Prefixes, testing::Values(Device::kCuda));

TEST(PrefixStreams, HoldEveryLayerOfAModelWithWindows) {
  const Request request{.prompt = random_tokens(400, 5), .max_tokens = 3, .logprobs = 0};
  const Request shorter{.prompt = random_tokens(200, 5), .max_tokens = 1};
  for (const KvFormat kv : {KvFormat::kExact, KvFormat::kInt4}) {
    const auto engine_of = [&](int64_t kv_bytes) {
      return Engine(RandomModel{tiny_window_shape()},
                    {.device = {.device = Device::kCpu, .threads = 1},
                     .max_sequences = 1,
                     .kv_bytes = kv_bytes,
                     .kv = kv});
    };
    Engine roomy = engine_of(0);
    const Output expected = roomy.generate(request);
    const Stream stream = stream_of(roomy, request.prompt);
    // This one never holds the whole of it.
    const int64_t least = 512 * roomy.info().kv_bytes_per_token;
    Engine cramped = engine_of(least);
    cramped.generate(request);
    EXPECT_EQ(stream_of(cramped, request.prompt), stream);

    for (const int64_t kv_bytes : {int64_t{0}, least}) {
      Engine target = engine_of(kv_bytes);
      take(target, stream);
      EXPECT_EQ(cached_tokens(target, shorter), kv_bytes == 0 ? 192 : 0);
      const Output output = target.generate(request);
      EXPECT_EQ(output.usage.cached_tokens, 384);
      EXPECT_EQ(output.logprobs.at(2).chosen.logprob, expected.logprobs.at(2).chosen.logprob);
      EXPECT_EQ(stream_of(target, request.prompt), stream);
    }
  }
}

TEST(PrefixStreams, HoldTheSameStateWhateverTheSenderHasCached) {
  const RandomModel model{tiny_mamba_shape()};
  const EngineOptions options{.device = {.device = Device::kCpu, .threads = 1}};
  const std::vector<Token> prompt = random_tokens(100, 1);
  Engine fresh(model, options);
  const Stream stream = stream_of(fresh, prompt);
  // A shorter prompt leaves an earlier snapshot, and a longer one the pages with a later snapshot.
  for (const int known : {40, 100}) {
    Engine source(model, options);
    source.generate({.prompt = random_tokens(known, 1), .max_tokens = 1});
    EXPECT_EQ(stream_of(source, prompt), stream) << known;
  }
  Engine longer(model, options);
  longer.generate({.prompt = prompt, .max_tokens = 1});
  EXPECT_EQ(stream_of(longer, random_tokens(70, 1)), stream_of(fresh, random_tokens(70, 1)));

  // With memory for one state, a sender needs no snapshot, but a receiver does.
  EngineOptions least = options;
  least.max_context = 128;
  least.kv_bytes = 128 * fresh.info().kv_bytes_per_token;
  Engine cramped(model, least);
  EXPECT_EQ(stream_of(cramped, prompt), stream);
  EXPECT_TRUE(fails_with([&] { take(cramped, stream); }, {"no room now for the recurrent state"}));
  EXPECT_EQ(cramped.generate({.prompt = prompt, .max_tokens = 1}).tokens.size(), 1);
}

TEST(PrefixImports, GiveWayToRequests) {
  Engine source = engine_on(Device::kCpu, KvFormat::kExact);
  const Request request{.prompt = random_tokens(100, 2), .max_tokens = 1};
  const Stream stream = stream_of(source, request.prompt);

  Engine engine = engine_on(Device::kCpu, KvFormat::kExact, 128 * source.info().kv_bytes_per_token);
  PrefixImport stalled(engine, request, "the stream");
  EXPECT_THROW(PrefixImport(engine, request, "another"), Error);
  EXPECT_EQ(engine.generate({.prompt = random_tokens(100, 3), .max_tokens = 1}).tokens.size(), 1);
  EXPECT_TRUE(stalled.was_recalled());
  EXPECT_THROW(stalled.feed(stream), Error);
  EXPECT_THROW(stalled.finish(), Error);
  EXPECT_EQ(cached_tokens(engine, request), 0);

  take(engine, stream);
  EXPECT_EQ(cached_tokens(engine, request), 96);
}

TEST(PrefixExports, StopWhenCancelled) {
  Engine engine = engine_on(Device::kCpu, KvFormat::kExact);
  PrefixExport stream(engine, random_tokens(100, 4));
  EXPECT_FALSE(stream.next().empty());
  stream.cancel();
  EXPECT_THROW(stream.next(), Error);
  EXPECT_EQ(engine.stats().used_pages, 0);
}

}  // namespace
}  // namespace tare
