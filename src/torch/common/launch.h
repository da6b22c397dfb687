// What any operator needs for one call of the core. Only a build with the kernels includes this.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <cstddef>
#include <utility>

#include "common/core_errors.h"
#include "common/stats.h"
#include "common/views.h"

namespace tilewave::binding {

// Makes the device of a tensor current, turns the call's tensors into views, and owns its copies
// and workspace. They may be freed as soon as the work is queued: the allocator reuses a block only
// on the same stream.
class Launch {
 public:
  Launch(const char* operation, const at::Tensor& first)
      : operation_(operation), device_(first.device()), guard_(device_) {}

  cudaStream_t stream() const { return c10::cuda::getCurrentCUDAStream(device_.index()); }

  TensorView view(const char* name, const at::Tensor& tensor) const {
    TORCH_CHECK_VALUE(tensor.device() == device_, operation_, ": ", name, " is on ",
                      tensor.device(), ", but must be on ", device_);
    return view_of(operation_, name, tensor);
  }

  const at::Tensor& keep(at::Tensor copy) { return copies_.emplace_back(std::move(copy)); }

  // The elements of an input that the core takes as a contiguous array, or null if it is undefined.
  template <typename Element>
  const Element* array(const char* name, const at::Tensor& tensor, c10::IntArrayRef sizes) {
    if (!tensor.defined()) return nullptr;
    constexpr at::ScalarType kType = c10::CppTypeToScalarType<Element>::value;
    TORCH_CHECK_VALUE(
        tensor.scalar_type() == kType && tensor.device() == device_ && tensor.sizes() == sizes,
        operation_, ": ", name, " is ", dtype_name(tensor), tensor.sizes(), " on ", tensor.device(),
        ", but must be ", c10::getDtypeNames(kType).first, sizes, " on ", device_);
    if (tensor.is_contiguous()) return tensor.const_data_ptr<Element>();
    copies_made.add();
    return keep(tensor.contiguous()).const_data_ptr<Element>();
  }

  // Not a tensor, which deterministic mode would spend a kernel on filling.
  Workspace workspace(std::size_t bytes) {
    if (bytes != 0) workspace_ = c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
    return {.data = workspace_.get(), .bytes = bytes};
  }

 private:
  const char* operation_;
  at::Device device_;
  c10::cuda::CUDAGuard guard_;
  c10::DataPtr workspace_;
  Tensors copies_;
};

}  // namespace tilewave::binding
