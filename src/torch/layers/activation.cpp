// tilewave::_activation: f(x), or f(x) * up. With `gate_half`, the last dimension of x holds both,
// and that half of it goes to f.
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>

#include "layers/layer_op.h"

namespace tilewave::binding {
namespace {

using GateHalf = std::optional<std::int64_t>;

// What goes to f, and what multiplies the result.
Tensors gate_and_up(const at::Tensor& x, const at::Tensor& up, GateHalf gate_half) {
  if (!gate_half) return {x, up};
  TORCH_CHECK_VALUE(x.size(-1) % 2 == 0 && !up.defined(),
                    "activation: gate_half needs an even width and no up, but x has sizes ",
                    x.sizes());
  const std::int64_t width = x.size(-1) / 2;
  return {x.narrow(-1, *gate_half * width, width), x.narrow(-1, (1 - *gate_half) * width, width)};
}

at::Tensor activation_definition(const Tensors& operands, Activation kind, at::ScalarType dtype) {
  at::Tensor x = operands[0].to(at::kFloat);
  if (kind == Activation::kSilu) {
    x = at::silu(x);
  } else if (kind == Activation::kGeluSigmoid) {
    x = x * (x * 1.702).sigmoid();
  } else {
    x = at::gelu(x, kind == Activation::kGelu ? "none" : "tanh");
  }
  return operands[1].defined() ? (x.to(dtype) * operands[1]).to(dtype) : x.to(dtype);
}

at::Tensor activation_kernel(const at::Tensor& x, const OptionalTensor& up, GateHalf gate_half,
                             std::int64_t kind, at::ScalarType dtype) {
  const auto activation = static_cast<Activation>(kind);
  const Tensors operands =
      gate_and_up(with_rows(x), with_rows(up.value_or(at::Tensor())), gate_half);
  if (!serves_forward(x)) return activation_definition(operands, activation, dtype);
  at::Tensor out = result_like(operands[0], dtype);
  const Launch launch("activation", x);
  const ActivationForward call{.x = launch.view("x", operands[0]),
                               .up = optional_view(launch, "up", operands[1]),
                               .out = launch.view("out", out)};
  call_core([&] { activation_forward(call, activation, launch.stream()); });
  return out;
}

Tensors activation_gradients(const Tensors& inputs, GateHalf gate_half, const at::Tensor& grad,
                             Activation kind) {
  const at::Tensor x = with_rows(inputs[0]), up = with_rows(inputs[1]), dy = with_rows(grad);
  Tensors grads = {result_like(x, x.scalar_type()),
                   up.defined() ? result_like(up, up.scalar_type()) : up};
  const Tensors operands = gate_and_up(x, up, gate_half);
  const Tensors results = gate_and_up(grads[0], grads[1], gate_half);
  const Launch launch("activation", x);
  const ActivationBackward call{.x = launch.view("x", operands[0]),
                                .up = optional_view(launch, "up", operands[1]),
                                .grad_out = launch.view("grad_out", dy),
                                .grad_x = launch.view("grad_x", results[0]),
                                .grad_up = optional_view(launch, "grad_up", results[1])};
  call_core([&] { activation_backward(call, kind, launch.stream()); });
  return grads;
}

struct Activate : torch::autograd::Function<Activate> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const OptionalTensor& up,
                            GateHalf gate_half, std::int64_t kind, at::ScalarType dtype) {
    static const auto op = find_op<activation_kernel>("tilewave::_activation");
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    context->save_for_backward({x, up.value_or(at::Tensor())});
    context->saved_data["gate_half"] = gate_half;
    context->saved_data["kind"] = kind;
    return op.call(x, up, gate_half, kind, dtype);
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    const auto gate_half = context->saved_data["gate_half"].toOptional<std::int64_t>();
    const auto kind = static_cast<Activation>(context->saved_data["kind"].toInt());
    const auto definition = [&](const Tensors& inputs) {
      return activation_definition(gate_and_up(inputs[0], inputs[1], gate_half), kind,
                                   grads[0].scalar_type());
    };
    const Tensors inputs = context->get_saved_variables();
    Tensors results = serves_backward(grads[0])
                          ? activation_gradients(inputs, gate_half, grads[0], kind)
                          : gradients_of(definition, inputs, grads[0]);
    results.resize(5);
    return results;
  }
};

at::Tensor activation_with_gradient(const at::Tensor& x, const OptionalTensor& up,
                                    GateHalf gate_half, std::int64_t kind, at::ScalarType dtype) {
  return Activate::apply(x, up, gate_half, kind, dtype);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  define_layer<activation_kernel, activation_with_gradient>(
      library, "_activation",
      "(Tensor x, Tensor? up, int? gate_half, int kind, ScalarType dtype) -> Tensor");
}

}  // namespace tilewave::binding
