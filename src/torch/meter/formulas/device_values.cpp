#include "meter/formulas/device_values.h"

#include <cstdint>

#include "meter/streams.h"

namespace tilewave::binding::meter {
namespace {

template <typename Element>
std::vector<std::int64_t> elements_of(const at::Tensor& tensor) {
  const Element* first = tensor.const_data_ptr<Element>();
  return {first, first + tensor.numel()};
}

}  // namespace

DeviceValues::DeviceValues(const std::vector<at::Tensor>& tensors) {
  std::optional<c10::Device> gpu;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined()) {
      copies_.emplace_back();
      continue;
    }
    if (tensor.is_cuda()) gpu = tensor.device();
    copies_.push_back(tensor.to(c10::kCPU, tensor.scalar_type(), /*non_blocking=*/true,
                                /*copy=*/true, c10::MemoryFormat::Contiguous));
  }
  if (gpu) arrival_.emplace(c10::kCUDA).record(current_stream(*gpu));
}

bool DeviceValues::have_arrived() const { return !arrival_ || arrival_->query(); }

Integers DeviceValues::read() const {
  if (arrival_) arrival_->synchronize();
  Integers values;
  for (const at::Tensor& copy : copies_) {
    if (!copy.defined()) {
      values.emplace_back();
    } else if (copy.scalar_type() == at::kInt) {
      values.push_back(elements_of<std::int32_t>(copy));
    } else {
      values.push_back(elements_of<std::int64_t>(copy));
    }
  }
  return values;
}

}  // namespace tilewave::binding::meter
