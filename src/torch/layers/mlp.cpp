// tilewave::_mlp: down(f(gate(x)) * up(x)), where each of the three is a linear layer, and `up` is
// optional. If `is_transposed`, the weights are [inputs, outputs].
//
// As one autograd node it costs the host less than its parts do. It does not keep the activation's
// result, which the backward kernel writes again. mlp_products.h has the products with an epilogue.
#include <ATen/autocast_mode.h>

#include <array>
#include <bitset>
#include <cstddef>
#include <cstdint>

#include "layers/activation.h"
#include "layers/late_product.h"
#include "layers/mlp_products.h"
#include "layers/products.h"

namespace tilewave::binding {
namespace {

// A layer's bias follows its weight.
enum MlpOperand : std::uint8_t { kRows = 0, kGate = 1, kUp = 3, kDown = 5, kMlpOperands = 7 };
using OperandSet = std::bitset<kMlpOperands>;

struct MlpCall {
  std::array<at::Tensor, kMlpOperands> operands;  // Those that are absent are undefined.
  ActivationForm activation;
  bool is_transposed;

  template <typename Predicate>
  OperandSet which(const Predicate& predicate) const {
    OperandSet set;
    for (std::size_t at = 0; at < kMlpOperands; ++at) {
      set[at] = operands[at].defined() && predicate(operands[at]);
    }
    return set;
  }

  std::int64_t outputs(MlpOperand layer) const {
    return operands[layer].size(is_transposed ? 1 : 0);
  }
  std::int64_t inputs(MlpOperand layer) const {
    return operands[layer].size(is_transposed ? 0 : 1);
  }

  at::Tensor apply(MlpOperand layer, const at::Tensor& rows) const {
    if (!operands[layer].defined()) return {};
    return product_plus_bias(rows, operands[layer], operands[layer + 1]);
  }

  InnerAndHidden first_half() const {
    const at::Tensor& rows = operands[kRows];
    if (auto fused = activated_product(rows, {operands[kGate], operands[kUp]},
                                       {operands[kGate + 1], operands[kUp + 1]}, activation)) {
      return *std::move(fused);
    }
    const Tensors inner = {apply(kGate, rows), apply(kUp, rows)};
    return {inner, activation.result(inner, rows.scalar_type())};
  }

  // Makes the operands what PyTorch's layers would multiply and save: autocast's copies, x as a
  // matrix, and weights of [inputs, outputs]. Such a view outlives an assignment to `.data`.
  void prepare(std::optional<at::ScalarType> autocast) {
    const c10::DeviceType device = operands[kRows].device().type();
    for (at::Tensor& each : operands) {
      if (autocast) each = at::autocast::cached_cast(*autocast, each, device);
    }
    operands[kRows] = as_matrix(operands[kRows]);
    for (const MlpOperand layer : {kGate, kUp, kDown}) {
      if (!is_transposed && operands[layer].defined()) operands[layer] = operands[layer].t();
    }
  }
};

// Whether a gradient must pass back through the activation.
bool has_any_before_down(OperandSet set) { return set.reset(kDown).reset(kDown + 1).any(); }

struct OperandSets {
  OperandSet present;
  OperandSet trained;  // They require a gradient.
  OperandSet wide;     // Autocast has narrowed them.
};

// One backward pass.
struct MlpGradients {
  bool is_plain;
  bool is_transposed;
  OperandSet wanted, wide;
  std::array<at::Tensor, kMlpOperands> results{};

  void add_layer(MlpOperand layer, const at::Tensor& grad, const at::Tensor& input) {
    const GradientProduct product{is_plain, wide[layer]};
    if (wanted[layer]) {
      results[layer] = is_transposed ? product(input.t(), grad) : product(grad.t(), input);
    }
    if (wanted[layer + 1]) {
      results[layer + 1] = grad.sum(0, false, wide[layer + 1] ? at::kFloat : grad.scalar_type());
    }
  }

  // The gradients of the activation's inputs, and its result if that comes with them.
  InnerAndHidden through_activation(const at::Tensor& grad, const at::Tensor& weight,
                                    const Tensors& inner, const ActivationForm& activation) const {
    if (is_plain) {
      auto fused = activated_gradient(grad, weight.t(), inner, activation, wanted[kDown]);
      if (fused) return *std::move(fused);
    }
    const at::Tensor grad_hidden = GradientProduct{is_plain, /*is_wide=*/false}(grad, weight.t());
    if (is_plain && has_layer_kernels(grad)) {
      const at::Tensor hidden = wanted[kDown] ? grad_hidden : at::Tensor();
      return {activation.gradients(inner, grad_hidden, hidden), hidden};
    }
    const auto definition = [&](const Tensors& inputs) {
      return activation.definition(inputs, grad.scalar_type());
    };
    return {gradients_of(definition, inner, grad_hidden), {}};
  }

