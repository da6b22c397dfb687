// The autograd nodes of tilewave::attention.
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/library.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <utility>

#include "ops.h"
#include "second_derivative.h"

namespace tilewave::binding {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// What a node keeps of a forward pass. Only a node of the backward pass has an `upstream`.
class Record {
 public:
  static void save(AutogradContext* context, const Operands& operands, const Saved& saved,
                   const Upstream& upstream = {}) {
    const Extras& extras = operands.extras;
    const at::Tensor none;
    context->save_for_backward({operands.q, operands.k, operands.v, operands.mask.value_or(none),
                                saved.out, saved.lse, saved.dropout_state, upstream.out,
                                upstream.lse, extras.sinks.value_or(none),
                                extras.q_starts.value_or(none), extras.kv_starts.value_or(none)});
    auto& data = context->saved_data;
    data["dropout_p"] = operands.dropout_p;
    data["causal"] = operands.causal;
    data["scale"] = operands.scale;
    data["left"] = extras.left;
    data["right"] = extras.right;
    data["bottom_right"] = extras.bottom_right;
    data["softcap"] = extras.softcap;
    data["deterministic"] = extras.deterministic;
  }

  explicit Record(AutogradContext* context)
      : context_(context),
        tensors_(context->get_saved_variables()),
        mask_(if_defined(tensors_[3])) {}

  Operands operands() const {
    auto& data = context_->saved_data;
    return {.q = tensors_[0],
            .k = tensors_[1],
            .v = tensors_[2],
            .mask = mask_,
            .dropout_p = data["dropout_p"].toDouble(),
            .causal = data["causal"].toBool(),
            .scale = data["scale"].toOptional<double>(),
            .extras = {.left = data["left"].toOptional<std::int64_t>(),
                       .right = data["right"].toOptional<std::int64_t>(),
                       .bottom_right = data["bottom_right"].toBool(),
                       .softcap = data["softcap"].toDouble(),
                       .sinks = if_defined(tensors_[9]),
                       .q_starts = if_defined(tensors_[10]),
                       .kv_starts = if_defined(tensors_[11]),
                       .deterministic = data["deterministic"].toBool()}};
  }

  Saved saved() const { return {tensors_[4], tensors_[5], tensors_[6]}; }
  Upstream upstream() const { return {tensors_[7], tensors_[8]}; }

 private:
  AutogradContext* context_;
  variable_list tensors_;
  std::optional<at::Tensor> mask_;
};

// Autograd follows the tensors that `forward` takes one by one, and wants an entry back for each of
// its arguments. Both nodes list those tensors first, and then take everything in structs.
variable_list one_per_argument(variable_list grads, std::size_t arguments) {
  grads.resize(arguments);
  return grads;
}

using Optional = std::optional<at::Tensor>;

// The backward pass under create_graph=True.
struct AttentionGradients : torch::autograd::Function<AttentionGradients> {
  static variable_list forward(AutogradContext* context, const at::Tensor& /*q*/,
                               const at::Tensor& /*k*/, const at::Tensor& /*v*/,
                               const Optional& /*mask*/, const Optional& /*sinks*/,
                               const at::Tensor& /*grad_out*/, const Optional& /*grad_lse*/,
                               const Operands& operands, const Saved& saved,
                               const Upstream& upstream, bool mask_needs_grad) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    Record::save(context, operands, saved, upstream);
    context->saved_data["mask_needs_grad"] = mask_needs_grad;
    const Gradients grads = attention_backward_op(operands, saved, upstream, mask_needs_grad);
    return {grads.q, grads.k, grads.v, grads.mask, grads.sinks};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Record record(context);
    const Operands operands = record.operands();
    const Gradients of_gradients{
        .q = grads[0],
        .k = grads[1],
        .v = grads[2],
        .mask = context->saved_data["mask_needs_grad"].toBool() ? grads[3] : at::Tensor(),
        .sinks = operands.extras.sinks ? grads[4] : at::Tensor()};
    return one_per_argument(
        second_derivative(operands, record.saved(), record.upstream(), of_gradients), 11);
  }
};

