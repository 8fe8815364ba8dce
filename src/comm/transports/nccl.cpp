// The transport over stock NCCL, which is loaded at run time. Its kernels have a stream of their
// own, so that coding overlaps them.
#include "core/error.h"
#include "tare/transport.h"

#if __has_include(<nccl.h>)
#include <dlfcn.h>
#include <nccl.h>

#include <algorithm>
#include <utility>

#include "comm/transports/patience.h"
#include "core/cuda_check.h"
#include "core/gpu.h"

namespace tare::comm {
namespace {

void* load_nccl() {
  // By name first, which finds the copy that PyTorch may have loaded.
  for (const char* path : {"libnccl.so.2", TARE_CUDA_LIBRARY_DIR "/libnccl.so.2"}) {
    if (void* library = dlopen(path, RTLD_NOW)) return library;
  }
  fail("cannot load NCCL: {}", dlerror());
}

void* symbol_of(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) fail("this NCCL is too old: it lacks {}", name);
  return symbol;
}

#define TARE_NCCL(name) reinterpret_cast<decltype(&(name))>(symbol_of(library, #name))

struct Nccl {
  void* library = load_nccl();
  decltype(&ncclGetUniqueId) new_id = TARE_NCCL(ncclGetUniqueId);
  decltype(&ncclCommInitRank) join = TARE_NCCL(ncclCommInitRank);
  decltype(&ncclCommAbort) abort = TARE_NCCL(ncclCommAbort);
  decltype(&ncclCommGetAsyncError) async_error = TARE_NCCL(ncclCommGetAsyncError);
  decltype(&ncclGetErrorString) describe = TARE_NCCL(ncclGetErrorString);
  decltype(&ncclGroupStart) start_group = TARE_NCCL(ncclGroupStart);
  decltype(&ncclGroupEnd) end_group = TARE_NCCL(ncclGroupEnd);
  decltype(&ncclSend) send = TARE_NCCL(ncclSend);
  decltype(&ncclRecv) receive = TARE_NCCL(ncclRecv);
  decltype(&ncclAllReduce) all_reduce = TARE_NCCL(ncclAllReduce);
  decltype(&ncclReduceScatter) reduce_scatter = TARE_NCCL(ncclReduceScatter);
  decltype(&ncclAllGather) all_gather = TARE_NCCL(ncclAllGather);
  decltype(&ncclBroadcast) broadcast = TARE_NCCL(ncclBroadcast);

  void check(ncclResult_t status, const char* doing) const {
    if (status != ncclSuccess) fail("NCCL failed while {}: {}", doing, describe(status));
  }
};

/// An event that follows what the stream holds now.
std::shared_ptr<CUevent_st> mark(cudaStream_t stream) {
  cudaEvent_t created = nullptr;
  check(cudaEventCreateWithFlags(&created, cudaEventDisableTiming), "creating an event");
  std::shared_ptr<CUevent_st> event(created, cudaEventDestroy);
  check(cudaEventRecord(created, stream), "recording an event");
  return event;
}

struct Group {
  ~Group() { give_up(); }

  /// Aborting is the only way to end kernels that wait for a peer. It frees an idle group too.
  void give_up() {
    if (handle != nullptr) nccl.abort(std::exchange(handle, nullptr));
  }

  Nccl nccl;
  Gpu gpu;
  ncclComm_t handle = nullptr;
};

class NcclTransfer final : public Transfer {
 public:
  NcclTransfer(std::shared_ptr<Group> group, std::vector<int> peers)
      : group_(std::move(group)), peers_(std::move(peers)), end_(mark(group_->gpu.stream.get())) {}

  ~NcclTransfer() override {
    if (!is_done_) group_->give_up();
  }

  std::vector<int> wait(Seconds timeout) override {
    poll_until(timeout, [&] {
      const cudaError_t status = cudaEventQuery(end_.get());
      if (status != cudaErrorNotReady) {
        check(status, "running NCCL's kernels");
        return is_done_ = true;
      }
      ncclResult_t trouble = ncclSuccess;
      group_->nccl.check(group_->nccl.async_error(group_->handle, &trouble), "polling");
      return trouble != ncclSuccess;
    });
    return is_done_ ? std::vector<int>() : peers_;
  }