  // Through the down projection and the activation, whose inputs are `inner`. Returns theirs.
  Tensors add_second_half(const at::Tensor& grad, const at::Tensor& weight, const Tensors& inner,
                          const ActivationForm& activation) {
    auto [grads, hidden] = has_any_before_down(wanted)
                               ? through_activation(grad, weight, inner, activation)
                               : InnerAndHidden{Tensors(2), {}};
    if (wanted[kDown] && !hidden.defined()) {
      hidden = is_plain ? activation.result(inner, grad.scalar_type())
                        : activation.definition(inner, grad.scalar_type());
    }
    add_layer(kDown, grad, hidden);
    return grads;
  }

  // Through gate and up. Either of `grads` may be undefined.
  void add_first_half(Tensors grads, const at::Tensor& rows, const Tensors& weights) {
    at::Tensor& grad_x = results[kRows];
    if (wanted[kRows] && is_plain && grads[0].defined() && grads[1].defined()) {
      const at::ScalarType dtype = wide[kRows] ? at::kFloat : grads[0].scalar_type();
      grad_x = sum_of_products(grads, {weights[0].t(), weights[1].t()}, dtype).value_or(grad_x);
    }
    const bool sums_in_turn = wanted[kRows] && !grad_x.defined();
    for (std::size_t which = 0; which < 2; ++which) {
      const at::Tensor grad = std::move(grads[which]);  // It is freed before the next is used.
      if (!grad.defined()) continue;
      if (sums_in_turn) {
        grad_x = GradientProduct{is_plain, wide[kRows]}(grad, weights[which].t(), grad_x);
      }
      add_layer(which == 0 ? kGate : kUp, grad, rows);
    }
  }
};

// What the forward pass leaves to its caller, whose down projection follows it.
struct FirstHalf {
  at::Tensor gate, up, hidden;
};

// Its inputs are the operands that are present, as they were given: `call` has them prepared.
// The activation's inputs are results too, so that a second derivative finds its way through them.
struct Mlp : torch::autograd::Function<Mlp> {
  enum Saved : std::uint8_t { kSavedRows, kWeights, kSavedDown = kWeights + 2, kInner };

  static Tensors forward(AutogradContext* context, at::TensorList given, const MlpCall& call,
                         const OperandSets& sets, FirstHalf* first_half) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const at::Tensor& x = given[0];
    const auto [inner, hidden] = call.first_half();
    *first_half = {inner[0], inner[1], hidden};

    // No more than PyTorch's own layers save, since the program may change the rest in place.
    const OperandSet& trained = sets.trained;
    const auto if_needed = [&](bool is_needed, MlpOperand operand) {
      return is_needed ? call.operands[operand] : at::Tensor();
    };
    context->save_for_backward({if_needed(trained[kGate] || trained[kUp], kRows),
                                if_needed(trained[kRows], kGate), if_needed(trained[kRows], kUp),
                                if_needed(has_any_before_down(trained), kDown), inner[0],
                                inner[1]});
    context->set_materialize_grads(false);
    call.activation.save(context);
    auto& data = context->saved_data;
    data["is_transposed"] = call.is_transposed;
    data["present"] = static_cast<std::int64_t>(sets.present.to_ulong());
    data["wide"] = static_cast<std::int64_t>(sets.wide.to_ulong());
    data["sizes"] = x.sizes();
    return with_copy(
        {stand_in(sizes_with_width(x, call.operands[kDown].size(1)), inner[0]), inner[0]},
        inner[1]);
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    auto& data = context->saved_data;
    const OperandSet present(data["present"].toInt());
    MlpGradients pass{.is_plain = is_plain_pass(grads),
                      .is_transposed = data["is_transposed"].toBool(),
                      .wanted = {},
                      .wide = OperandSet(data["wide"].toInt())};
    for (std::size_t at = 0, input = 0; at < kMlpOperands; ++at) {
      pass.wanted[at] = present[at] && context->needs_input_grad(input++);
    }

