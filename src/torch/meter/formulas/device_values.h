// Reads small integer tensors without waiting for their device.
#pragma once

#include <c10/core/Event.h>

#include <optional>
#include <vector>

#include "meter/entry.h"

namespace tilewave::binding::meter {

class DeviceValues {
 public:
  // Queues copies to pinned memory on the current stream. The tensors are on the CPU or one GPU.
  explicit DeviceValues(const std::vector<at::Tensor>& tensors);

  bool have_arrived() const;

  // Waits until they have.
  Integers read() const;

 private:
  std::vector<at::Tensor> copies_;
  std::optional<c10::Event> arrival_;
};

}  // namespace tilewave::binding::meter
