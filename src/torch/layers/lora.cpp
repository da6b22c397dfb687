// tilewave::_add_thin_product: result + linear(thin, weight) * scale, the end of a LoRA layer.
//
// In PyTorch's operators that passes over the result's size six times. cuBLAS adds the scaled
// product to `result` where it lies, in two passes. So nothing else may hold `result`.
#include <ATen/autocast_mode.h>
#include <ATen/ops/_unsafe_view.h>

#include <cstdint>

#include "layers/products.h"
#include "meter/recorder.h"

namespace tilewave::binding {
namespace {

// A checkpoint must save the same tensors when it recomputes, even if the weight's module has
// gained a hook and is then called itself. So these are what that call saves, and in its order.
struct SavedFactors {
  bool is_projection;  // The call would be one of tilewave::_projection, and not of mm.
  at::Tensor factor;   // The weight, as autocast has cast it.
  Tensors tensors;

  static SavedFactors of(const at::Tensor& thin, const at::Tensor& weight, bool is_projection) {
    const at::Tensor none;
    const bool keeps_thin = weight.requires_grad(), keeps_weight = thin.requires_grad();
    if (is_projection)
      return {true, weight, {keeps_thin ? thin : none, keeps_weight ? weight : none}};
    return {false, weight, {keeps_weight ? weight.t() : none, keeps_thin ? as_matrix(thin) : none}};
  }

  at::Tensor thin() const { return as_matrix(tensors[is_projection ? 0 : 1]); }
  at::Tensor weight() const { return is_projection ? tensors[1] : tensors[0].t(); }
};

struct AddThinProduct : torch::autograd::Function<AddThinProduct> {
  enum Input : std::uint8_t { kResult, kThin, kWeight, kInputs = kWeight + 3 };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& result,
                            const at::Tensor& thin, const at::Tensor& /*weight*/, double scale,
                            const SavedFactors& saved) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    context->set_materialize_grads(false);
    context->save_for_backward(saved.tensors);
    context->saved_data["is_projection"] = saved.is_projection;
    context->saved_data["scale"] = scale;
    const at::Tensor sum = as_matrix(result).addmm_(as_matrix(thin), saved.factor.t(), 1, scale);
    return at::_unsafe_view(sum, result.sizes());
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    if (!grads[0].defined()) return Tensors(kInputs);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const SavedFactors saved{
        context->saved_data["is_projection"].toBool(), {}, context->get_saved_variables()};
    const double scale = context->saved_data["scale"].toDouble();
    const bool is_plain = is_plain_backward(grads[0]);
    const at::Tensor dy = is_plain ? as_matrix(grads[0]) : as_matrix(grads[0]) * scale;
    // cuBLAS scales before it rounds, so float16 overflows no sooner than in PyTorch.
    const auto product = [&](const at::Tensor& left, const at::Tensor& right) {
      if (!is_plain) return left.mm(right);
      return left.new_empty({left.size(0), right.size(1)}).addmm_(left, right, 0, scale);
    };

    Tensors results(kInputs);
    results[kResult] = grads[0];
    if (context->needs_input_grad(kThin)) {
      const at::Tensor rows = product(dy, saved.weight());
      results[kThin] = rows.view(sizes_with_width(grads[0], rows.size(1)));
    }
    if (context->needs_input_grad(kWeight)) {
      const GradientProduct wide{.is_plain = true, .is_wide = true};
      results[kWeight] = is_plain && saved.is_projection ? wide(dy.t(), saved.thin()).mul_(scale)
                                                         : product(dy.t(), saved.thin());
    }
    return results;
  }
};

// Gives nothing where the weight's module must be called, which also raises PyTorch's own errors.
// The sum is taken in the dtype of `thin`.
OptionalTensor add_thin_product(const at::Tensor& result, const at::Tensor& thin,
                                const at::Tensor& weight, double scale,
                                std::optional<at::ScalarType> autocast, bool is_module_fused) {
  // A mode must see each operator, and a meter that names modules each module.
  if (c10::impl::dispatch_mode_enabled() || meter::Recorder::names_are_wanted()) return {};
  const at::ScalarType dtype = thin.scalar_type();
  const bool is_cast = autocast == dtype && weight.scalar_type() == at::kFloat;
  const auto is_taken = [&](const at::Tensor& each) {
    return is_dense(each) && each.dim() >= 2 && each.numel() > 0 &&
           each.device() == result.device();
  };
  // With a scale of 0, cuBLAS would not read the factors, and so lose a NaN.
  if (scale == 0 || (dtype != at::kBFloat16 && dtype != at::kHalf && dtype != at::kFloat) ||
      !is_taken(result) || !is_taken(thin) || !is_taken(weight) || weight.dim() != 2 ||
      weight.size(1) != thin.size(-1) ||
      !result.sizes().equals(sizes_with_width(thin, weight.size(0))) ||
      autocast.value_or(dtype) != dtype || (weight.scalar_type() != dtype && !is_cast) ||
      at::promote_types(result.scalar_type(), dtype) != dtype) {
    return {};
  }
  serves_forward(result);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::Tensor factor =
      is_cast ? at::autocast::cached_cast(dtype, weight, weight.device().type()) : weight;
  // As in a projection, the gradient then goes straight to the float32 weight.
  const bool is_projection = is_cast && is_module_fused;
  return AddThinProduct::apply(result.to(dtype), thin, is_projection ? weight : factor, scale,
                               SavedFactors::of(thin, factor, is_projection));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def(
      "_add_thin_product(Tensor result, Tensor thin, Tensor weight, float scale, "
      "ScalarType? autocast, bool is_module_fused) -> Tensor?",
      &add_thin_product);
}

}  // namespace tilewave::binding
