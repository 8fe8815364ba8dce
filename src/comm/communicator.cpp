#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "comm/calls.h"
#include "comm/cost_model.h"
#include "core/error.h"
#include "tare/collectives.h"

namespace tare::comm {
namespace {

/// What ranks tell each other when they meet. It keeps its size in every version of the wire.
struct Hello {
  uint32_t version = kWireVersion;
  uint8_t device = 0;
  uint8_t ordered_sums = 0;
  uint16_t unused = 0;
  int64_t slice_values = 0;
  uint64_t node = 0;
  uint64_t group = 0;
};

uint64_t node_called(std::string name) {
  if (name.empty()) {
    name.resize(256);
    if (gethostname(name.data(), name.size()) != 0)
      fail(ErrorKind::kSystem, "cannot read the host's name");
  }
  uint64_t hash = 0;
  for (const char letter : name) hash = mix_bits(hash + static_cast<uint8_t>(letter));
  return hash;
}

CommunicatorOptions checked(const Transport* transport, CommunicatorOptions options) {
  if (transport == nullptr) fail("a communicator needs a transport");
  const Transport::Traits traits = transport->traits();
  if (traits.rank < 0 || traits.rank >= traits.size || traits.device == Device::kAuto) {
    fail("{} gives rank {} of {}, or no device", traits.name, traits.rank, traits.size);
  }
  if (options.device == Device::kAuto) options.device = traits.device;
  if (options.device == Device::kCpu && traits.device == Device::kCuda) {
    fail("{} moves only a GPU's memory, not the host's", traits.name);
  }
  if (!(options.timeout.count() > 0)) {
    fail("the timeout must be positive, not {} s", options.timeout.count());
  }
  options.timeout = std::min<Seconds>(options.timeout, std::chrono::years(10));
  if (options.slice_values == 0) {
    // A rank holds a few slices for each peer.
    const int64_t all = options.device == Device::kCuda ? 16 << 20 : 512 << 10;
    options.slice_values = round_up(all / std::min(traits.size, 16), kExactGroup);
  }
  if (options.slice_values < 0 || options.slice_values > kMaxFrameValues ||
      options.slice_values % kExactGroup != 0) {
    fail("a slice is a multiple of {} values up to {}, not {}", kExactGroup, kMaxFrameValues,
         options.slice_values);
  }
  for (const std::shared_ptr<Codec>& codec : options.codecs) {
    const std::string_view name = codec ? codec->name() : "";
    if (name.empty() || name.size() > sizeof Header::Terms::codec || name == "auto" ||
        name == "none" || name == "lossless") {
      fail("a codec cannot be called '{}': it needs a name of its own, of 1 to {} bytes", name,
           sizeof Header::Terms::codec);
    }
    if (!codec->is_exact() && !codec->takes(DType::kF32)) {
      fail("the lossy codec {} must take F32", name);
    }
  }
  return options;
}

}  // namespace

class Communicator::State {
 public:
  State(std::shared_ptr<Transport> transport, CommunicatorOptions given)
      : options_(checked(transport.get(), std::move(given))),
        device_(open_device(options_.device)),
        wire_(std::move(transport), *device_, options_.timeout),
        world_(wire_.traits().size) {
    std::iota(world_.begin(), world_.end(), 0);
    const Hello own{.device = static_cast<uint8_t>(options_.device),
                    .ordered_sums = options_.ordered_sums,
                    .slice_values = options_.slice_values,
                    .node = node_called(options_.node),
                    .group = Recorder::new_group()};
    wire_.enter(0, nullptr);
    const std::vector<Hello> hellos = wire_.share(own, world_);
    std::vector<uint64_t> nodes;
    for (const Hello& hello : hellos) {
      if (hello.version != kWireVersion) {
        fail("rank {} has version {} of Tare's wire format, and rank {} has {}", nodes.size(),
             hello.version, rank(), kWireVersion);
      }
      if (hello.device != own.device || hello.ordered_sums != own.ordered_sums ||
          hello.slice_values != own.slice_values) {
        fail("ranks {} and {} disagree on the device, ordered_sums or slice_values of group '{}'",
             nodes.size(), rank(), options_.name);
      }
      nodes.push_back(hello.node);
    }
    recorder_.emplace(RecorderOptions{.group = hellos[0].group, .rank = rank(), .ranks = size()});
    wire_.record_with(*recorder_);
    algorithms_.emplace(wire_, *device_, options_.slice_values, nodes);
    costs_.emplace(wire_, *device_, *algorithms_);
  }

  Outcome run(Call call, const CallOptions& given) {
    if (!failure_.empty())
      fail(ErrorKind::kSystem, "group '{}' has failed earlier: {}", options_.name, failure_);
    if (call.is_pairwise() && (call.root < 0 || call.root >= size() || call.root == rank())) {
      fail("rank {} of {} cannot {} rank {}", rank(), size(),
           call.operation == Operation::kSend ? "send to" : "receive from", call.root);
    }
    call.scale = given.scale;
    call.residual = given.residual;
    pair_ = {std::min(rank(), call.root), std::max(rank(), call.root)};
    const std::span<const int> ranks = call.is_pairwise() ? std::span<const int>(pair_) : world_;
    Header header = header_of(call, given, rank());
    Signature signature{.operation = name_of(call.operation),
                        .count = header.terms.count,
                        .dtype = name_of(call.in.dtype),
                        .codec = given.codec,
                        .argument = call.is_pairwise() ? 0 : call.root,
                        .peer = call.is_pairwise() ? call.root : -1};
    const auto attempt = [&](const auto& work) {
      return recorded(signature, given.stream, [&] {
        wire_.begin(header, ranks);
        return work();
      });
    };

    try {
      check_call(call, rank(), size());
      list_plans(call, means_for(call, given), plans_);
    } catch (const Error&) {
      // The others must not wait for this rank, nor take its next operation for this one.
      header.refusing = 1;
      try {
        attempt([&] { return algorithms_->run({}, {}); });
      } catch (const Disagreement&) {  // NOLINT(bugprone-empty-catch): the cause says more
      }
      throw;
    }
    return attempt([&] { return run_fastest(call, header, ranks); });
  }

