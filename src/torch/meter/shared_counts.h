// Remembers the counts of the latest masks, so that one which all layers share is counted once.
//
// A tensor's version tells of most writes, but not of those through `data`, DLPack or a raw
// pointer. So a count is kept with a copy of what its tensors held, and each call that would reuse
// it compares the two on their device. A GPU's answer comes too late for a second count: that
// call's count is marked as stale, and no later one shares. Most such writes come between forward
// passes, so all is forgotten after a step, a backward pass, a collective on the tensor and a
// graph's replay.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "meter/device_values.h"

namespace tilewave::binding::meter {

// For the values of a count that has arrived.
inline bool is_stale(const Integers& count) { return count.size() > 1 && count[1][0] != 0; }

// All that a count depends on.
class MaskState {
 public:
  // With what the tensors hold. If that is too much to keep a copy of, it matches no state.
  static MaskState of_contents(const std::vector<at::Tensor>& tensors,
                               std::vector<std::int64_t> numbers, std::string text = {});

  // Without that, for tensors that a call has saved for its backward pass.
  MaskState(const std::vector<at::Tensor>& tensors, std::vector<std::int64_t> numbers,
            std::string text = {});

  // The same with a copy of its contents, which later writes leave alone.
  MaskState frozen() const;

  // For a state that was taken before the call, and perhaps before a capture began.
  void add_call(c10::Device device, const std::vector<std::int64_t>& numbers,
                const std::string& text);

  // Empty if it has not been counted.
  DeviceValues find() const;
  void keep(const DeviceValues& count) const;

  bool reads(const c10::StorageImpl* storage) const;

  bool is_for_backward = false;  // No forward call looks for it.

 private:
  bool is_same(const MaskState& other) const;

  // While these live, no other storage gets the address of one.
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages_;
  std::vector<std::int64_t> numbers_;
  std::string text_;
  at::Tensor contents_;
  bool is_live_ = false;  // `contents_` may be a view of the mask.
  bool can_match_ = true;
};

// Several ways to know one mask.
using MaskStates = std::vector<MaskState>;

DeviceValues find_count(const MaskStates& states);
void keep_count(const MaskStates& states, const DeviceValues& count);

// After a stale count, states with contents match none, until the last meter has closed.
void share_by_contents(bool does);

void forget_counts();
void forget_forward_counts();
// Of those that depend on this tensor's storage.
void forget_counts_of(const at::TensorBase& tensor);
void note_backward_pass();

}  // namespace tilewave::binding::meter
