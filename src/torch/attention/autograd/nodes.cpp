#include "attention/autograd/nodes.h"

#include <ATen/FuncTorchTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/library.h>

#include <cstddef>
#include <memory>
#include <type_traits>
#include <utility>

#include "attention/autograd/second_derivative.h"
#include "attention/call.h"
#include "attention/masks.h"
#include "attention/ops.h"
#include "attention/transforms.h"
#include "common/node_id.h"
#include "common/saved_results.h"

namespace tilewave::binding {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Visits what a node keeps of a forward pass, always in the same order: first what the usual call
// has. Only a node of the backward pass has an `upstream`.
void visit_record(auto& call, auto& saved, auto& upstream, const auto& on_tensor,
                  const auto& on_number) {
  for (auto* tensor : {&call.q, &call.k, &call.v, &saved.out, &saved.state, &saved.lse}) {
    on_tensor(*tensor);
  }
  for_each_option([&]<typename Value>(const Option<Value>& option) {
    if constexpr (std::is_same_v<Value, at::Tensor>) {
      on_tensor(call.*option.member);
    } else {
      on_number(option.name, call.*option.member);
    }
  });
  for (auto* tensor : {&upstream.out, &upstream.lse}) on_tensor(*tensor);
}

// Each entry costs host time, so this leaves out the options that are off.
void save_record(AutogradContext* context, const Call& call, const Saved& saved = {},
                 const Upstream& upstream = {}) {
  variable_list tensors;
  tensors.reserve(16);
  visit_record(
      call, saved, upstream, [&](const at::Tensor& tensor) { tensors.push_back(tensor); },
      [&]<typename Value>(const char* name, const Value& value) {
        if (value != Value{}) context->saved_data[name] = value;
      });
  while (!tensors.back().defined()) tensors.pop_back();
  context->save_for_backward(std::move(tensors));
}

struct Record {
  Call call;
  Saved saved;
  Upstream upstream;

  static Record of(AutogradContext* context) {
    variable_list tensors = context->get_saved_variables();
    std::size_t next = 0;
    Record record;
    visit_record(
        record.call, record.saved, record.upstream,
        [&](at::Tensor& tensor) {
          if (next < tensors.size()) tensor = std::move(tensors[next++]);
        },
        [&]<typename Value>(const char* name, Value& value) {
          const auto found = context->saved_data.find(name);
          if (found != context->saved_data.end()) value = found->second.to<Value>();
        });
    return record;
  }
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
                               const Call& call, const Saved& saved, const Upstream& upstream,
                               bool mask_needs_grad, HiddenTransforms* transforms) {
    save_record(context, call, saved, upstream);
    context->saved_data["mask_needs_grad"] = mask_needs_grad;
    return transforms
        ->call_below_autograd(
            [&] { return backward_op(kEngine, call, saved, upstream, mask_needs_grad); })
        .list();
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto [call, saved, upstream] = Record::of(context);
    Inputs of_gradients{grads[0], grads[1], grads[2], grads[3], grads[4]};
    if (!context->saved_data["mask_needs_grad"].toBool()) of_gradients.mask.reset();
    if (!call.sinks.defined()) of_gradients.sinks.reset();
    return one_per_argument(second_derivative(kEngine, call, saved, upstream, of_gradients), 12);
  }
};

// Those of q, k, v, the mask and the sinks, which are a node's first inputs.
variable_list input_gradients(Engine engine, AutogradContext* context, const Upstream& upstream) {
  const Record record = Record::of(context);
  const Call& call = record.call;
  // A second derivative may reach the mask even if this pass does not.
  const bool mask_needs_grad =
      call.mask.defined() &&
      (at::GradMode::is_enabled() ? call.mask.requires_grad() : context->needs_input_grad(3));
  Inputs results = backward_op(engine, call, record.saved, upstream, mask_needs_grad);
  if (!mask_needs_grad) results.mask.reset();
  if (!call.sinks.defined()) results.sinks.reset();
  return results.list();
}

template <Engine kEngine>
struct Attention : torch::autograd::Function<Attention<kEngine>> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming)

  // `saved` brings the fallback's seed. Where it can, `lse` leaves through it too: as an output it
  // is given a zero-filled gradient.
  static variable_list forward(AutogradContext* context, const at::Tensor& /*q*/,
                               const at::Tensor& /*k*/, const at::Tensor& /*v*/,
                               const Optional& /*mask*/, const Optional& /*sinks*/,
                               const Call& call, Saved* saved, HiddenTransforms* transforms) {
    const Saved seeded = *saved;
    *saved =
        transforms->call_below_autograd([&] { return forward_op(kEngine, call, seeded.state); });
    Saved kept = kEngine == Engine::kKernels ? *saved : seeded;
    if (has_lse_parts(call) && !call.sinks.defined()) kept.lse.reset();
    save_record(context, call, kept);
    context->set_materialize_grads(call.differentiable_lse);
    variable_list outputs{saved->out};
    if (call.differentiable_lse) outputs.push_back(saved->lse);
    return outputs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    if (!grads[0].defined()) return variable_list(8);
    const Upstream upstream{.out = grads[0], .lse = grads.size() > 1 ? grads[1] : at::Tensor()};
    return one_per_argument(input_gradients(kEngine, context, upstream), 8);
  }
};

