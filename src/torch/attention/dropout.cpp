#include "attention/dropout.h"

#include <ATen/cuda/CUDAGeneratorImpl.h>

#include <cstdint>
#include <mutex>

namespace tilewave::binding {
namespace {

at::PhiloxCudaState reserve_one_counter(at::Device device) {
  constexpr std::uint64_t kNumbersPerCounter = 4;
  at::Generator generator = at::cuda::detail::getDefaultCUDAGenerator(device.index());
  const std::scoped_lock lock(generator.mutex());
  return generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(kNumbersPerCounter);
}

}  // namespace

Dropout draw_dropout(double probability, at::Device device) {
  const at::PhiloxCudaState philox = reserve_one_counter(device);
  Dropout dropout{.probability = static_cast<float>(probability)};
  if (philox.captured_) {
    // PyTorch rewrites these two before each replay of the graph.
    dropout.device_seed = reinterpret_cast<const std::uint64_t*>(philox.seed_.ptr);
    dropout.device_offset = reinterpret_cast<const std::uint64_t*>(philox.offset_.ptr);
    dropout.offset = philox.offset_intragraph_;
  } else {
    dropout.seed = philox.seed_.val;
    dropout.offset = philox.offset_.val;
  }
  return dropout;
}

Dropout repeat_dropout(double probability, const at::Tensor& state, at::Device device) {
  TORCH_CHECK_VALUE(state.defined() && state.scalar_type() == at::kLong &&
                        state.device() == device && state.dim() == 1 && state.size(0) >= 2,
                    "attention: with dropout, state must be the int64 vector on ", device,
                    " that the forward pass returned");
  const auto* words = static_cast<const std::uint64_t*>(state.const_data_ptr());
  return {.probability = static_cast<float>(probability),
          .device_seed = words,
          .device_offset = words + state.stride(0)};
}

}  // namespace tilewave::binding
