// Remembers the counts of the latest masks, so that one which all layers share is counted once.
//
// A tensor's version tells of most changes. Others, as by a kernel that is no operator, come
// between forward passes, so all is forgotten after a step, a backward pass and a graph's replay.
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

  // Empty if it has not been counted.
  DeviceValues find() const;
  void keep(const DeviceValues& count) const;

 private:
  bool is_same(const MaskState& other) const;

  // While these live, no other storage gets the address of one.
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages_;
  std::vector<std::int64_t> numbers_;
  std::string text_;
  bool has_versions_ = true;
};

void forget_counts();
void note_backward_pass();

}  // namespace tilewave::binding::meter