struct Attention : torch::autograd::Function<Attention> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming)

  // Where it can, `lse` leaves through `saved`: as an output it is given a zero-filled gradient.
  static variable_list forward(AutogradContext* context, const at::Tensor& /*q*/,
                               const at::Tensor& /*k*/, const at::Tensor& /*v*/,
                               const Optional& /*mask*/, const Optional& /*sinks*/,
                               const Operands& operands, Saved* saved) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    *saved = attention_op(operands);
    Record::save(context, operands, *saved);
    variable_list outputs{std::move(saved->out)};
    if (operands.extras.differentiable_lse) outputs.push_back(std::move(saved->lse));
    return outputs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Record record(context);
    const Operands operands = record.operands();
    // A second derivative may reach the mask even if this pass does not.
    const bool mask_needs_grad =
        operands.mask && (at::GradMode::is_enabled() ? operands.mask->requires_grad()
                                                     : context->needs_input_grad(3));
    const Upstream upstream{.out = grads[0], .lse = grads.size() > 1 ? grads[1] : at::Tensor()};
    Gradients results = attention_backward_op(operands, record.saved(), upstream, mask_needs_grad);
    if (!mask_needs_grad) results.mask.reset();
    if (!operands.extras.sinks) results.sinks.reset();
    return one_per_argument({results.q, results.k, results.v, results.mask, results.sinks}, 7);
  }
};

void refuse_tangents(std::initializer_list<const at::Tensor*> inputs) {
  for (const at::Tensor* input : inputs) {
    TORCH_CHECK_NOT_IMPLEMENTED(!input->defined() || !input->_fw_grad(/*level=*/0).defined(),
                                "tilewave::attention has no forward-mode derivative");
  }
}

Saved attention_with_autograd(const Operands& operands) {
  const auto& [q, k, v, mask, dropout_p, causal, scale, extras] = operands;
  refuse_tangents({&q, &k, &v, mask ? &*mask : &q, extras.sinks ? &*extras.sinks : &q});
  if (!torch::autograd::compute_requires_grad(q, k, v, mask, extras.sinks)) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return attention_op(operands);
  }
  Saved saved;
  variable_list outputs = Attention::apply(q, k, v, mask, extras.sinks, operands, &saved);
  saved.out = std::move(outputs[0]);
  if (extras.differentiable_lse) saved.lse = std::move(outputs[1]);
  return saved;
}

// As the operator's kernel it runs below vmap, so each gradient of a batch gets a node of its own.
Gradients backward_with_autograd(const Operands& operands, const Saved& saved,
                                 const Upstream& upstream, bool mask_needs_grad) {
  const auto& [q, k, v, mask, dropout_p, causal, scale, extras] = operands;
  const Optional grad_lse = if_defined(upstream.lse);
  refuse_tangents({&upstream.out, &upstream.lse, &q, &k, &v, mask ? &*mask : &q});
  if (!torch::autograd::compute_requires_grad(q, k, v, mask, extras.sinks, upstream.out,
                                              grad_lse)) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return attention_backward_op(operands, saved, upstream, mask_needs_grad);
  }
  const variable_list grads =
      AttentionGradients::apply(q, k, v, mask, extras.sinks, upstream.out, grad_lse, operands,
                                saved, upstream, mask_needs_grad);
  return {.q = grads[0], .k = grads[1], .v = grads[2], .mask = grads[3], .sinks = grads[4]};
}

}  // namespace

TORCH_LIBRARY_IMPL(tilewave, Autograd, library) {
  library.impl("attention", TORCH_FN(Kernels::forward<attention_with_autograd>));
  library.impl("attention_backward", TORCH_FN(Kernels::backward<backward_with_autograd>));
}

}  // namespace tilewave::binding
