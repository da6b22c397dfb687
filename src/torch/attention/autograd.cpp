#include "attention/autograd.h"

#include <ATen/FuncTorchTLS.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/library.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <utility>

#include "attention/call.h"
#include "attention/kept_mask.h"
#include "attention/ops.h"
#include "attention/second_derivative.h"
#include "attention/transforms.h"

namespace tilewave::binding {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// What a node keeps of a forward pass. Only a node of the backward pass has an `upstream`. Each
// entry costs host time, so it leaves out the options that a call does not use.
class Record {
 public:
  static void save(AutogradContext* context, const Operands& operands, const Saved& saved,
                   const Upstream& upstream = {}) {
    const Extras& extras = operands.extras;
    const at::Tensor none;
    variable_list tensors{operands.q,
                          operands.k,
                          operands.v,
                          saved.out,
                          saved.lse,
                          operands.mask.value_or(none),
                          saved.dropout_state,
                          extras.sinks.value_or(none),
                          extras.q_starts.value_or(none),
                          extras.kv_starts.value_or(none),
                          upstream.out,
                          upstream.lse};
    while (!tensors.back().defined()) tensors.pop_back();
    context->save_for_backward(std::move(tensors));
    const auto keep = [&]<typename Option>(const char* name, const Option& option) {
      if (option != Option{}) context->saved_data[name] = option;
    };
    keep("dropout_p", operands.dropout_p);
    keep("causal", operands.causal);
    keep("scale", operands.scale);
    keep("left", extras.left);
    keep("right", extras.right);
    keep("bottom_right", extras.bottom_right);
    keep("softcap", extras.softcap);
    keep("deterministic", extras.deterministic);
  }

  explicit Record(AutogradContext* context)
      : context_(context), tensors_(context->get_saved_variables()) {
    tensors_.resize(12);
    mask_ = if_defined(tensors_[5]);
  }

  Operands operands() const {
    return {.q = tensors_[0],
            .k = tensors_[1],
            .v = tensors_[2],
            .mask = mask_,
            .dropout_p = option<double>("dropout_p").value_or(0),
            .causal = option<bool>("causal").value_or(false),
            .scale = option<double>("scale"),
            .extras = {.left = option<std::int64_t>("left"),
                       .right = option<std::int64_t>("right"),
                       .bottom_right = option<bool>("bottom_right").value_or(false),
                       .softcap = option<double>("softcap").value_or(0),
                       .sinks = if_defined(tensors_[7]),
                       .q_starts = if_defined(tensors_[8]),
                       .kv_starts = if_defined(tensors_[9]),
                       .deterministic = option<bool>("deterministic").value_or(false)}};
  }

  Saved saved() const { return {tensors_[3], tensors_[4], tensors_[6]}; }
  Upstream upstream() const { return {tensors_[10], tensors_[11]}; }

 private:
  template <typename Value>
  std::optional<Value> option(const char* name) const {
    const auto found = context_->saved_data.find(name);
    if (found == context_->saved_data.end()) return std::nullopt;
    return found->second.to<Value>();
  }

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

// Function::apply() refuses to run under torch.func, since it cannot tell that it is an operator's
// autograd kernel, which functorch treats like those of PyTorch's own operators. So the transforms
// are hidden from its check, and come back for the call of the operator.
class HiddenTransforms {
 public:
  HiddenTransforms() {
    if (is_under_a_transform()) state_ = std::move(at::functorch::functorchTLSAccessor());
  }
  HiddenTransforms(const HiddenTransforms&) = delete;
  HiddenTransforms& operator=(const HiddenTransforms&) = delete;
  ~HiddenTransforms() { restore(); }

  // Each outer transform makes a node of its own, for which gradients must be on.
  template <typename Operator>
  auto call_below_autograd(const Operator& call) {
    const at::AutoGradMode with_grad(state_ != nullptr);
    restore();
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return call();
  }

 private:
  void restore() {
    if (state_) at::functorch::functorchTLSAccessor() = std::move(state_);
  }

  std::unique_ptr<at::functorch::FuncTorchTLSBase> state_;
};

// The backward pass under create_graph=True.
template <Engine kEngine>
struct AttentionGradients : torch::autograd::Function<AttentionGradients<kEngine>> {
  static variable_list forward(AutogradContext* context, const at::Tensor& /*q*/,
                               const at::Tensor& /*k*/, const at::Tensor& /*v*/,
                               const Optional& /*mask*/, const Optional& /*sinks*/,
                               const at::Tensor& /*grad_out*/, const Optional& /*grad_lse*/,
                               const Operands& operands, const Saved& saved,
                               const Upstream& upstream, bool mask_needs_grad,
                               HiddenTransforms* transforms) {
    Record::save(context, operands, saved, upstream);
    context->saved_data["mask_needs_grad"] = mask_needs_grad;
    const Gradients grads = transforms->call_below_autograd(
        [&] { return backward_op(kEngine, operands, saved, upstream, mask_needs_grad); });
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
        second_derivative(kEngine, operands, record.saved(), record.upstream(), of_gradients), 12);
  }
};

// Those of q, k, v, the mask and the sinks, which are a node's first inputs.
variable_list input_gradients(Engine engine, AutogradContext* context, const Upstream& upstream) {
  const Record record(context);
  const Operands operands = record.operands();
  // A second derivative may reach the mask even if this pass does not.
  const bool mask_needs_grad =
      operands.mask &&
      (at::GradMode::is_enabled() ? operands.mask->requires_grad() : context->needs_input_grad(3));
  Gradients results = backward_op(engine, operands, record.saved(), upstream, mask_needs_grad);
  if (!mask_needs_grad) results.mask.reset();
  if (!operands.extras.sinks) results.sinks.reset();
  return {results.q, results.k, results.v, results.mask, results.sinks};
}

template <Engine kEngine>
Saved forward_op(const Operands& operands, const at::Tensor& seed) {
  return kEngine == Engine::kKernels ? attention_op(operands) : fallback_op(operands, seed);
}

template <Engine kEngine>
struct Attention : torch::autograd::Function<Attention<kEngine>> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming)

  // `saved` brings the fallback's seed. Where it can, `lse` leaves through it too: as an output it
  // is given a zero-filled gradient.
  static variable_list forward(AutogradContext* context, const at::Tensor& /*q*/,
                               const at::Tensor& /*k*/, const at::Tensor& /*v*/,
                               const Optional& /*mask*/, const Optional& /*sinks*/,
                               const Operands& operands, Saved* saved,
                               HiddenTransforms* transforms) {
    *saved = transforms->call_below_autograd(
        [&] { return forward_op<kEngine>(operands, saved->dropout_state); });
    Record::save(context, operands,
                 kEngine == Engine::kKernels ? *saved : Saved{{}, {}, saved->dropout_state});
    variable_list outputs{std::move(saved->out)};
    if (operands.extras.differentiable_lse) outputs.push_back(std::move(saved->lse));
    return outputs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Upstream upstream{.out = grads[0], .lse = grads.size() > 1 ? grads[1] : at::Tensor()};
    return one_per_argument(input_gradients(kEngine, context, upstream), 8);
  }
};

