// tilewave::_norm: RMSNorm and LayerNorm over the last dimension. If it `copies`, its second result
// is a copy of x, which it saves in place of x.
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <tuple>

#include "layers/layer_op.h"

namespace tilewave::binding {
namespace {

using OutAndCopy = std::tuple<at::Tensor, at::Tensor>;

NormOptions norm_options(double eps, bool subtracts_mean, double offset, bool rounds = false) {
  return {.eps = static_cast<float>(eps),
          .subtracts_mean = subtracts_mean,
          .weight_offset = static_cast<float>(offset),
          .rounds_normed = rounds};
}

// `inputs` are x, the weight and the bias.
at::Tensor norm_definition(const Tensors& inputs, const NormOptions& options,
                           at::ScalarType dtype) {
  at::Tensor x = inputs[0].to(at::kFloat);
  if (options.subtracts_mean) x = x - x.mean(-1, true);
  x = x * (x.square().mean(-1, true) + options.eps).rsqrt();
  if (options.rounds_normed) x = x.to(inputs[0].scalar_type()).to(at::kFloat);
  if (inputs[1].defined()) x = x * (inputs[1].to(at::kFloat) + options.weight_offset);
  return (inputs[2].defined() ? x + inputs[2] : x).to(dtype);
}

OutAndCopy norm_kernel(const at::Tensor& x, const OptionalTensor& weight,
                       const OptionalTensor& bias, double eps, bool subtracts_mean, double offset,
                       bool rounds, at::ScalarType dtype, bool contiguous, bool copies) {
  const NormOptions options = norm_options(eps, subtracts_mean, offset, rounds);
  const Tensors inputs = {with_rows(x), with_rows(weight.value_or(at::Tensor())),
                          with_rows(bias.value_or(at::Tensor()))};
  const at::Tensor out = result_like(x, dtype, contiguous);
  const at::Tensor copy = copies ? result_like(x, x.scalar_type()) : at::Tensor();
  if (!serves_forward(x)) {
    return {out.copy_(norm_definition(inputs, options, dtype)), copies ? copy.copy_(x) : copy};
  }
  const Launch launch("norm", x);
  const NormForward call{.x = launch.view("x", inputs[0]),
                         .out = launch.view("out", out),
                         .weight = optional_view(launch, "weight", inputs[1]),
                         .bias = optional_view(launch, "bias", inputs[2]),
                         .residual = {},
                         .sum = optional_view(launch, "copy", copy)};
  call_core([&] { norm_forward(call, options, launch.stream()); });
  return {out, copy};
}

Tensors norm_gradients(const Tensors& inputs, const at::Tensor& grad, const NormOptions& options) {
  const at::Tensor x = with_rows(inputs[0]), weight = with_rows(inputs[1]), dy = with_rows(grad);
  const auto if_wanted = [](const at::Tensor& input) {
    const bool is_wanted = input.defined() && input.requires_grad();
    return is_wanted ? result_like(input, input.scalar_type()) : at::Tensor();
  };
  Tensors grads = {result_like(x, x.scalar_type()), if_wanted(inputs[1]), if_wanted(inputs[2])};
  Launch launch("norm", x);
  const NormBackward call{.x = launch.view("x", x),
                          .weight = optional_view(launch, "weight", weight),
                          .grad_out = launch.view("grad_out", dy),
                          .grad_x = launch.view("grad_x", grads[0]),
                          .grad_weight = optional_view(launch, "grad_weight", grads[1]),
                          .grad_bias = optional_view(launch, "grad_bias", grads[2]),
                          .grad_sum = {}};
  call_core([&] {
    const Workspace workspace = launch.workspace(norm_backward_workspace_bytes(call, options));
    norm_backward(call, options, workspace, launch.stream());
  });
  return grads;
}

struct Norm : torch::autograd::Function<Norm> {
  static Tensors forward(AutogradContext* context, const at::Tensor& x,
                         const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                         bool subtracts_mean, double offset, bool rounds, at::ScalarType dtype,
                         bool contiguous, bool copies, at::Tensor* saved_copy) {
    static const auto op = find_op<norm_kernel>("tilewave::_norm");
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [out, copy] =
        op.call(x, weight, bias, eps, subtracts_mean, offset, rounds, dtype, contiguous, copies);
    *saved_copy = copy;
    context->save_for_backward({copies ? copy : x, weight.value_or(at::Tensor())});
    if (bias && bias->requires_grad()) context->saved_data["bias"] = bias->scalar_type();
    context->set_materialize_grads(false);
    context->saved_data["eps"] = eps;
    context->saved_data["centers"] = subtracts_mean;
    context->saved_data["offset"] = offset;
    return with_copy({out}, copy);
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    auto& data = context->saved_data;
    const NormOptions options =
        norm_options(data["eps"].toDouble(), data["centers"].toBool(), data["offset"].toDouble());
    const auto definition = [&](const Tensors& inputs) {
      return norm_definition(inputs, options, grads[0].scalar_type());
    };
    Tensors results;
    if (grads[0].defined()) {
      Tensors inputs = context->get_saved_variables();
      // No gradient depends on the values of the bias.
      at::Tensor& bias = inputs.emplace_back();
      if (const auto dtype = data.find("bias"); dtype != data.end()) {
        const at::TensorOptions like = inputs[0].options().dtype(dtype->second.toScalarType());
        bias = at::empty(inputs[0].size(-1), like).requires_grad_();
      }
      results = serves_backward(grads[0]) ? norm_gradients(inputs, grads[0], options)
                                          : gradients_of(definition, inputs, grads[0]);
    }
    results.resize(11);
    results[0] = sum_of_defined(results[0], copy_in(grads, 1));
    return results;
  }
};

OutAndCopy norm_with_gradient(const at::Tensor& x, const OptionalTensor& weight,
                              const OptionalTensor& bias, double eps, bool subtracts_mean,
                              double offset, bool rounds, at::ScalarType dtype, bool contiguous,
                              bool copies) {
  copies = copies && torch::autograd::compute_requires_grad(x, weight, bias);
  at::Tensor copy;
  const Tensors results = apply_saving({&copy}, [&] {
    return Norm::apply(x, weight, bias, eps, subtracts_mean, offset, rounds, dtype, contiguous,
                       copies, &copy);
  });
  return {results[0], copy_in(results, 1)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  define_layer<norm_kernel, norm_with_gradient>(
      library, "_norm",
      "(Tensor x, Tensor? weight, Tensor? bias, float eps, bool subtracts_mean, float offset, "
      "bool rounds, ScalarType dtype, bool contiguous, bool copies=False) -> (Tensor, Tensor)");
}

}  // namespace tilewave::binding
