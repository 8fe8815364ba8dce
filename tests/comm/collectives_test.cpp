#include "tare/collectives.h"

#include <atomic>
#include <numeric>
#include <random>
#include <set>
#include <thread>

#include "check/wire_rig.h"
#include "comm/calls.h"
#include "comm/dispatch/chunk_costs.h"
#include "kernels/harness.h"
#include "support/errors.h"
#include "tare/round_trip.h"

namespace tare::comm {
namespace {

using Floats = std::vector<float>;

/// Threads under NCCL's rules: messages lie on the device, and are exactly as long as expected.
class StrictTransport final : public Transport {
 public:
  StrictTransport(std::shared_ptr<Transport> threads, Device device, std::atomic<int64_t>& balance)
      : threads_(std::move(threads)), device_(device), balance_(balance) {}

  [[nodiscard]] Traits traits() const override {
    return {"strict", threads_->traits().rank, threads_->traits().size, device_, false};
  }

  std::unique_ptr<Transfer> start(std::span<const Message> sends, std::span<const Message> receives,
                                  CUstream_st* stream) override {
    for (const Message& message : sends) balance_ += message.bytes;
    for (const Message& message : receives) balance_ -= message.bytes;
    return threads_->start(sends, receives, stream);
  }

 private:
  std::shared_ptr<Transport> threads_;
  Device device_;
  std::atomic<int64_t>& balance_;
};

struct Rank : Communicator {
  Rank(std::shared_ptr<Transport> transport, const CommunicatorOptions& options)
      : Communicator(std::move(transport), options), own_device(open_device(options.device)) {}

  [[nodiscard]] TestTensor tensor(DType dtype, const Floats& values) const {
    return {*own_device, dtype, values};
  }

  /// Whether all ranks hold the same bits.
  bool is_replicated(const TestTensor& own) {
    const std::vector<uint8_t> bytes = own.read();
    const TestTensor first(*own_device, DType::kU8, std::ssize(bytes));
    first.write(bytes);
    broadcast(*first, 0, {"none", Recipe::kOneShot});
    return first.read() == bytes;
  }

  std::shared_ptr<dev::Device> own_device;
};

Floats part_of(const Floats& values, int64_t first, int64_t count) {
  return {values.begin() + first, values.begin() + first + count};
}

/// Of normal_values(rank, ...), in the order of the ranks.
Floats sum_of_ranks(int size, int64_t count, DType dtype, float scale = 1) {
  Floats sums(count);
  for (int rank = 0; rank < size; ++rank) {
    std::ranges::transform(sums, normal_values(rank, count, dtype), sums.begin(), std::plus());
  }
  for (float& sum : sums) sum = rounded(dtype, sum * scale);
  return sums;
}

#define EXPECT_ERROR(call, words) EXPECT_TRUE(fails_with([&] { call; }, {words}))

class Collectives : public OnTarget {
 protected:
  /// Runs each rank on a thread, over a lenient transport and then a strict one. Ranks that are
  /// equal modulo `nodes` share a node.
  void on_ranks(int size, const std::function<void(Rank&)>& work, int nodes = 1) {
    options.device = on_gpu() ? Device::kCuda : Device::kCpu;
    // Threads copy with memcpy, which reaches only the emulator's device memory.
    const bool can_be_strict = !on_gpu() || device().description().starts_with("host twin");
    for (int strict = 0; strict <= (can_be_strict ? 1 : 0); ++strict) {
      std::atomic<int64_t> balance = 0;
      std::vector<std::jthread> threads;
      for (std::shared_ptr<Transport> transport : open_threads(size)) {
        CommunicatorOptions own = options;
        own.node = std::to_string(threads.size() % nodes);
        if (strict != 0) {
          transport = std::make_shared<StrictTransport>(transport, own.device, balance);
        }
        threads.emplace_back([&work, transport, own] {
          try {
            Rank rank(transport, own);
            work(rank);
          } catch (const Error& error) {
            ADD_FAILURE() << error.what();
          }
        });
      }
      threads.clear();
      EXPECT_TRUE(balance == 0 || options.timeout < Seconds(1));
    }
  }

