// The fused recurrent layers. The others reach the meter as matrix products.
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "meter/formulas/formulas.h"

namespace tilewave::binding::meter {
namespace {

// Packed or not, the last dimension of the input holds a token's features.
Flops tokens_in(const at::Tensor& input) {
  TORCH_CHECK(input.dim() >= 2);
  return c10::multiply_integers(input.sizes().slice(0, input.dim() - 1));
}

// Each matrix meets every token once. The other weights are biases.
Entry recurrence(const at::Tensor& input, at::TensorList weights) {
  Flops per_token = 0;
  for (const at::Tensor& weight : weights) per_token += weight.dim() == 2 ? weight.numel() : 0;
  return {.key = key_of(input, at::Float32Op::RNN),
          .work = multiply_adds(input, per_token * tokens_in(input))};
}

// Whether the running backward wants the gradient of this input of the operator. Outside its node,
// that is so if the tensor requires one.
bool is_wanted(std::string_view node_name, std::size_t input, const at::Tensor& tensor) {
  const auto node = torch::autograd::get_current_node();
  if (!node || node->name() != node_name) return tensor.requires_grad();
  return node->task_should_compute_output(input);
}

// One direction of one layer, and the gradients that are wanted of it.
struct RecurrentLayer {
  at::TensorList weights;  // Of the input and of the state, then any biases and any projection.
  std::vector<bool> wants_weight;
  bool wants_input = false;
  bool wants_first_state = false;
  bool wants_first_cell = false;
  Flops tokens = 0;
  Flops first_tokens = 0;  // Those of the first step.

  bool has_projection() const { return weights.size() > 2 && weights.back().dim() == 2; }

  bool first_step_has_gradient() const {
    return wants_input || wants_first_state || wants_first_cell ||
           std::count(wants_weight.begin(), wants_weight.end() - (has_projection() ? 1 : 0), true) >
               0;
  }

  bool output_has_gradient() const { return first_step_has_gradient() || wants_weight.back(); }

  // A fused backward also computes gradients that nobody wants. Only the others are useful, as they
  // are those that a layer made of single products computes.
  Flops needed_multiply_adds() const {
    if (!output_has_gradient()) return 0;
    const auto both = [&](std::size_t index, Flops rows) {
      return (rows + (wants_weight.at(index) ? tokens : 0)) * weights.at(index).numel();
    };
    const auto rows = [&](bool with_first) { return with_first ? tokens : tokens - first_tokens; };
    return both(0, wants_input ? tokens : 0) + both(1, rows(wants_first_state)) +
           (has_projection() ? both(weights.size() - 1, rows(first_step_has_gradient())) : 0);
  }
};

Entry recurrence_gradients(Entry forward, int passes, const Work& needed) {
  forward.work = {.useful = needed.useful,
                  .conventional = needed.conventional,
                  .executed = forward.work.executed * passes};
  return forward;
}

std::vector<at::Tensor> cudnn_weights(const Arguments& arguments) {
  return arguments.values().at(1).toTensorVector();
}

Entry cudnn_recurrence(const Arguments& arguments) {
  return recurrence(arguments.tensor("input"), cudnn_weights(arguments));
}

Entry cudnn_recurrence_gradients(const Arguments& arguments) {
  const at::Tensor input = arguments.tensor("input");
  const std::vector<at::Tensor> weights = cudnn_weights(arguments);
  const auto per_layer = static_cast<std::size_t>(arguments.integer("weight_stride0").value_or(0));
  TORCH_CHECK(per_layer > 0);
  const std::size_t directions = arguments.flag("bidirectional") ? 2 : 1;
  const c10::DimVector batch_sizes = arguments.integers("batch_sizes");
  const std::int64_t batch = arguments.tensor("hx").size(1);

  Flops needed = 0;
  bool wants_input = arguments.flag("output_mask", 0);
  bool output_has_gradient = false;
  for (std::size_t part = 0; part < weights.size() / per_layer; ++part) {
    const bool is_reverse = part % directions == 1;
    if (part > 0 && !is_reverse) wants_input = std::exchange(output_has_gradient, false);
    RecurrentLayer layer{
        .weights = at::TensorList(weights).slice(part * per_layer, per_layer),
        .wants_weight = {},
        .wants_input = wants_input,
        .wants_first_state = arguments.flag("output_mask", 1),
        .wants_first_cell = arguments.flag("output_mask", 2),
        .tokens = tokens_in(input),
        .first_tokens = Flops(is_reverse && !batch_sizes.empty() ? batch_sizes.back() : batch)};
    for (std::size_t index = part * per_layer; index < (part + 1) * per_layer; ++index) {
      layer.wants_weight.push_back(is_wanted("CudnnRnnBackward0", 1 + index, weights[index]));
    }
    needed += layer.needed_multiply_adds();
    output_has_gradient = output_has_gradient || layer.output_has_gradient();
  }
  return recurrence_gradients(recurrence(input, weights), arguments.flag("output_mask", 3) ? 2 : 1,
                              multiply_adds(input, needed));
}

// The forward and the backward number these two differently, but have them in the same places.
std::array<at::Tensor, 2> mkldnn_weights(const Arguments& arguments) {
  return {arguments.values().at(1).toTensor(), arguments.values().at(2).toTensor()};
}

Entry mkldnn_recurrence(const Arguments& arguments) {
  return recurrence(arguments.tensor("input"), mkldnn_weights(arguments));
}

Entry mkldnn_recurrence_gradients(const Arguments& arguments) {
  const at::Tensor input = arguments.tensor("input");
  const std::array<at::Tensor, 2> weights = mkldnn_weights(arguments);
  // The arguments start with the forward's: input, two matrices, two biases, state and cell.
  const auto wants = [&](std::size_t index) {
    return is_wanted("MkldnnRnnLayerBackward0", index, arguments.values().at(index).toTensor());
  };
  const RecurrentLayer layer{.weights = weights,
                             .wants_weight = {wants(1), wants(2), wants(3), wants(4)},
                             .wants_input = wants(0),
                             .wants_first_state = wants(5),
                             .wants_first_cell = wants(6),
                             .tokens = tokens_in(input),
                             .first_tokens = Flops(arguments.tensor("hx_").size(-2))};
  return recurrence_gradients(recurrence(input, weights), 2,
                              multiply_adds(input, layer.needed_multiply_adds()));
}

constexpr auto kRecurrentFormulas = std::to_array<NamedFormula>({
    {"aten::_cudnn_rnn", cudnn_recurrence},
    {"aten::_cudnn_rnn_backward", cudnn_recurrence_gradients},
    {"aten::mkldnn_rnn_layer", mkldnn_recurrence},
    {"aten::mkldnn_rnn_layer_backward", mkldnn_recurrence_gradients},
});

}  // namespace

std::span<const NamedFormula> recurrent_formulas() { return kRecurrentFormulas; }

}  // namespace tilewave::binding::meter
