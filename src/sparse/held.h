// Arrays that kernels read: where they lie on the host, or in copies on a GPU.
#pragma once

#include <span>
#include <vector>

#include "device/cpu.h"

namespace tare::csr {

class HeldArrays {
 public:
  /// Null if it is empty. On the CPU the array must outlive its use. A GPU's copy is complete when
  /// this returns.
  template <class T>
  const T* refer_to(dev::Device& device, const std::vector<T>& array) {
    if (array.empty()) return nullptr;
    const auto all = std::as_bytes(std::span(array));
    bytes_ += std::ssize(all);
    if (!device.is_gpu()) return array.data();
    copies_.push_back(device.allocate(std::ssize(all)));
    device.upload(copies_.back().as(), all);
    device.synchronize();
    return copies_.back().as<T>();
  }

  [[nodiscard]] int64_t bytes() const { return bytes_; }

 private:
  std::vector<Buffer> copies_;
  int64_t bytes_ = 0;
};

/// A device for a whole job, and threads for what the host does of it.
class JobDevices {
 public:
  explicit JobDevices(const DeviceOptions& options)
      : device_(dev::open_batch_invariant(options).device),
        host_(device_->is_gpu() ? std::make_unique<dev::Cpu>(device_->threads()) : nullptr) {}

  [[nodiscard]] dev::Device& device() const { return *device_; }
  [[nodiscard]] dev::Cpu& host() const { return host_ ? *host_ : static_cast<dev::Cpu&>(*device_); }

 private:
  std::unique_ptr<dev::Device> device_;
  std::unique_ptr<dev::Cpu> host_;
};

}  // namespace tare::csr
