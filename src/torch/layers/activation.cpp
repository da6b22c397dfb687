// tilewave::_activation, and ActivationForm.
#include "layers/activation.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>

namespace tilewave::binding {
namespace {

using GateHalf = std::optional<std::int64_t>;

at::Tensor activation_kernel(const at::Tensor& x, const OptionalTensor& up, GateHalf gate_half,
                             std::int64_t kind, at::ScalarType dtype) {
  const ActivationForm form{gate_half, static_cast<Activation>(kind)};
  at::Tensor out = form.result({x, up.value_or(at::Tensor())}, dtype);
  serves_forward(x);
  return out;
}

struct Activate : torch::autograd::Function<Activate> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const OptionalTensor& up,
                            GateHalf gate_half, std::int64_t kind, at::ScalarType dtype) {
    static const auto op = find_op<activation_kernel>("tilewave::_activation");
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    context->set_materialize_grads(false);
    context->save_for_backward({x, up.value_or(at::Tensor())});
    ActivationForm{gate_half, static_cast<Activation>(kind)}.save(context);
    return op.call(x, up, gate_half, kind, dtype);
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    if (!grads[0].defined()) return Tensors(5);
    const ActivationForm form = ActivationForm::saved_in(context);
    const auto definition = [&](const Tensors& inputs) {
      return form.definition(inputs, grads[0].scalar_type());
    };
    const Tensors inputs = context->get_saved_variables();
    Tensors results = serves_backward(grads[0]) ? form.gradients(inputs, grads[0])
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

void ActivationForm::save(AutogradContext* context) const {
  context->saved_data["gate_half"] = gate_half;
  context->saved_data["kind"] = static_cast<std::int64_t>(kind);
}

ActivationForm ActivationForm::saved_in(AutogradContext* context) {
  return {.gate_half = context->saved_data["gate_half"].toOptional<std::int64_t>(),
          .kind = static_cast<Activation>(context->saved_data["kind"].toInt())};
}

Tensors ActivationForm::gate_and_up(const Tensors& inputs) const {
  const at::Tensor& x = inputs[0];
  if (!gate_half || !x.defined()) return {x, inputs[1]};
  TORCH_CHECK_VALUE(x.size(-1) % 2 == 0 && !inputs[1].defined(),
                    "activation: gate_half needs an even width and no up, but x has sizes ",
                    x.sizes());
  const std::int64_t width = x.size(-1) / 2;
  return {x.narrow(-1, *gate_half * width, width), x.narrow(-1, (1 - *gate_half) * width, width)};
}

at::Tensor ActivationForm::definition(const Tensors& inputs, at::ScalarType dtype) const {
  const Tensors operands = gate_and_up(inputs);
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

at::Tensor ActivationForm::result(const Tensors& inputs, at::ScalarType dtype) const {
  const at::Tensor x = with_rows(inputs[0]), up = with_rows(inputs[1]);
  if (!has_layer_kernels(x)) return definition({x, up}, dtype);
  const Tensors operands = gate_and_up({x, up});
  at::Tensor out = result_like(operands[0], dtype);
  const Launch launch("activation", x);
  const ActivationForward call{.x = launch.view("x", operands[0]),
                               .up = optional_view(launch, "up", operands[1]),
                               .out = launch.view("out", out)};
  call_core([&] { activation_forward(call, kind, launch.stream()); });
  return out;
}

Tensors ActivationForm::gradients(const Tensors& inputs, const at::Tensor& grad,
                                  const at::Tensor& out) const {
  const at::Tensor x = with_rows(inputs[0]), up = with_rows(inputs[1]), dy = with_rows(grad);
  Tensors grads = {result_like(x, x.scalar_type()),
                   up.defined() ? result_like(up, up.scalar_type()) : up};
  const Tensors operands = gate_and_up({x, up});
  const Tensors results = gate_and_up(grads);
  const Launch launch("activation", x);
  const ActivationBackward call{.x = launch.view("x", operands[0]),
                                .up = optional_view(launch, "up", operands[1]),
                                .grad_out = launch.view("grad_out", dy),
                                .grad_x = launch.view("grad_x", results[0]),
                                .grad_up = optional_view(launch, "grad_up", results[1]),
                                .out = optional_view(launch, "out", out)};
  call_core([&] { activation_backward(call, kind, launch.stream()); });
  return grads;
}

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  define_layer<activation_kernel, activation_with_gradient>(
      library, "_activation",
      "(Tensor x, Tensor? up, int? gate_half, int kind, ScalarType dtype) -> Tensor");
}

}  // namespace tilewave::binding
