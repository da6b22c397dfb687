// Puts a kernel of ours in front of the CUDA kernel of one of PyTorch's operators.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>
#include <torch/library.h>

#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "attention/counts.h"
#include "common/boxed_arguments.h"
#include "override/switch.h"

namespace tilewave::binding {

// An `OpCall` is made from the pass, the arguments and the options. It has why_handed_back() and,
// unless that always gives a reason, run(), which returns the operator's results.
template <typename OpCall, typename... Options>
class Override final : public c10::OperatorKernel {
 public:
  Override(c10::SafeKernelFunction stock, Pass pass, Options... options)
      : stock_(std::move(stock)), pass_(pass), options_(options...) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (is_enabled() && served(op.schema(), *stack)) return;
    const HandBackScope scope;
    stock_.callBoxed(op, keys, stack);
  }

 private:
  bool served(const c10::FunctionSchema& schema, Stack& stack) const {
    const OpCall call = std::apply(
        [&](Options... options) { return OpCall(pass_, Arguments(schema, stack), options...); },
        options_);
    if (const Problem reason = call.why_handed_back()) {
      count_handed_back(pass_, *reason, /*on_cuda=*/true);
      return false;
    }
    if constexpr (requires { call.run(); }) {
      const Stack results = call.run();
      torch::jit::drop(stack, schema.arguments().size());
      stack.insert(stack.end(), results.begin(), results.end());
    }
    return true;
  }

  c10::SafeKernelFunction stock_;
  Pass pass_;
  std::tuple<Options...> options_;
};

template <typename OpCall, typename... Options>
void override_op(torch::Library& aten, const std::string& name, Pass pass, Options... options) {
  constexpr c10::DispatchKey kKey = c10::DispatchKey::CUDA;
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
  if (!op.hasComputedKernelForDispatchKey(kKey)) return;  // A torch without CUDA.
  auto kernel = std::make_unique<Override<OpCall, Options...>>(
      op.getComputedKernelForDispatchKey(kKey), pass, options...);
  aten.impl(name.c_str(), kKey, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
}

}  // namespace tilewave::binding