  CommunicatorOptions options{.timeout = Seconds(100), .slice_values = 256};
};

double bound_of(std::string_view codec) {
  return codec == "fp8" ? 0.06 : codec == "int8" ? 0.02 : codec == "int4" ? 0.25 : 0;
}

TEST_P(Collectives, EveryOperationIsRightForRandomShapesTypesAndCodecs) {
  for (const int size : {1, 3, 4}) {
    if (on_gpu() && size != 3) continue;
    on_ranks(size, [&](Rank& rank) {
      std::mt19937 random(size);
      for (int turn = 0; turn < (on_gpu() ? 5 : 30); ++turn) {
        const DType dtype = std::array{DType::kBF16, DType::kF32, DType::kF16}[random() % 3];
        const char* codec = std::array{"none", "lossless", "fp8", "int8", "int4"}[turn % 5];
        const Recipe recipe = random() % 2 == 0 ? Recipe::kOneShot : Recipe::kTwoShot;
        const int root = random() % size;
        // Rank i has shares[i][j] values for rank j.
        std::vector<std::vector<int64_t>> shares(size, std::vector<int64_t>(size));
        for (auto& row : shares) {
          for (int64_t& share : row) share = random() % 4 == 0 ? 0 : 40 + random() % 900;
        }
        const auto before = [&](int from, int to) {
          return std::accumulate(shares[from].begin(), shares[from].begin() + to, int64_t{0});
        };
        const int own = rank.rank();
        const int64_t count = before(0, size);
        SCOPED_TRACE(testing::Message() << "turn " << turn << " of " << size << ", " << codec);
        const auto expect = [&](const TestTensor& found, const Floats& expected) {
          EXPECT_LE(relative_error(found.floats(), expected), bound_of(codec));
        };
        const Floats mine = normal_values(own, count, dtype);
        const Floats sums = sum_of_ranks(size, count, dtype, 0.3F);

        const TestTensor reduced = rank.tensor(dtype, mine);
        rank.all_reduce(*reduced, {codec, recipe, 0.3F});
        expect(reduced, sums);
        EXPECT_TRUE(rank.is_replicated(reduced));

        const TestTensor share = rank.tensor(dtype, Floats(shares[0][own]));
        rank.reduce_scatter(*rank.tensor(dtype, mine), *share, {codec, {}, 0.3F}, shares[0]);
        expect(share, part_of(sums, before(0, own), shares[0][own]));

        const TestTensor gathered = rank.tensor(dtype, Floats(count));
        rank.all_gather(*rank.tensor(dtype, part_of(sums, before(0, own), shares[0][own])),
                        *gathered, {codec}, shares[0]);
        expect(gathered, sums);
        EXPECT_TRUE(rank.is_replicated(gathered));

        Floats incoming;
        std::vector<int64_t> incoming_counts;
        for (int from = 0; from < size; ++from) {
          const Floats all = normal_values(from, before(from, size), dtype);
          std::ranges::copy(part_of(all, before(from, own), shares[from][own]),
                            std::back_inserter(incoming));
          incoming_counts.push_back(shares[from][own]);
        }
        const TestTensor traded = rank.tensor(dtype, Floats(incoming.size()));
        rank.all_to_all(*rank.tensor(dtype, normal_values(own, before(own, size), dtype)), *traded,
                        {codec}, shares[own], incoming_counts);
        expect(traded, incoming);

        const TestTensor copy = rank.tensor(dtype, mine);
        rank.broadcast(*copy, root, {codec, bound_of(codec) == 0 ? recipe : Recipe::kAuto});
        expect(copy, normal_values(root, count, dtype));
        EXPECT_TRUE(rank.is_replicated(copy));

        const TestTensor letter = rank.tensor(dtype, mine);
        if (size > 1 && own == root) rank.send(*letter, (root + 1) % size, {codec});
        if (size > 1 && own == (root + 1) % size) {
          rank.receive(*letter, root, {codec});
          expect(letter, normal_values(root, count, dtype));
        }
      }
    });
  }
}

TEST_P(Collectives, TwoLevelsGiveTheSameSumsAndEqualBits) {
  const int size = on_gpu() ? 4 : 6;
  on_ranks(
      size,
      [&](Rank& rank) {
        for (const char* codec : {"lossless", "int4"}) {
          const TestTensor values =
              rank.tensor(DType::kBF16, normal_values(rank.rank(), 1701, DType::kBF16));
          rank.all_reduce(*values, {codec, Recipe::kTwoLevel});
          EXPECT_LE(relative_error(values.floats(), sum_of_ranks(size, 1701, DType::kBF16)),
                    bound_of(codec) + 1e-4);
          EXPECT_TRUE(rank.is_replicated(values));
        }
      },
      2);
}

TEST_P(Collectives, ValuesThatDoNotShrinkComeInASecondRound) {
  on_ranks(3, [&](Rank& rank) {
    const auto noise_of = [](int seed) {
      Floats values = normal_values(seed, 1500, DType::kBF16);
      for (int i = 256 * seed; i < 256 * seed + 600; ++i)
        values[i] = std::ldexp(1.0F, i % 200 - 99);
      return values;
    };
    const TestTensor all = rank.tensor(DType::kBF16, Floats(4500));
    const TestTensor own = rank.tensor(DType::kBF16, noise_of(rank.rank()));
    EXPECT_GT(rank.all_gather(*own, *all, {"lossless"}).overflows, 0);
    for (int from = 0; from < 3; ++from) {
      EXPECT_EQ(part_of(all.floats(), 1500 * from, 1500), noise_of(from));
    }
    const TestTensor bare = rank.tensor(DType::kBF16, noise_of(rank.rank()));
    rank.all_reduce(*bare, {"none", Recipe::kOneShot});
    rank.all_reduce(*own, {"lossless", Recipe::kTwoShot});
    EXPECT_EQ(own.read(), bare.read());
  });
}

TEST_P(Collectives, ABoundedCodecKeepsItsBoundWhetherOrNotItsFramesFit) {
  constexpr int kCount = 3000;
  options.slice_values = 1024;
  const auto values_of = [](int rank, DType dtype) {
    Floats values = normal_values(rank, kCount, dtype);
    for (int i = 0; i < kCount; ++i) {
      const bool is_noise = i / 1024 == rank;
      values[i] = rounded(dtype, is_noise ? 1e3F * values[i] : std::sin(0.01F * i) / 8);
    }
    return values;
  };
  on_ranks(2, [&](Rank& rank) {
    for (const Recipe recipe : {Recipe::kOneShot, Recipe::kTwoShot}) {
      const TestTensor values = rank.tensor(DType::kF32, values_of(rank.rank(), DType::kF32));
      const TestTensor residual = rank.tensor(DType::kF32, Floats(kCount));
      const Outcome outcome =
          rank.all_reduce(*values, {"prism-1e-3", recipe, 1, static_cast<float*>(residual->data)});
      EXPECT_LT(outcome.bytes_sent, 4 * kCount);
      EXPECT_TRUE(rank.is_replicated(values));
      const Floats sums = values.floats();
      const Floats kept = residual.floats();
      const Floats first = values_of(0, DType::kF32);
      const Floats second = values_of(1, DType::kF32);
      for (int i = 0; i < kCount; ++i) {
        ASSERT_NEAR(sums[i], first[i] + second[i], 2.3e-3);  // Two bounds, and a rounding.
        ASSERT_LE(std::abs(kept[i]), 1e-3);
      }
    }
    // A slice that does not fit arrives bare, and so in its own type.
    const TestTensor narrow = rank.tensor(DType::kBF16, values_of(0, DType::kBF16));
    rank.all_reduce(*narrow, {"prism-1e-3", Recipe::kOneShot, 0.5F});
    EXPECT_LT(relative_error(narrow.floats(), values_of(0, DType::kBF16)), 1e-5);
    EXPECT_ERROR(rank.all_reduce(*narrow, {"prism-0"}), "largest error");
  });
}

TEST_P(Collectives, ErrorFeedbackMakesUpForWhatWasDroppedAndOutlivesAnOverflow) {
  constexpr int kCount = 600;
  const int steps = on_gpu() ? 8 : 40;
  on_ranks(2, [&](Rank& rank) {
    for (const Recipe recipe : {Recipe::kOneShot, Recipe::kTwoShot}) {
      const TestTensor residual = rank.tensor(DType::kF32, Floats(kCount));
      const CallOptions call{on_gpu() ? "int4" : "topk-64", recipe, 0.5F,
                             static_cast<float*>(residual->data)};
      Floats values = normal_values(rank.rank(), kCount, DType::kF32);
      const float first = std::exchange(values[0], rank.rank() == 1 ? INFINITY : 0);
      const TestTensor overflowed = rank.tensor(DType::kF32, values);
      rank.all_reduce(*overflowed, call);
      EXPECT_FALSE(std::isfinite(overflowed.floats()[0]));
      values[0] = first;
      Floats mean(kCount);
      for (int step = 0; step < steps; ++step) {
        const TestTensor tensor = rank.tensor(DType::kF32, values);
        rank.all_reduce(*tensor, call);
        std::ranges::transform(mean, tensor.floats(), mean.begin(),
                               [&](float so_far, float x) { return so_far + x / steps; });
      }
      EXPECT_LT(relative_error(mean, sum_of_ranks(2, kCount, DType::kF32, 0.5F)), 0.07);
    }
  });
}

TEST_P(Collectives, RanksThatDisagreeAllGetAnErrorAndCanGoOn) {
  options.slice_values = 0;
  on_ranks(3, [&](Rank& rank) {
    const bool odd = rank.rank() == 1;
    const Floats ones(900, 1);
    const TestTensor tensor = rank.tensor(DType::kF32, ones);
    const TestTensor other = rank.tensor(DType::kF32, ones);
    const auto& [data, dtype, count] = *tensor;
    EXPECT_ERROR(rank.all_reduce({data, dtype, odd ? 10 : count}),
                 "rank 1 is in all_reduce of 10 F32 values with codec auto, but rank 0 is in");
    EXPECT_ERROR(rank.all_reduce({data, odd ? DType::kBF16 : dtype, count}), "900 BF16");
    EXPECT_ERROR(rank.all_reduce(*tensor, {odd ? "fp8" : "int4", Recipe::kOneShot, 1,
                                           static_cast<float*>(other->data)}),
                 "codec fp8");
    EXPECT_ERROR(rank.broadcast(*tensor, odd ? 2 : 0, {"none"}), "from rank 2");
    EXPECT_ERROR(odd ? rank.barrier() : void(rank.all_reduce(*tensor)), "rank 1 is in barrier");
    EXPECT_ERROR(rank.all_reduce(*tensor, {odd ? "zip" : "none"}),
                 odd ? "no codec is called 'zip'" : "rank 1 called all_reduce with wrong");
    const std::vector<int64_t> even(3, 300);
    const std::vector<int64_t> skewed = {301, 300, 299};
    EXPECT_ERROR(rank.all_to_all(*tensor, *other, {"none"}, even, odd ? skewed : even),
                 "more or fewer values");
    EXPECT_ERROR(rank.all_to_all(*tensor, *tensor), "overlap");
    EXPECT_ERROR(rank.reduce_scatter(tensor->slice(0, 10), other->slice(0, 3)), "cannot divide");
    EXPECT_ERROR(rank.broadcast({data, DType::kI32, count}, 0, {"fp8"}), "is lossy");
    EXPECT_ERROR(rank.all_reduce(*tensor, {"fp8", Recipe::kTwoLevel}), "needs several nodes");
    if (rank.rank() < 2) {
      EXPECT_ERROR(rank.send(*tensor, 1 - rank.rank()), "ranks disagree");
    }
    const TestTensor large = rank.tensor(DType::kF32, Floats(odd ? 8000 : 9000));
    EXPECT_ERROR(rank.all_reduce(*large, {"none", Recipe::kOneShot}), "8000");
    EXPECT_EQ(tensor.floats(), ones);
    EXPECT_EQ(other.floats(), ones);
    rank.all_reduce(*tensor, {"none", Recipe::kTwoShot});
    EXPECT_EQ(tensor.floats(), Floats(900, 3));
  });
}

TEST(StandingAgreements, SpareTheReceiversHeadersAndStillCatchADisagreement) {
  std::vector<std::jthread> threads;
  for (const std::shared_ptr<Transport>& transport : open_threads(3)) {
    threads.emplace_back([transport] {
      Communicator group(transport, {.timeout = Seconds(120)});
      const int rank = group.rank();
      for (const int64_t count : {10, 9000}) {  // Inside the header's message, and behind it.
        Floats values(count);
        const Values all{values.data(), DType::kF32, count};
        const auto broadcast = [&](float value, int64_t length) {
          std::ranges::fill(values, rank == 1 ? value : -1);
          return group.broadcast(all.slice(0, length), 1, {"none", Recipe::kOneShot});
        };
        for (int call = 0; call < 6; ++call) {
          EXPECT_EQ(broadcast(call, count).bytes_sent == 0, rank != 1 && call >= 4);
          EXPECT_EQ(values, Floats(count, call));
        }
        if (rank == 2) {
          EXPECT_ERROR(broadcast(7, 5), "ranks disagree");
        } else {
          broadcast(7, count);
        }
        EXPECT_EQ(values, Floats(count, rank == 2 ? -1 : 7));
        EXPECT_ERROR(broadcast(8, rank == 1 ? 5 : count), "ranks disagree");

        // In a ring, every rank comes to listen to another before it speaks.
        for (int call = 0; call < 18; ++call) {
          if (rank == call % 3) group.send(all, (rank + 1) % 3, {"none"});
          if (rank == (call + 1) % 3) group.receive(all, call % 3, {"none"});
        }
        std::ranges::fill(values, 1);
        group.all_reduce(all, {"none", Recipe::kOneShot});
        EXPECT_EQ(values, Floats(count, 3));
      }
    });
  }
}

TEST(StandingAgreements, OfABroadcastAndARingOfItsReceiversDoNotDeadlock) {
  std::vector<std::jthread> threads;
  for (const std::shared_ptr<Transport>& transport : open_threads(4)) {
    threads.emplace_back([transport] {
      Communicator group(transport, {.timeout = Seconds(60)});
      float value = 1;
      const Values one{&value, DType::kF32, 1};
      for (int call = 0; call < 6; ++call) group.broadcast(one, 3, {"none", Recipe::kOneShot});
      for (int call = 0; call < 18; ++call) {
        if (group.rank() == call % 3) group.send(one, (call + 1) % 3, {"none"});
        if (group.rank() == (call + 1) % 3) group.receive(one, call % 3, {"none"});
      }
      group.all_reduce(one, {"none", Recipe::kOneShot});
      EXPECT_EQ(value, 4);
    });
  }
}

/// Delays messages of some sizes.
class DisturbedTransport final : public Transport {
 public:
  explicit DisturbedTransport(std::shared_ptr<Transport> threads) : threads_(std::move(threads)) {}

