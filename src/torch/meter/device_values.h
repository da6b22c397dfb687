// Reads small integer tensors without waiting for their device, also in a CUDA graph's replays.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

namespace tilewave::binding::meter {

// The elements of several integer tensors. An undefined tensor has none.
using Integers = std::vector<std::vector<std::int64_t>>;

// Where the replays of one CUDA graph write their values. `buffer` is int64, was allocated before
// the capture, and lives as long as the graph.
struct GraphLog {
  at::Tensor buffer;
  std::int64_t used = 0;
};

// The logs of the captures that are open under a meter.
void open_log(std::shared_ptr<GraphLog> log);
void close_log(const GraphLog* log);

// Cheap to copy. An empty one stands for values that cannot be read.
class DeviceValues {
 public:
  struct HostCopies;
  using LogCopies = std::map<const GraphLog*, std::shared_ptr<const HostCopies>>;

  // False for meta tensors, and in a capture that has no log.
  static bool can_read(c10::Device device);

  // Queues copies on the current stream: to pinned memory, or in a capture to its log. The tensors
  // are on the CPU or one GPU.
  static DeviceValues of(const std::vector<at::Tensor>& tensors);

  // These, and then the values of `other`. Empty if either is.
  DeviceValues followed_by(const DeviceValues& other) const;

  explicit operator bool() const { return copies_ || log_; }

  // Values in a log must be fetched after a replay before they can be read. Calls that are given
  // the same `fetched` share one copy of each log.
  DeviceValues after_replay(LogCopies& fetched) const;

  bool have_arrived() const;

  // Waits until they have.
  Integers read() const;

 private:
  DeviceValues first() const;  // Without `rest_`.

  std::shared_ptr<const HostCopies> copies_;
  std::shared_ptr<const GraphLog> log_;
  std::vector<std::int64_t> log_starts_;  // Of each tensor's values, and then their end.
  std::shared_ptr<const DeviceValues> rest_;
};

}  // namespace tilewave::binding::meter
