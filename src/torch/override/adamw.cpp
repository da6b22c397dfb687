#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <atomic>
#include <memory>
#include <utility>

#include "common/boxed_arguments.h"
#include "common/stats.h"
#include "override/adamw_launch.h"
#include "override/overrides.h"
#include "override/switch.h"

namespace tilewave::binding {
namespace {

Counter steps_served("optimizer.served");
Counter steps_handed_back("optimizer.handed_back");
std::atomic<bool> serves_optimizer = true;

void set_serves_optimizer(bool serves) { serves_optimizer = serves; }

// Strict mode refuses nothing here: for what is handed back, PyTorch's kernel is the intended one.
class AdamWOverride final : public c10::OperatorKernel {
 public:
  explicit AdamWOverride(c10::SafeKernelFunction stock) : stock_(std::move(stock)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (serves_optimizer && is_enabled_now()) {
      if (try_adamw(Arguments(op.schema(), *stack))) {
        steps_served.add();
        torch::jit::drop(*stack, op.schema().arguments().size());
        return;
      }
      steps_handed_back.add();
    }
    stock_.callBoxed(op, keys, stack);
  }

 private:
  c10::SafeKernelFunction stock_;
};

}  // namespace

void override_adamw(torch::Library& aten) {
  constexpr c10::DispatchKey kKey = c10::DispatchKey::CUDA;
  for (const char* overload : {"", "tensor_lr"}) {
    const c10::OperatorHandle op =
        c10::Dispatcher::singleton().findSchemaOrThrow("aten::_fused_adamw_", overload);
    if (!op.hasComputedKernelForDispatchKey(kKey)) return;  // A torch without CUDA.
    auto kernel = std::make_unique<AdamWOverride>(op.getComputedKernelForDispatchKey(kKey));
    aten.impl(c10::toString(op.operator_name()).c_str(), kKey,
              torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  }
}

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def("_set_serves_optimizer", &set_serves_optimizer);
}

}  // namespace tilewave::binding
