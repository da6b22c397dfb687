// Under autocast our operators run in the low-precision dtype, as PyTorch's own do.
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <cstddef>

namespace tilewave::binding {
namespace {

template <c10::DeviceType kDevice>
void cast_and_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(
      at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  const at::ScalarType dtype = at::autocast::get_autocast_dtype(kDevice);
  const auto& arguments = op.schema().arguments();
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    c10::IValue& value = torch::jit::peek(*stack, index, arguments.size());
    if (value.isTensor() && arguments[index].name() != "sinks") {
      value = at::autocast::cached_cast(dtype, value.toTensor(), kDevice);
    }
  }
  op.callBoxed(stack);
}

template <c10::DeviceType kDevice>
void register_autocast(torch::Library& library) {
  for (const char* name : {"attend", "attention", "gemm", "scaled_dot_product_attention"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&cast_and_call<kDevice>>());
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(tilewave, AutocastCUDA, library) { register_autocast<at::kCUDA>(library); }
TORCH_LIBRARY_IMPL(tilewave, AutocastCPU, library) { register_autocast<at::kCPU>(library); }

}  // namespace tilewave::binding
