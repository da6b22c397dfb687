// tilewave::_cross_entropy, of [rows, vocabulary] logits. It gives a float32 loss, and what its
// backward pass needs. `reduction` is a Reduction of the core.
#include <ATen/core/Reduction.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/empty.h>

#include <array>
#include <tuple>

#include "layers/layer_op.h"

namespace tilewave::binding {
namespace {

using LossAndSaved = std::tuple<at::Tensor, at::Tensor>;

CrossEntropyOptions loss_options(std::int64_t reduction, std::int64_t ignore_index) {
  return {.reduction = static_cast<Reduction>(reduction), .ignore_index = ignore_index};
}

at::Tensor loss_definition(const at::Tensor& logits, const at::Tensor& labels,
                           const CrossEntropyOptions& options) {
  constexpr std::array kReductions = {at::Reduction::None, at::Reduction::Sum, at::Reduction::Mean};
  return at::cross_entropy_loss(logits.to(at::kFloat), labels, {},
                                kReductions.at(static_cast<int>(options.reduction)),
                                options.ignore_index);
}

CrossEntropy loss_call(Launch& launch, const at::Tensor& logits, const at::Tensor& labels,
                       const at::Tensor& saved) {
  const std::int64_t rows = logits.size(0);
  return {.logits = launch.view("logits", launch.keep(with_rows(logits))),
          .labels = launch.array<std::int64_t>("labels", labels, {rows}),
          // Only the forward pass writes to it, when it is new.
          .saved = const_cast<float*>(
              launch.array<float>("saved", saved, {cross_entropy_saved_floats(rows)}))};
}

LossAndSaved loss_kernel(const at::Tensor& logits, const at::Tensor& labels, std::int64_t reduction,
                         std::int64_t ignore_index) {
  TORCH_CHECK_VALUE(logits.dim() == 2, "cross_entropy: logits has sizes ", logits.sizes(),
                    ", but must be [rows, vocabulary]");
  const CrossEntropyOptions options = loss_options(reduction, ignore_index);
  const at::TensorOptions floats = logits.options().dtype(at::kFloat);
  const std::int64_t rows = logits.size(0);
  const at::Tensor saved = at::empty({cross_entropy_saved_floats(rows)}, floats);
  if (!serves_forward(logits)) return {loss_definition(logits, labels, options), saved};
  const at::Tensor loss =
      options.reduction == Reduction::kNone ? at::empty({rows}, floats) : at::empty({}, floats);
  Launch launch("cross_entropy", logits);
  const CrossEntropy call = loss_call(launch, logits, labels, saved);
  call_core([&] {
    cross_entropy_forward(call, loss.mutable_data_ptr<float>(), options, launch.stream());
  });
  return {loss, saved};
}

// Its rows start on multiples of 16 bytes, which the products of the head's backward pass need.
at::Tensor loss_gradient(const Tensors& saved, const at::Tensor& grad,
                         const CrossEntropyOptions& options) {
  const at::Tensor& logits = saved[0];
  const std::int64_t width = logits.size(1);
  at::Tensor result =
      at::empty({logits.size(0), padded_dim(width)}, logits.options()).narrow(1, 0, width);
  const at::Tensor grad_loss = grad.contiguous();
  Launch launch("cross_entropy", logits);
  const CrossEntropy call = loss_call(launch, logits, saved[1], saved[2]);
  call_core([&] {
    cross_entropy_backward(call, launch.array<float>("grad_loss", grad_loss, grad.sizes()),
                           launch.view("grad_logits", result), options, launch.stream());
  });
  return result;
}

struct Loss : torch::autograd::Function<Loss> {
  static Tensors forward(AutogradContext* context, const at::Tensor& logits,
                         const at::Tensor& labels, std::int64_t reduction,
                         std::int64_t ignore_index) {
    static const auto op = find_op<loss_kernel>("tilewave::_cross_entropy");
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [loss, saved] = op.call(logits, labels, reduction, ignore_index);
    context->save_for_backward({logits, labels, saved});
    context->mark_non_differentiable({saved});
    context->set_materialize_grads(false);
    context->saved_data["reduction"] = reduction;
    context->saved_data["ignore"] = ignore_index;
    return {loss, saved};
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    Tensors results(4);
    if (!grads[0].defined()) return results;
    auto& data = context->saved_data;
    const auto options = loss_options(data["reduction"].toInt(), data["ignore"].toInt());
    const Tensors saved = context->get_saved_variables();
    const auto definition = [&](const Tensors& inputs) {
      return loss_definition(inputs[0], saved[1], options);
    };
    results[0] = serves_backward(grads[0]) ? loss_gradient(saved, grads[0], options)
                                           : gradients_of(definition, {saved[0]}, grads[0])[0];
    return results;
  }
};

LossAndSaved loss_with_gradient(const at::Tensor& logits, const at::Tensor& labels,
                                std::int64_t reduction, std::int64_t ignore_index) {
  const Tensors results = Loss::apply(logits, labels, reduction, ignore_index);
  return {results[0], results[1]};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  define_layer<loss_kernel, loss_with_gradient>(
      library, "_cross_entropy",
      "(Tensor logits, Tensor labels, int reduction, int ignore_index) -> (Tensor, Tensor)");
}

}  // namespace tilewave::binding