struct FusedFallback : torch::autograd::Function<FusedFallback> {
  // On the CPU a copy costs little beside the attention, and lets the result be changed in place.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*q*/,
                            const at::Tensor& /*k*/, const at::Tensor& /*v*/,
                            const Optional& /*mask*/, const at::Tensor& out, const Call& call) {
    save_record(context, call);
    context->set_materialize_grads(false);
    return out.is_cpu() ? out.clone() : out.detach();
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    if (!grads[0].defined()) return variable_list(6);
    if (at::GradMode::is_enabled()) {
      return one_per_argument(input_gradients(Engine::kFallback, context, {grads[0]}), 6);
    }
    variable_list results{{}, {}, {}, {}, grads[0], {}};
    if (is_in_compiled_autograd<FusedFallback>()) {
      const Tensors inputs = Record::of(context).call.inputs().list();
      for (std::size_t index = 0; index < 4; ++index) {
        if (inputs[index].defined()) results[index] = at::zeros_like(inputs[index]);
      }
    }
    return results;
  }
};

void refuse_tangents(const Call& call, const Upstream& upstream = {}) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      !call.any_input(has_tangent) && !has_tangent(upstream.out) && !has_tangent(upstream.lse),
      "tilewave::attention has no forward-mode derivative");
}

// Under saved-tensor hooks autograd does not notice a change in place, and programs refill the
// buffers of masks and lengths. A bias that needs a gradient is no such buffer.
void copy_what_hooks_would_share(Call& call) {
  const bool has_buffer =
      call.mask.defined() && call.mask.is_floating_point() && !call.mask.requires_grad();
  if (!(has_buffer || call.is_packed()) || !at::SavedTensorDefaultHooks::get_hooks()) return;
  if (has_buffer) call.mask = mask_copy(call.mask).expand_symint(call.mask.sym_sizes());
  if (!call.is_packed()) return;
  const bool is_shared = call.kv_starts.is_same(call.q_starts);
  call.q_starts = call.q_starts.clone();
  if (call.kv_starts.defined()) call.kv_starts = is_shared ? call.q_starts : call.kv_starts.clone();
}

template <Engine kEngine>
Saved forward_with_autograd(Call&& call, const at::Tensor& seed) {
  refuse_tangents(call);
  if (!call.needs_backward()) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return forward_op(kEngine, call, seed);
  }
  if constexpr (kEngine == Engine::kFallback) {
    // As with PyTorch's unfused operators, the caller may then refill these.
    if (call.mask.defined()) call.mask = mask_copy(call.mask);
    for (at::Tensor* tensor : {&call.sinks, &call.q_starts, &call.kv_starts}) {
      if (tensor->defined()) *tensor = own_copy(*tensor);
    }
  } else {
    if (call.mask.defined() && call.mask.scalar_type() == at::kBool)
      call.mask = kept_mask(call.mask);
    copy_what_hooks_would_share(call);
  }
  Saved saved{{}, {}, seed};
  HiddenTransforms transforms;
  variable_list outputs = apply_saving({&saved.out, &saved.lse}, [&] {
    return Attention<kEngine>::apply(call.q, call.k, call.v, if_defined(call.mask),
                                     if_defined(call.sinks), call, &saved, &transforms);
  });
  saved.out = std::move(outputs[0]);
  if (call.differentiable_lse) saved.lse = std::move(outputs[1]);
  return saved;
}

// As the operator's kernel it runs below vmap, so each gradient of a batch gets a node of its own.
template <Engine kEngine>
Inputs backward_with_autograd(const Call& call, const Saved& saved, const Upstream& upstream,
                              bool mask_needs_grad) {
  refuse_tangents(call, upstream);
  if (!call.needs_backward() &&
      !torch::autograd::compute_requires_grad(upstream.out, upstream.lse)) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return backward_op(kEngine, call, saved, upstream, mask_needs_grad);
  }
  HiddenTransforms transforms;
  const variable_list grads = AttentionGradients<kEngine>::apply(
      call.q, call.k, call.v, if_defined(call.mask), if_defined(call.sinks), upstream.out,
      if_defined(upstream.lse), call, saved, upstream, mask_needs_grad, &transforms);
  return {grads[0], grads[1], grads[2], grads[3], grads[4]};
}

}  // namespace

at::Tensor with_second_derivative(const Call& call, const at::Tensor& out) {
  // Only the fused kernel knows what it has dropped, and a compiled graph has no second derivative.
  if (!out.requires_grad() || call.dropout_p != 0 || is_traced(out)) return out;
  return FusedFallback::apply(call.q, call.k, call.v, if_defined(call.mask), out, call);
}

TORCH_LIBRARY_IMPL(tilewave, Autograd, library) {
  library.impl("attention", TORCH_FN(Kernels::forward<forward_with_autograd<Engine::kKernels>>));
  library.impl("attention_backward",
               TORCH_FN(Kernels::backward<backward_with_autograd<Engine::kKernels>>));
  library.impl("_fallback", TORCH_FN(Kernels::fallback<forward_with_autograd<Engine::kFallback>>));
  library.impl("_fallback_backward",
               TORCH_FN(Kernels::backward<backward_with_autograd<Engine::kFallback>>));
}

}  // namespace tilewave::binding
