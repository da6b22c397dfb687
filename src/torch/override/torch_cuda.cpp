#include "override/torch_cuda.h"

#include <ATen/EmptyTensor.h>
#include <ATen/SDPBackend.h>
#include <ATen/cuda/EmptyTensor.h>
#include <ATen/native/transformers/cuda/sdp_utils.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

#include <cstdint>

namespace tilewave::binding {

at::Tensor empty_unfilled(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                          const at::TensorOptions& options) {
  // PyTorch's function asks CUDA for the device three times, which takes a quarter of its time.
  if (options.device_index() != c10::cuda::current_device()) {
    return at::detail::empty_strided_cuda(sizes, strides, options);
  }
  return at::detail::empty_strided_generic(sizes, strides, c10::cuda::CUDACachingAllocator::get(),
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                           options.dtype().toScalarType());
}

bool fused_backends_refuse(const Call& call) {
  const sdp::sdp_params params{.query = call.q,
                               .key = call.k,
                               .value = call.v,
                               .attn_mask = if_defined(call.mask),
                               .dropout = call.dropout_p,
                               .is_causal = call.causal,
                               .enable_gqa = call.enable_gqa};
  // In PyTorch's order on Hopper, since each question may put guards on symbolic sizes.
  return !sdp::can_use_cudnn_attention(params, /*debug=*/false) &&
         !sdp::can_use_flash_attention(params, /*debug=*/false) &&
         !sdp::can_use_mem_efficient_attention(params, /*debug=*/false);
}

bool chooses_math_backend(const Call& call) {
  return call.pass_to(at::native::_fused_sdp_choice_cuda) ==
         static_cast<std::int64_t>(at::SDPBackend::math);
}

}  // namespace tilewave::binding