 private:
  std::shared_ptr<Group> group_;
  std::vector<int> peers_;
  std::shared_ptr<CUevent_st> end_;
  bool is_done_ = false;
};

class NcclTransport final : public Transport {
 public:
  explicit NcclTransport(Transport& host) : traits_(host.traits()) {
    if (traits_.device != Device::kCpu) fail("NCCL's ranks must meet over a transport on the host");
    traits_ = {"nccl", traits_.rank, traits_.size, Device::kCuda, false};
    const Nccl& nccl = group_->nccl;
    ncclUniqueId id{};
    std::vector<Message> sends;
    std::vector<Message> receives;
    if (traits_.rank == 0) {
      nccl.check(nccl.new_id(&id), "starting");
      for (int peer = 1; peer < traits_.size; ++peer) sends.push_back({peer, &id, sizeof id});
    } else {
      receives.push_back({0, &id, sizeof id});
    }
    const auto late = host.start(sends, receives, nullptr)->wait(std::chrono::minutes(10));
    if (!late.empty()) fail("rank {} did not come to start NCCL", late[0]);
    nccl.check(nccl.join(&group_->handle, traits_.size, id, traits_.rank), "joining the group");
  }

  [[nodiscard]] Traits traits() const override { return traits_; }

  std::unique_ptr<Transfer> start(std::span<const Message> sends, std::span<const Message> receives,
                                  CUstream_st* stream) override {
    const Nccl& nccl = group_->nccl;
    cudaStream_t own = follow(stream);
    std::vector<int> peers;
    nccl.check(nccl.start_group(), "starting messages");
    for (const auto& [peer, data, bytes] : sends) {
      nccl.check(nccl.send(data, bytes, ncclUint8, peer, group_->handle, own), "sending");
      peers.push_back(peer);
    }
    for (const auto& [peer, data, bytes] : receives) {
      nccl.check(nccl.receive(data, bytes, ncclUint8, peer, group_->handle, own), "receiving");
      if (std::ranges::count(peers, peer) == 0) peers.push_back(peer);
    }
    nccl.check(nccl.end_group(), "starting messages");
    return std::make_unique<NcclTransfer>(group_, std::move(peers));
  }

  [[nodiscard]] bool has_native(Operation operation, DType dtype) const override {
    return operation != Operation::kAllToAll && is_computable(dtype);
  }

  std::unique_ptr<Transfer> start_native(const Collective& collective,
                                         CUstream_st* stream) override {
    const auto& [operation, in, out, root] = collective;
    const Nccl& nccl = group_->nccl;
    const ncclDataType_t type = in.dtype == DType::kF32    ? ncclFloat32
                                : in.dtype == DType::kBF16 ? ncclBfloat16
                                                           : ncclFloat16;
    cudaStream_t own = follow(stream);
    const auto run = [&](auto function, auto... arguments) {
      nccl.check(function(in.data, out.data, std::min(in.count, out.count), type, arguments...,
                          group_->handle, own),
                 "starting a collective");
    };
    if (operation == Operation::kAllReduce) run(nccl.all_reduce, ncclSum);
    if (operation == Operation::kReduceScatter) run(nccl.reduce_scatter, ncclSum);
    if (operation == Operation::kAllGather) run(nccl.all_gather);
    if (operation == Operation::kBroadcast) run(nccl.broadcast, root);
    std::vector<int> peers;
    for (int rank = 0; rank < traits_.size; ++rank) {
      if (rank != traits_.rank || traits_.size == 1) peers.push_back(rank);
    }
    return std::make_unique<NcclTransfer>(group_, std::move(peers));
  }

 private:
  /// NCCL's stream, made to wait for what `stream` holds.
  cudaStream_t follow(cudaStream_t stream) {
    if (group_->handle == nullptr) fail("NCCL's group was given up after an earlier failure");
    cudaStream_t own = group_->gpu.stream.get();
    check(cudaStreamWaitEvent(own, mark(stream).get()), "ordering streams");
    return own;
  }

  Traits traits_;
  std::shared_ptr<Group> group_ = std::make_shared<Group>();
};

}  // namespace

std::shared_ptr<Transport> open_nccl(Transport& host) {
  return std::make_shared<NcclTransport>(host);
}

}  // namespace tare::comm

#else

std::shared_ptr<tare::comm::Transport> tare::comm::open_nccl(Transport& /*host*/) {
  fail("this build of Tare has no NCCL; install libnccl-dev, and build it again");
}

#endif
