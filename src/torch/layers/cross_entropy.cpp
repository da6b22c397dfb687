// tilewave::_cross_entropy, of [rows, vocabulary] logits. It gives a float32 loss, the rows'
// statistics and, if it `copies`, a copy of the logits, which it saves in their place. `reduction`
// is a Reduction of the core.
//
// tilewave::_cross_entropy_in_place is both passes at once, for tilewave.linear_cross_entropy().
#include <ATen/SavedTensorHooks.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <torch/csrc/autograd/graph_task.h>

#include <array>
#include <tuple>

#include "layers/layer_op.h"

namespace tilewave::binding {
namespace {

using LossAndSaved = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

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

// Its rows start on multiples of 16 bytes, which the products of the head's backward pass need.
at::Tensor aligned_like(const at::Tensor& logits) {
  const std::int64_t width = logits.size(1);
  return at::empty_strided(logits.sizes(), {padded_dim(width), 1}, logits.options());
}

CrossEntropy loss_call(Launch& launch, const at::Tensor& logits, const at::Tensor& labels,
                       const at::Tensor& saved, const at::Tensor& copy = {}) {
  const std::int64_t rows = logits.size(0);
  return {.logits = launch.view("logits", launch.keep(with_rows(logits))),
          .labels = launch.array<std::int64_t>("labels", labels, {rows}),
          // Only the forward pass writes to it, when it is new.
          .saved = const_cast<float*>(
              launch.array<float>("saved", saved, {cross_entropy_saved_floats(rows)})),
          .copy = optional_view(launch, "copy", copy)};
}

LossAndSaved loss_kernel(const at::Tensor& logits, const at::Tensor& labels, std::int64_t reduction,
                         std::int64_t ignore_index, bool copies) {
  TORCH_CHECK_VALUE(logits.dim() == 2, "cross_entropy: logits has sizes ", logits.sizes(),
                    ", but must be [rows, vocabulary]");
  const CrossEntropyOptions options = loss_options(reduction, ignore_index);
  const at::TensorOptions floats = logits.options().dtype(at::kFloat);
  const std::int64_t rows = logits.size(0);
  const at::Tensor saved = at::empty({cross_entropy_saved_floats(rows)}, floats);
  const at::Tensor copy = copies ? aligned_like(logits) : at::Tensor();
  if (!serves_forward(logits)) {
    return {loss_definition(logits, labels, options), saved, copies ? copy.copy_(logits) : copy};
  }
  const at::Tensor loss =
      options.reduction == Reduction::kNone ? at::empty({rows}, floats) : at::empty({}, floats);
  Launch launch("cross_entropy", logits);
  const CrossEntropy call = loss_call(launch, logits, labels, saved, copy);
  call_core([&] {
    cross_entropy_forward(call, loss.mutable_data_ptr<float>(), options, launch.stream());
  });
  return {loss, saved, copy};
}

// It takes the place of a copy that nothing else holds, unless the graph is kept for another pass.
at::Tensor loss_gradient(const Tensors& saved, const at::Tensor& grad,
                         const CrossEntropyOptions& options, bool owns_logits) {
  const at::Tensor& logits = saved[0];
  const bool is_last_use = owns_logits && !torch::autograd::get_current_graph_task_keep_graph();
  at::Tensor result = is_last_use ? logits.detach() : aligned_like(logits);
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
                         std::int64_t ignore_index, bool copies, at::Tensor* statistics,
                         at::Tensor* saved_copy) {
    static const auto op = find_op<loss_kernel>("tilewave::_cross_entropy");
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [loss, saved, copy] = op.call(logits, labels, reduction, ignore_index, copies);
    context->save_for_backward({copies ? copy : logits, labels, saved});
    // A saved-tensor hook or a dispatch mode may keep the copy.
    context->saved_data["owns"] =
        copies && !at::SavedTensorDefaultHooks::get_hooks() && !c10::impl::dispatch_mode_enabled();
    *statistics = saved;
    *saved_copy = copy;
    context->set_materialize_grads(false);
    context->saved_data["reduction"] = reduction;
    context->saved_data["ignore"] = ignore_index;
    return with_copy({loss}, copy);
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    Tensors results(7);
    results[0] = copy_in(grads, 1);
    if (!grads[0].defined()) return results;
    auto& data = context->saved_data;
    const auto options = loss_options(data["reduction"].toInt(), data["ignore"].toInt());
    const Tensors saved = context->get_saved_variables();
    const auto definition = [&](const Tensors& inputs) {
      return loss_definition(inputs[0], saved[1], options);
    };
    const at::Tensor grad = serves_backward(grads[0])
                                ? loss_gradient(saved, grads[0], options, data["owns"].toBool())
                                : gradients_of(definition, {saved[0]}, grads[0])[0];
    results[0] = sum_of_defined(grad, results[0]);
    return results;
  }
};

LossAndSaved loss_with_gradient(const at::Tensor& logits, const at::Tensor& labels,
                                std::int64_t reduction, std::int64_t ignore_index, bool copies) {
  at::Tensor statistics, copy;
  const Tensors results = apply_saving({&copy}, [&] {
    return Loss::apply(logits, labels, reduction, ignore_index, copies && logits.requires_grad(),
                       &statistics, &copy);
  });
  return {results[0], statistics, copy_in(results, 1)};
}

// Gives each row's loss. With `grad_losses`, the logits become their own gradient.
at::Tensor losses_in_place(const at::Tensor& logits, const at::Tensor& labels,
                           const OptionalTensor& grad_losses, std::int64_t ignore_index,
                           double softcap) {
  const CrossEntropyOptions options{Reduction::kNone, ignore_index, static_cast<float>(softcap)};
  const std::int64_t rows = logits.size(0);
  const at::TensorOptions floats = logits.options().dtype(at::kFloat);
  const at::Tensor saved = at::empty({cross_entropy_saved_floats(rows)}, floats);
  at::Tensor losses = at::empty({rows}, floats);
  Launch launch("cross_entropy", logits);
  const CrossEntropy call = loss_call(launch, logits, labels, saved);
  call_core([&] {
    cross_entropy_forward(call, losses.mutable_data_ptr<float>(), options, launch.stream());
    if (!grad_losses) return;
    cross_entropy_backward(call, launch.array<float>("grad_losses", *grad_losses, {rows}),
                           launch.view("grad_logits", logits), options, launch.stream());
  });
  return losses;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  define_layer<loss_kernel, loss_with_gradient>(
      library, "_cross_entropy",
      "(Tensor logits, Tensor labels, int reduction, int ignore_index, bool copies=False) -> "
      "(Tensor, Tensor, Tensor)");
  library.def(
      "_cross_entropy_in_place(Tensor(a!) logits, Tensor labels, Tensor? grad_losses, "
      "int ignore_index, float softcap) -> Tensor");
  library.impl("_cross_entropy_in_place", c10::DispatchKey::CUDA, TORCH_FN(losses_in_place));
}

}  // namespace tilewave::binding
