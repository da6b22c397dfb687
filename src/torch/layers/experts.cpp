// tilewave::_experts: the weighted sum of each token's experts, which are gated MLPs.
//
// Of the rows, the backward pass keeps only the first product's. It gathers the tokens again, and
// its gate kernel writes the activation again.
#include <ATen/ops/zeros_like.h>

#include <cstdint>
#include <utility>

#include "layers/activation.h"
#include "layers/experts_launch.h"
#include "layers/products.h"

namespace tilewave::binding {
namespace {

// The inputs that can have a gradient. The matrices are [experts, inputs, outputs], and the bias,
// which is that of `gate_up`, may be undefined.
enum ExpertInput : std::uint8_t { kTokens, kChoiceWeights, kGateUp, kDownWeights, kGateUpBias };

// The numbers of an ExpertGate, in its order.
ExpertGate gate_of(at::ArrayRef<double> numbers) {
  return {.activation = static_cast<Activation>(numbers.at(0)),
          .interleaved = numbers.at(1) != 0,
          .limit = static_cast<float>(numbers.at(2)),
          .up_offset = static_cast<float>(numbers.at(3))};
}

// It waits for the device once for each expert.
at::Tensor experts_definition(const Tensors& inputs, const at::Tensor& choices,
                              const ExpertGate& gate) {
  const at::Tensor &x = inputs[kTokens], &bias = inputs[kGateUpBias];
  const Tensors firsts = inputs[kGateUp].unbind(), seconds = inputs[kDownWeights].unbind();
  at::Tensor out = at::zeros_like(x, at::kFloat);
  for (std::int64_t expert = 0; expert < std::ssize(firsts); ++expert) {
    const Tensors places = choices.eq(expert).nonzero().unbind(1);
    const at::Tensor both = product_plus_bias(x.index_select(0, places[0]), firsts[expert],
                                              bias.defined() ? bias[expert] : bias);
    const Tensors halves =
        gate.interleaved ? both.unflatten(1, {-1, 2}).unbind(2) : both.chunk(2, 1);
    const at::Tensor hidden = ActivationForm{{}, gate.activation}.definition(
        {halves[0].clamp_max(gate.limit),
         halves[1].clamp(-gate.limit, gate.limit) + gate.up_offset},
        x.scalar_type());
    const at::Tensor weights = inputs[kChoiceWeights].index({places[0], places[1]}).unsqueeze(1);
    out = out.index_add(0, places[0], hidden.mm(seconds[expert]) * weights);
  }
  return out.to(x.scalar_type());
}

struct Experts : torch::autograd::Function<Experts> {
  enum Saved : std::uint8_t { kChoices = kGateUpBias + 1, kTables, kFirstProduct };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& x,
                            const at::Tensor& weights, const at::Tensor& gate_up,
                            const at::Tensor& down, const OptionalTensor& bias,
                            const at::Tensor& choices, at::ArrayRef<double> gate) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const at::Tensor own_bias = bias.value_or(at::Tensor());
    const RoutedRows rows = RoutedRows::of(choices, gate_up.size(0));
    const at::Tensor first = rows.product(rows.gather(x), gate_up, own_bias);
    context->set_materialize_grads(false);
    context->save_for_backward({x, weights, gate_up, down, own_bias, choices, rows.tables, first});
    context->saved_data["gate"] = gate.vec();
    return rows.sum(rows.product(rows.gate(first, weights, gate_of(gate)), down));
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    if (!grads[0].defined()) return Tensors(7);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensors saved = context->get_saved_variables();
    const ExpertGate gate = gate_of(context->saved_data["gate"].toDoubleVector());
    const auto definition = [&](const Tensors& inputs) {
      return experts_definition(inputs, saved[kChoices], gate);
    };
    Tensors results =
        serves_backward(grads[0])
            ? gradients(context, saved, gate, grads[0])
            : gradients_of(definition, {saved.begin(), saved.begin() + kChoices}, grads[0]);
    results.resize(7);
    return results;
  }