struct FusedFallback : torch::autograd::Function<FusedFallback> {
  // On the CPU a copy costs little beside the attention, and lets the result be changed in place.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*q*/,
                            const at::Tensor& /*k*/, const at::Tensor& /*v*/,
                            const Optional& /*mask*/, const at::Tensor& out,
                            const Operands& operands) {
    Record::save(context, operands, {});
    return out.is_cpu() ? out.clone() : out.detach();
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    if (!at::GradMode::is_enabled()) return {{}, {}, {}, {}, grads[0], {}};
    return one_per_argument(input_gradients(Engine::kFallback, context, {grads[0]}), 6);
  }
};

void refuse_tangents(std::initializer_list<const at::Tensor*> inputs) {
  for (const at::Tensor* input : inputs) {
    TORCH_CHECK_NOT_IMPLEMENTED(!input->defined() || !input->_fw_grad(/*level=*/0).defined(),
                                "tilewave::attention has no forward-mode derivative");
  }
}

template <Engine kEngine>
Saved forward_with_autograd(const Operands& given, const at::Tensor& seed) {
  const auto& [q, k, v, given_mask, dropout_p, causal, scale, extras] = given;
  refuse_tangents({&q, &k, &v, given_mask ? &*given_mask : &q, extras.sinks ? &*extras.sinks : &q});
  if (!torch::autograd::compute_requires_grad(q, k, v, given_mask, extras.sinks)) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return forward_op<kEngine>(given, seed);
  }
  Optional mask = given_mask;
  if (mask && mask->scalar_type() == at::kBool) {
    mask = kEngine == Engine::kKernels ? kept_mask(*mask) : own_copy(*mask);
  }
  Saved saved{{}, {}, seed};
  HiddenTransforms transforms;
  variable_list outputs = Attention<kEngine>::apply(
      q, k, v, mask, extras.sinks, Operands{q, k, v, mask, dropout_p, causal, scale, extras},
      &saved, &transforms);
  saved.out = std::move(outputs[0]);
  if (extras.differentiable_lse) saved.lse = std::move(outputs[1]);
  return saved;
}

Saved attention_with_autograd(const Operands& operands) {
  return forward_with_autograd<Engine::kKernels>(operands, {});
}

// As the operator's kernel it runs below vmap, so each gradient of a batch gets a node of its own.
template <Engine kEngine>
Gradients backward_with_autograd(const Operands& operands, const Saved& saved,
                                 const Upstream& upstream, bool mask_needs_grad) {
  const auto& [q, k, v, mask, dropout_p, causal, scale, extras] = operands;
  const Optional grad_lse = if_defined(upstream.lse);
  refuse_tangents({&upstream.out, &upstream.lse, &q, &k, &v, mask ? &*mask : &q});
  if (!torch::autograd::compute_requires_grad(q, k, v, mask, extras.sinks, upstream.out,
                                              grad_lse)) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return backward_op(kEngine, operands, saved, upstream, mask_needs_grad);
  }
  HiddenTransforms transforms;
  const variable_list grads =
      AttentionGradients<kEngine>::apply(q, k, v, mask, extras.sinks, upstream.out, grad_lse,
                                         operands, saved, upstream, mask_needs_grad, &transforms);
  return {.q = grads[0], .k = grads[1], .v = grads[2], .mask = grads[3], .sinks = grads[4]};
}

}  // namespace

at::Tensor with_second_derivative(const Operands& operands, const at::Tensor& out) {
  // Only the fused kernel knows what it has dropped, and a compiled graph has no second derivative.
  if (!out.requires_grad() || operands.dropout_p != 0 || is_traced(out)) return out;
  return FusedFallback::apply(operands.q, operands.k, operands.v, operands.mask, out, operands);
}

TORCH_LIBRARY_IMPL(tilewave, Autograd, library) {
  library.impl("attention", TORCH_FN(Kernels::forward<attention_with_autograd>));
  library.impl("attention_backward",
               TORCH_FN(Kernels::backward<backward_with_autograd<Engine::kKernels>>));
  library.impl("_fallback", TORCH_FN(Kernels::fallback<forward_with_autograd<Engine::kFallback>>));
  library.impl("_fallback_backward",
               TORCH_FN(Kernels::backward<backward_with_autograd<Engine::kFallback>>));
}

}  // namespace tilewave::binding