    const Tensors saved = context->get_saved_variables();
    Tensors inner_grads(2);
    if (grads[0].defined()) {
      if (!pass.is_plain && has_layer_kernels(grads[0])) layers_handed_back.add();
      inner_grads = pass.add_second_half(as_matrix(grads[0]), saved[kSavedDown],
                                         {saved[kInner], saved[kInner + 1]},
                                         ActivationForm::saved_in(context));
    }
    for (std::size_t which = 0; which + 1 < grads.size(); ++which) {
      inner_grads[which] = sum_of_defined(inner_grads[which], grads[which + 1]);
    }
    pass.add_first_half(std::move(inner_grads), saved[kSavedRows],
                        {saved[kWeights], saved[kWeights + 1]});
    at::Tensor& grad_x = pass.results[kRows];
    if (grad_x.defined()) grad_x = grad_x.view(data["sizes"].toDimVector());

    Tensors results;
    for (std::size_t at = 0; at < kMlpOperands; ++at) {
      if (present[at]) results.push_back(std::move(pass.results[at]));
    }
    results.resize(results.size() + 3);
    return results;
  }

  static bool is_plain_pass(const Tensors& grads) {
    const auto is_plain = [](const at::Tensor& grad) {
      return !grad.defined() || is_plain_backward(grad);
    };
    return std::ranges::all_of(grads, is_plain);
  }
};

bool has_valid_sizes(const MlpCall& call) {
  const auto fits = [&](MlpOperand layer, std::int64_t inputs) {
    const at::Tensor& bias = call.operands[layer + 1];
    // Another number of outputs may be that of a head, which is faster as a layer of its own.
    return call.operands[layer].dim() == 2 && call.inputs(layer) == inputs &&
           call.outputs(layer) % 8 == 0 && call.outputs(layer) <= kMaxLayerWidth &&
           (!bias.defined() || (bias.dim() == 1 && bias.size(0) == call.outputs(layer)));
  };
  const at::Tensor& x = call.operands[kRows];
  if (x.dim() < 2 || !fits(kGate, x.size(-1))) return false;
  const std::int64_t width = call.outputs(kGate);
  if (call.operands[kUp].defined() && (!fits(kUp, x.size(-1)) || call.outputs(kUp) != width)) {
    return false;
  }
  return fits(kDown, call.activation.gate_half ? width / 2 : width);
}

// Gives nothing where the layers must be called one by one, which also raises PyTorch's own errors.
OptionalTensor mlp(const at::Tensor& x, const at::Tensor& gate, const OptionalTensor& gate_bias,
                   const OptionalTensor& up, const OptionalTensor& up_bias, const at::Tensor& down,
                   const OptionalTensor& down_bias, std::optional<std::int64_t> gate_half,
                   std::int64_t kind, bool is_transposed, std::optional<at::ScalarType> autocast) {
  const at::Tensor none;
  MlpCall call{.operands = {x, gate, gate_bias.value_or(none), up.value_or(none),
                            up_bias.value_or(none), down, down_bias.value_or(none)},
               .activation = {gate_half, static_cast<Activation>(kind)},
               .is_transposed = is_transposed};
  const at::ScalarType dtype = autocast.value_or(x.scalar_type());
  const OperandSets sets{
      .present = call.which([](const at::Tensor& /*each*/) { return true; }),
      .trained = call.which([](const at::Tensor& each) { return each.requires_grad(); }),
      .wide = call.which([&](const at::Tensor& each) { return each.scalar_type() != dtype; })};
  const auto is_taken = [&](const at::Tensor& each) {
    return is_dense(each) && each.device() == x.device() && each.numel() > 0 &&
           (each.scalar_type() == dtype || (autocast && each.scalar_type() == at::kFloat));
  };
  if (call.which(is_taken) != sets.present || !has_valid_sizes(call)) return {};

  serves_forward(x);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  c10::SmallVector<at::Tensor, kMlpOperands> given;
  for (const at::Tensor& each : call.operands) {
    if (each.defined()) given.push_back(each);
  }
  call.prepare(autocast);
  FirstHalf half;
  const at::Tensor result = apply_saving({&half.gate, &half.up}, [&] {
    return Mlp::apply(at::TensorList(given), call, sets, &half)[0];
  });
  return late_product(result, [&] { return call.apply(kDown, half.hidden); });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def(
      "_mlp(Tensor x, Tensor gate, Tensor? gate_bias, Tensor? up, Tensor? up_bias, Tensor down, "
      "Tensor? down_bias, int? gate_half, int kind, bool is_transposed, ScalarType? autocast) "
      "-> Tensor?",
      &mlp);
}

}  // namespace tilewave::binding
