// Which calls are served, and why the others are not.
#include "attention/call.h"
#include "attention/check/kernel_limits.h"

namespace tilewave::binding {

std::optional<std::string> why_not_served(const Call& call) {
  const at::Tensor& q = call.query;
  if (!q.is_cuda()) return "device " + c10::DeviceTypeName(q.device().type(), /*lower_case=*/true);
  return why_kernels_refuse(call);
}

std::optional<std::string> why_no_derivative(const at::Tensor& input) {
  constexpr c10::DispatchKeySet kTransforms(
      {c10::DispatchKey::FuncTorchGradWrapper, c10::DispatchKey::FuncTorchBatched});
  if (input.key_set().has_any(kTransforms)) return "torch.func transform";
  if (input._fw_grad(/*level=*/0).defined()) return "forward-mode gradient";
  return std::nullopt;
}

std::optional<std::string> why_not_own_op(const Call& call) {
  std::optional<std::string> reason = why_not_served(call);
  call.any_tensor([&](const at::Tensor& input) {
    if (!reason) reason = why_no_derivative(input);
    return reason.has_value();
  });
  return reason;
}

}  // namespace tilewave::binding
