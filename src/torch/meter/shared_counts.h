// Remembers the counts of the latest masks, so that one which all layers share is counted once.
//
// A tensor's version tells of most changes, aliases.h of those through `data`, and counter.h of
// those by collectives. Others, as by a kernel that is no operator, come between forward passes, so
// all is forgotten after a step, a backward pass and a graph's replay.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "meter/device_values.h"

namespace tilewave::binding::meter {

// All that a count depends on.
class MaskState {
 public:
  MaskState(const std::vector<at::Tensor>& tensors, std::vector<std::int64_t> numbers,
            std::string text = {});

  // For a state that was taken before the call, and perhaps before a capture began.
  void add_call(c10::Device device, const std::vector<std::int64_t>& numbers,
                const std::string& text);

  // Empty if it has not been counted.
  DeviceValues find() const;
  void keep(const DeviceValues& count) const;

  bool has_aliases() const { return has_aliases_; }
  bool reads(const c10::StorageImpl* storage) const;

  bool is_for_backward = false;  // No forward call looks for it.

 private:
  bool is_same(const MaskState& other) const;

  // While these live, no other storage gets the address of one.
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages_;
  std::vector<std::int64_t> numbers_;
  std::string text_;
  bool has_versions_ = true;
  bool has_aliases_ = false;
};

// Several ways to know one mask.
using MaskStates = std::vector<MaskState>;

DeviceValues find_count(const MaskStates& states);
// Not under a state whose tensors could be written through an alias.
void keep_count(const MaskStates& states, const DeviceValues& count);

void forget_counts();
void forget_forward_counts();
// Of those that depend on this tensor's storage.
void forget_counts_of(const at::TensorBase& tensor);
void note_backward_pass();

}  // namespace tilewave::binding::meter
