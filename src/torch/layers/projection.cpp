// tilewave::_projection: a 16-bit linear layer, whose weight may be float32 under autocast.
//
// The forward pass is PyTorch's own. Under autocast, its backward pass would round both products to
// 16 bits, and widen each in a kernel of its own. Here cuBLAS stores them in float32.
//
// Layers that read the same input share its 16-bit copy, and its gradient (shared_gradient.h). Each
// has a node with one result: PyTorch's zero-bubble schedules add up all the gradients that arrive
// at a node with a weight.
#include <ATen/autocast_mode.h>
#include <ATen/ops/linear.h>

#include <cstdint>
#include <tuple>

#include "common/node_id.h"
#include "layers/late_product.h"
#include "layers/products.h"
#include "layers/shared_gradient.h"

namespace tilewave::binding {
namespace {

// What autocast makes of a projection's operands. They are not the node's inputs, so gradients go
// straight to the float32 tensors, and only a second derivative passes through the casts.
struct NarrowOperands {
  at::Tensor x, weight, bias;
};

struct Projection : torch::autograd::Function<Projection> {
  enum Input : std::uint8_t { kX, kWeight, kBias, kInputs = kBias + 3 };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                            const OptionalTensor& bias, const NarrowOperands& narrow,
                            bool is_shared) {
    context->set_materialize_grads(false);
    context->save_for_backward({weight.requires_grad() ? narrow.x : at::Tensor(),
                                x.requires_grad() ? narrow.weight : at::Tensor()});
    context->saved_data["has_bias"] = bias.has_value();
    context->saved_data["is_wide"] = x.scalar_type() == at::kFloat;
    context->saved_data["has_wide_weight"] = weight.scalar_type() == at::kFloat;
    context->saved_data["is_shared"] = is_shared;
    return stand_in(sizes_with_width(x, weight.size(0)), narrow.weight);
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    if (!grads[0].defined()) return Tensors(kInputs);
    Tensors results(kInputs);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    auto& data = context->saved_data;
    const Tensors saved = context->get_saved_variables();
    const at::Tensor dy = as_matrix(grads[0]), x = as_matrix(saved[0]);
    const at::Tensor& weight = saved[1];
    const bool is_plain = is_plain_backward(dy);
    const bool has_wide_weight = data["has_wide_weight"].toBool();
    if (!is_plain && has_wide_weight && has_layer_kernels(dy)) layers_handed_back.add();

    if (weight.defined() && context->needs_input_grad(kX)) {
      const bool shares =
          is_plain && data["is_shared"].toBool() && !is_in_compiled_autograd<Projection>();
      const at::Tensor earlier = shares ? shared_gradient::find() : at::Tensor();
      const GradientProduct product{.is_plain = is_plain, .is_wide = data["is_wide"].toBool()};
      if (earlier.defined()) {
        product.add_to(as_matrix(earlier), dy, weight);
      } else {
        results[kX] = product(dy, weight).view(sizes_with_width(grads[0], weight.size(1)));
        if (shares) shared_gradient::begin(results[kX]);
      }
    }
    if (x.defined() && context->needs_input_grad(kWeight)) {
      results[kWeight] =
          GradientProduct{.is_plain = is_plain, .is_wide = has_wide_weight}(dy.t(), x);
    }
    if (data["has_bias"].toBool() && context->needs_input_grad(kBias)) {
      results[kBias] = grads[0];  // Autograd sums it to the bias's shape.
    }
    return results;
  }
};

using OutAndNarrow = std::tuple<at::Tensor, at::Tensor>;

// `narrow_x` is the second result of an earlier call with the same x. If `is_shared`, x is an alias
// that only such calls read.
OutAndNarrow projection(const at::Tensor& x, const OptionalTensor& narrow_x,
                        const at::Tensor& weight, const OptionalTensor& bias, at::ScalarType dtype,
                        bool is_shared) {
  // Of an input that is not contiguous, PyTorch saves a copy, and the program may rely on that.
  if (!is_dense(narrow_x.value_or(x)) || x.dim() < 2 || !is_strided(weight) || weight.dim() != 2 ||
      (bias && (!is_dense(*bias) || bias->dim() != 1)) ||
      (x.scalar_type() != at::kFloat && x.scalar_type() != dtype)) {
    return {at::linear(narrow_x.value_or(x), weight, bias), narrow_x.value_or(at::Tensor())};
  }
  if (weight.scalar_type() == at::kFloat) serves_forward(x);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto cast = [&](const auto& tensor) {
    return at::autocast::cached_cast(dtype, tensor, x.device().type());
  };
  const NarrowOperands narrow{.x = narrow_x ? *narrow_x : cast(x),
                              .weight = cast(weight),
                              .bias = cast(bias.value_or(at::Tensor()))};
  const auto multiply = [&] {
    return product_plus_bias(as_matrix(narrow.x), narrow.weight.transpose(0, 1), narrow.bias);
  };
  return {late_product(Projection::apply(x, weight, bias, narrow, is_shared), multiply), narrow.x};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def(
      "_projection(Tensor x, Tensor? narrow_x, Tensor weight, Tensor? bias, ScalarType dtype, "
      "bool is_shared) -> (Tensor, Tensor)",
      &projection);
}

}  // namespace tilewave::binding