  // Each matrix of rows is freed as soon as it has been used.
  static Tensors gradients(AutogradContext* context, const Tensors& saved, const ExpertGate& gate,
                           const at::Tensor& grad) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto wants = [&](ExpertInput input) {
      return saved[input].defined() && context->needs_input_grad(input);
    };
    const at::Tensor &gate_up = saved[kGateUp], &down = saved[kDownWeights];
    const RoutedRows rows{saved[kTables], grad.size(0), saved[kChoices].size(1), down.size(0)};
    Tensors results(kChoices);
    at::Tensor grad_first;
    {
      const at::Tensor grad_rows = rows.gather(grad), hidden = rows.product(grad_rows, down.mT());
      auto of_gate = rows.gate_gradients(saved[kFirstProduct], saved[kChoiceWeights], gate, hidden);
      grad_first = std::move(of_gate.gate_up);
      results[kChoiceWeights] = std::move(of_gate.weights);
      if (wants(kDownWeights))
        results[kDownWeights] = rows.weight_gradient(hidden, grad_rows, down);
    }
    if (wants(kTokens)) results[kTokens] = rows.sum(rows.product(grad_first, gate_up.mT()));
    if (wants(kGateUp)) {
      results[kGateUp] = rows.weight_gradient(rows.gather(saved[kTokens]), grad_first, gate_up);
    }
    if (wants(kGateUpBias)) results[kGateUpBias] = rows.bias_gradient(grad_first);
    return results;
  }
};

bool are_valid_experts(const Tensors& inputs, const at::Tensor& choices) {
  const at::Tensor &x = inputs[kTokens], &gate_up = inputs[kGateUp], &bias = inputs[kGateUpBias];
  if (x.dim() != 2 || choices.dim() != 2 || gate_up.dim() != 3) return false;
  const std::int64_t experts = gate_up.size(0), width = x.size(1), inner = gate_up.size(2) / 2;
  const auto has = [&](const at::Tensor& each, c10::IntArrayRef sizes, at::ScalarType dtype) {
    return each.sizes() == sizes && each.scalar_type() == dtype && each.device() == x.device();
  };
  return has(choices, {x.size(0), choices.size(1)}, at::kLong) &&
         has(inputs[kChoiceWeights], choices.sizes(), at::kFloat) &&
         has(gate_up, {experts, width, 2 * inner}, x.scalar_type()) &&
         has(inputs[kDownWeights], {experts, inner, width}, x.scalar_type()) &&
         (!bias.defined() || has(bias, {experts, 2 * inner}, x.scalar_type()));
}

bool fit_the_kernels(const Tensors& inputs, const at::Tensor& choices) {
  const auto is_aligned = [](const at::Tensor& each) {
    return reinterpret_cast<std::uintptr_t>(each.const_data_ptr()) % 16 == 0;
  };
  const auto is_stack = [&](const at::Tensor& stack) {
    return (stack.is_contiguous() || stack.mT().is_contiguous()) && is_aligned(stack) &&
           stack.numel() > 0 && (stack.size(1) | stack.size(2)) % 8 == 0;
  };
  const at::Tensor& bias = inputs[kGateUpBias];
  const at::ScalarType dtype = inputs[kTokens].scalar_type();
  return (dtype == at::kHalf || dtype == at::kBFloat16) && is_stack(inputs[kGateUp]) &&
         is_stack(inputs[kDownWeights]) && inputs[kGateUp].size(0) <= kMaxExperts &&
         choices.numel() > 0 && choices.numel() <= kMaxChoices &&
         (!bias.defined() || (bias.is_contiguous() && is_aligned(bias)));
}

// Gives nothing where the model's own code must run, which also raises its own errors. Off the GPU
// it is the definition.
OptionalTensor experts(const at::Tensor& x, const at::Tensor& choices, const at::Tensor& weights,
                       const at::Tensor& gate_up, const at::Tensor& down,
                       const OptionalTensor& bias, at::ArrayRef<double> gate) {
  const Tensors inputs{x, weights, gate_up, down, bias.value_or(at::Tensor())};
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (!are_valid_experts(inputs, choices)) return {};
  if (!has_layer_kernels(x)) return experts_definition(inputs, choices, gate_of(gate));
  // A mode must see each operator.
  if (c10::impl::dispatch_mode_enabled() || !fit_the_kernels(inputs, choices)) return {};
  return Experts::apply(x, weights, gate_up, down, bias, choices, gate);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def(
      "_experts(Tensor x, Tensor choices, Tensor weights, Tensor gate_up, Tensor down, "
      "Tensor? gate_up_bias, float[] gate) -> Tensor?",
      &experts);
}

}  // namespace tilewave::binding
