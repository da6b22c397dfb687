#include "common/autocast.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>

namespace tilewave::binding {
namespace {

class CastAndCall final : public c10::OperatorKernel {
 public:
  CastAndCall(c10::DeviceType device, std::vector<std::string> kept)
      : device_(device), kept_(std::move(kept)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(
        at::autocast::get_autocast_dispatch_key_from_device_type(device_));
    const at::ScalarType dtype = at::autocast::get_autocast_dtype(device_);
    const auto& arguments = op.schema().arguments();
    for (std::size_t index = 0; index < arguments.size(); ++index) {
      c10::IValue& value = torch::jit::peek(*stack, index, arguments.size());
      if (value.isTensor() && std::ranges::count(kept_, arguments[index].name()) == 0) {
        value = at::autocast::cached_cast(dtype, value.toTensor(), device_);
      }
    }
    op.callBoxed(stack);
  }

 private:
  c10::DeviceType device_;
  std::vector<std::string> kept_;
};

}  // namespace

void cast_under_autocast(torch::Library& library, const char* op,
                         const std::vector<std::string>& kept) {
  for (const c10::DeviceType device : {at::kCUDA, at::kCPU}) {
    library.impl(
        op, at::autocast::get_autocast_dispatch_key_from_device_type(device),
        torch::CppFunction::makeFromBoxedFunctor(std::make_unique<CastAndCall>(device, kept)));
  }
}

}  // namespace tilewave::binding