  [[nodiscard]] Traits traits() const override { return threads_->traits(); }

  std::unique_ptr<Transfer> start(std::span<const Message> sends, std::span<const Message> receives,
                                  CUstream_st* stream) override {
    if (std::ranges::any_of(sends, is_delayed, &Message::bytes)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
    return threads_->start(sends, receives, stream);
  }

  std::function<bool(int64_t bytes)> is_delayed;

 private:
  std::shared_ptr<Transport> threads_;
};

TEST(CostModel, MeasuresAPoorChoiceAgain) {
  constexpr int64_t kBytes = 512 << 10;
  std::vector<std::jthread> threads;
  for (const std::shared_ptr<Transport>& end : open_threads(2)) {
    threads.emplace_back([link = std::make_shared<DisturbedTransport>(end)] {
      link->is_delayed = [](int64_t bytes) { return bytes == kBytes; };
      Communicator group(link, {.timeout = Seconds(120)});
      std::vector<BFloat16> values(kBytes / 2);
      const auto codec_of_next = [&] {
        return group.broadcast({values.data(), DType::kBF16, kBytes / 2}, 0).codec;
      };
      EXPECT_EQ(codec_of_next(), "lossless");
      // From now on only the trials' frames are late: those of zeros have no patches.
      const int64_t of_zeros = 16 + ExactPlanes(DType::kBF16, kBytes / 2).patches;
      link->is_delayed = [=](int64_t bytes) { return bytes > of_zeros && bytes < kBytes; };
      // Ranks that disagree count different calls, and must still measure together.
      const Values fewer{values.data(), DType::kBF16, kBytes / 2 - 100000 * group.rank()};
      EXPECT_ERROR(group.broadcast(fewer, 0), "ranks disagree");
      int calls = 0;
      while (calls < 3000 && codec_of_next() == "lossless") ++calls;
      EXPECT_GT(calls, 100);
      EXPECT_LT(calls, 3000);
    });
  }
}

TEST_P(Collectives, ARankThatNeverComesIsNamedAfterTheTimeout) {
  if (on_gpu()) return;  // Opening a GPU may take longer than this timeout.
  options.timeout = Seconds(0.5);
  on_ranks(3, [&](Rank& rank) {
    if (rank.rank() == 2) return;
    const TestTensor tensor = rank.tensor(DType::kF32, Floats(10));
    EXPECT_ERROR(rank.all_reduce(*tensor), "lost touch with rank 2");
    EXPECT_ERROR(rank.barrier(), "has failed earlier");
  });
}

TEST_P(Collectives, AutoIsExactAndTheSameOnAllRanks) {
  if (on_gpu()) return;  // The emulator would take long over the trials.
  options.slice_values = 0;
  on_ranks(3, [&](Rank& rank) {
    for (const int count : {0, 7, 70001}) {
      const TestTensor values =
          rank.tensor(DType::kBF16, normal_values(rank.rank(), count, DType::kBF16));
      const Outcome outcome = rank.all_reduce(*values);
      EXPECT_EQ(values.floats(), sum_of_ranks(3, count, DType::kBF16));
      const Floats choice = {static_cast<float>(outcome.recipe), outcome.codec == "none" ? 0.F : 1};
      EXPECT_TRUE(rank.is_replicated(rank.tensor(DType::kF32, choice)));
    }
  });
}

TEST(Plans, GiveEqualBitsWhicheverIsTimedFastest) {
  const auto recipes_for = [](int size, int64_t count, const char* name, bool has_two_levels) {
    const std::shared_ptr<Codec> codec = make_codec(name);
    const Values values{nullptr, DType::kF32, count};
    std::vector<Plan> plans;
    list_plans({Operation::kAllReduce, values, values},
               {.size = size,
                .has_two_levels = has_two_levels,
                .has_native = true,
                .ordered_sums = CommunicatorOptions().ordered_sums,
                .codec = codec.get(),
                .codec_is_optional = codec->is_exact()},
               plans);
    std::set<Recipe> algorithms;
    for (const Plan& plan : plans) algorithms.insert(plan.recipe);
    return algorithms;
  };
  using enum Recipe;
  EXPECT_EQ(recipes_for(2, 100, "lossless", false), (std::set{kOneShot, kTwoShot, kNative}));
  EXPECT_EQ(recipes_for(4, 100, "lossless", true), (std::set{kOneShot, kTwoShot}));
  EXPECT_EQ(recipes_for(3, 100, "fp8", false), std::set{kOneShot});
  EXPECT_EQ(recipes_for(3, 1 << 20, "fp8", false), std::set{kTwoShot});
  EXPECT_EQ(recipes_for(4, 100, "fp8", true), std::set{kTwoLevel});
}

TEST_P(Collectives, RoundTripsBringEveryRowBackFromItsOwnStation) {
  constexpr int kRanks = 3;
  on_ranks(kRanks, [](Rank& rank) {
    TripScheduler scheduler(rank);
    for (int seed = 0; seed < (on_gpu() ? 3 : 24); ++seed) {
      // A row is its station and its place. Many counts are zero.
      std::mt19937 random(seed * kRanks + rank.rank());
      std::vector<int64_t> counts(1 + seed % 8);
      Floats rows;
      for (size_t station = 0; station < counts.size(); ++station) {
        counts[station] = random() % 2 * (random() % 40);
        for (int i = 0; i < counts[station]; ++i) {
          rows.insert(rows.end(), {static_cast<float>(station), static_cast<float>(rows.size())});
        }
      }
      const int64_t first = first_station(rank.rank(), kRanks, std::ssize(counts));
      Floats results(rows.size(), -1);
      std::vector<std::pair<TestTensor, TestTensor>> memory;
      const auto pack = [&](const Chunk& chunk) {
        Floats sent;
        for (const auto& [from, count] : chunk.departures) {
          sent.insert(sent.end(), rows.begin() + 2 * from, rows.begin() + 2 * (from + count));
        }
        int64_t coming = 0;
        for (const RowRange& range : chunk.arrivals) coming += range.count;
        memory.emplace_back(rank.tensor(DType::kF32, sent),
                            rank.tensor(DType::kF32, Floats(2 * coming)));
        return ChunkMemory{*memory.back().first, *memory.back().second};
      };
      const auto work = [&](const Chunk& chunk) {
        Floats arrived = memory[chunk.index].second.floats();
        float* row = arrived.data();
        for (size_t i = 0; i < chunk.arrivals.size(); ++i) {
          for (int n = 0; n < chunk.arrivals[i].count; ++n, row += 2) {
            row[0] -= static_cast<float>(first + i % (chunk.arrivals.size() / kRanks));
          }
        }
        memory[chunk.index].second.write(arrived);
      };
      const auto unpack = [&](const Chunk& chunk) {
        const Floats returned = memory[chunk.index].first.floats();
        auto next = returned.begin();
        for (const auto& [from, count] : chunk.departures) {
          std::copy_n(std::exchange(next, next + 2 * count), 2 * count, results.begin() + 2 * from);
        }
      };
      scheduler.run({counts, 2, pack, work, unpack, seed % 2 == 0 ? "none" : "lossless", seed % 5});
      for (size_t i = 0; i < rows.size(); i += 2) rows[i] = 0;
      EXPECT_EQ(results, rows) << "seed " << seed;
    }
  });
}

TEST(ChunkCosts, FindTheBestCountDespiteADisturbedTrip) {
  EXPECT_DOUBLE_EQ(trip_seconds({1, 10, 100, 1000}, 1), 1121);
  EXPECT_DOUBLE_EQ(trip_seconds({0, 1, 5, 0}, 4), 22);  // Only two transfers are not hidden.
  EXPECT_DOUBLE_EQ(trip_seconds({0, 5, 1, 0}, 4), 40);  // All the work is.
  for (const double fixed : {0.01, 1.0, 500.0}) {
    const auto stages = [&](int chunks) {
      return StageSeconds{5.0 / chunks, 0.2 + 40.0 / chunks, fixed + 100.0 / chunks, 0};
    };
    ChunkCosts costs;
    for (int trip = 0; trip < 4; ++trip) {
      const int chunks = costs.choose(1e6, kMostChunks);
      StageSeconds seconds = stages(chunks);
      if (trip == 0) seconds[kWork] += 1000;
      costs.add(1e6 / chunks, seconds);
    }
    const int chosen = costs.choose(1e6, kMostChunks);
    for (int other = 1; other <= kMostChunks; ++other) {
      EXPECT_LT(trip_seconds(stages(chosen), chosen), 1.03 * trip_seconds(stages(other), other));
    }
  }
}

std::vector<Target> fastest_and_gpu() { return {all_targets().front(), all_targets().back()}; }

INSTANTIATE_TEST_SUITE_P(Wire, Collectives, testing::ValuesIn(fastest_and_gpu()), name_of_target);

}  // namespace
}  // namespace tare::comm