  [[nodiscard]] int rank() const { return wire_.rank(); }
  [[nodiscard]] int size() const { return wire_.traits().size; }
  [[nodiscard]] Device device() const { return options_.device; }

 private:
  Means means_for(const Call& call, const CallOptions& given) {
    const bool is_auto = given.codec == "auto";
    Transport& transport = wire_.transport();
    return {.size = size(),
            .has_two_levels = algorithms_->has_two_levels(),
            .has_native = !call.is_pairwise() && call.operation != Operation::kBarrier &&
                          wire_.traits().device == options_.device &&
                          transport.has_native(call.operation, call.in.dtype),
            .ordered_sums = options_.ordered_sums,
            .codec = given.codec == "none" ? nullptr : &codec(is_auto ? "lossless" : given.codec),
            .codec_is_optional = is_auto,
            .recipe = given.recipe};
  }

  Codec& codec(std::string_view name) {
    const auto found = std::ranges::find(options_.codecs, name, &Codec::name);
    if (found != options_.codecs.end()) return **found;
    return *options_.codecs.emplace_back(make_codec(name, device_));
  }

  Outcome run_fastest(const Call& call, const Header& header, std::span<const int> ranks) {
    if (plans_.size() == 1 || size() == 1) return algorithms_->run(call, plans_[0]);
    int64_t count = header.terms.count;
    const bool size_is_known = call.operation != Operation::kAllToAll || !call.is_uneven();
    if (!size_is_known) {
      wire_.open();
      count = std::ranges::max(wire_.headers(), {}, &Header::load).load;
    }
    if (count == 0) return algorithms_->run(call, plans_[0]);
    const CostModel::Kind kind = costs_->kind_of(call, count, plans_);
    CostModel::Row* row = costs_->find(kind);
    if (row == nullptr) {
      wire_.open();
      const Plan fastest = costs_->measure(kind, call, header, count, plans_, ranks);
      wire_.begin(header, ranks);
      return algorithms_->run(call, fastest);
    }
    row->values_left -= static_cast<double>(count);
    const bool is_due = row->values_left <= 0;
    if (is_due) wire_.doubt();
    Outcome outcome = algorithms_->run(call, row->fastest);
    // Ranks that agreed on a call before they counted it have counted alike.
    row->is_doubted = size_is_known ? wire_.is_doubted() : is_due;
    return outcome;
  }

  template <class Work>
  Outcome recorded(const Signature& signature, CUstream_st* stream, const Work& work) {
    device_->borrow({.stream = stream});
    const Recorder::Ticket ticket = recorder_->enter(signature);
    wire_.enter(ticket, stream);
    try {
      Outcome outcome = work();
      recorder_->complete(ticket);
      return outcome;
    } catch (const Disagreement&) {
      recorder_->fail(ticket);
      throw;
    } catch (const Error& error) {
      recorder_->fail(ticket);
      failure_ =
          fmt::format("in {}, {}; {}", signature.operation, error.what(), recorder_->explain());
      fail(error.kind(), "group '{}' failed {}", options_.name, failure_);
    } catch (...) {
      recorder_->fail(ticket);
      failure_ = fmt::format("{} was interrupted", signature.operation);
      throw;
    }
  }

  CommunicatorOptions options_;
  std::shared_ptr<dev::Device> device_;
  std::optional<Recorder> recorder_;
  Wire wire_;
  std::vector<int> world_;
  std::array<int, 2> pair_{};
  std::optional<Algorithms> algorithms_;
  std::optional<CostModel> costs_;
  std::vector<Plan> plans_;
  std::string failure_;
};

Communicator::Communicator(std::shared_ptr<Transport> transport, CommunicatorOptions options)
    : state_(std::make_unique<State>(std::move(transport), std::move(options))) {}

Communicator::~Communicator() = default;

int Communicator::rank() const { return state_->rank(); }

int Communicator::size() const { return state_->size(); }

Device Communicator::device() const { return state_->device(); }

Outcome Communicator::all_reduce(const Values& values, const CallOptions& options) {
  return state_->run({Operation::kAllReduce, values, values}, options);
}

Outcome Communicator::reduce_scatter(const Values& in, const Values& out,
                                     const CallOptions& options, Counts counts) {
  return state_->run({Operation::kReduceScatter, in, out, counts}, options);
}

Outcome Communicator::all_gather(const Values& in, const Values& out, const CallOptions& options,
                                 Counts counts) {
  return state_->run({Operation::kAllGather, in, out, {}, counts}, options);
}

Outcome Communicator::all_to_all(const Values& in, const Values& out, const CallOptions& options,
                                 Counts send_counts, Counts receive_counts) {
  return state_->run({Operation::kAllToAll, in, out, send_counts, receive_counts}, options);
}

Outcome Communicator::broadcast(const Values& values, int root, const CallOptions& options) {
  return state_->run({Operation::kBroadcast, values, values, {}, {}, root}, options);
}

Outcome Communicator::send(const Values& values, int peer, const CallOptions& options) {
  return state_->run({Operation::kSend, values, values, {}, {}, peer}, options);
}

Outcome Communicator::receive(const Values& values, int peer, const CallOptions& options) {
  return state_->run({Operation::kReceive, values, values, {}, {}, peer}, options);
}

void Communicator::barrier() { state_->run({}, {.codec = "none"}); }

}  // namespace tare::comm
