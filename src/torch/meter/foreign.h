// Work that no operator shows, of which Python tells: FlexAttention, and other libraries' kernels.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <string>
#include <vector>

#include "meter/device_values.h"
#include "meter/shared_counts.h"

namespace tilewave::binding::meter {

void record_foreign_call(const std::string& name, bool on_gpu);

// `operand` gives the device and the dtype.
void record_foreign_products(const std::string& name, const at::Tensor& operand,
                             std::int64_t useful, std::int64_t executed);

// The pairs that a block mask lets through, in all heads.
class BlockMaskPairs final : public torch::CustomClassHolder {
 public:
  // The count is shared among calls with the same `text` that have the same `tensors`, if any, or
  // are forward calls whose masks have one name.
  BlockMaskPairs(const std::vector<at::Tensor>& tensors, std::string text, const at::Tensor& q,
                 bool is_backward);

  bool is_wanted(const at::Tensor& q) const;

  // Without this, all pairs count, as an upper bound.
  void set(const at::Tensor& count);

  // For one pass over [batch, heads, length, dim]. Without `is_masked` every pair is visible.
  void record(const std::vector<at::Tensor>& inputs, bool is_backward, bool is_masked,
              bool skips_hidden) const;

 private:
  MaskStates states_;
  DeviceValues count_;
};

}  // namespace tilewave::binding::meter
