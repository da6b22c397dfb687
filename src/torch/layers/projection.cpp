// tilewave::_projection: a linear layer with a float32 weight, under autocast.
//
// The forward pass is autocast's own. Its backward pass would round both products to 16 bits, widen
// each in a kernel of its own, and add up the gradients of an input that several layers read. Here
// cuBLAS stores and adds them in float32.
//
// Layers that read the same input form a chain. Each passes the next its 16-bit copy of the input,
// and a link: a tensor without memory, which takes the input's place in the graph. So a layer
// receives the later ones' sum, as the gradient of its link, and adds its own product to that.
#include <ATen/autocast_mode.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/zeros.h>

#include <cstdint>
#include <tuple>
#include <vector>

#include "common/node_id.h"
#include "layers/layer_op.h"

namespace tilewave::binding {
namespace {

// left @ right in float32. It is added to `sum` in place, if there is one.
at::Tensor float_product(const at::Tensor& left, const at::Tensor& right, at::Tensor sum = {}) {
  if (!has_layer_kernels(left) || left.numel() == 0 || right.numel() == 0) {
    const at::Tensor product = left.to(at::kFloat).mm(right.to(at::kFloat));
    return sum_of_defined(sum, product);
  }
  if (!sum.defined()) return at::mm(left, right, at::kFloat);
  return at::addmm_out(sum, sum, left, right, at::kFloat);
}

at::Tensor as_matrix(const at::Tensor& rows) {
  if (!rows.defined() || rows.dim() == 2) return rows;
  return rows.reshape(
      {c10::multiply_integers(rows.sizes().slice(0, rows.dim() - 1)), rows.size(-1)});
}

// It has the sizes of a result and is never read, so it borrows the storage of another tensor.
at::Tensor stand_in(at::IntArrayRef sizes, caffe2::TypeMeta dtype, const at::Tensor& lender) {
  at::Tensor result = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(lender.storage()),
                                                               lender.key_set(), dtype);
  result.unsafeGetTensorImpl()->set_sizes_and_strides(sizes,
                                                      std::vector<std::int64_t>(sizes.size()));
  return result;
}

// Gradients go straight to the float32 `x` and `weight`. Where autograd must see how they are made,
// they go to the 16-bit copies instead, and through autocast's casts.
//
// Its forward pass only saves, and the product follows. So a checkpoint's recomputation, which
// stops at the last tensor that is saved, leaves out a block's last product as it does in PyTorch.
struct Projection : torch::autograd::Function<Projection> {
  enum Input : std::uint8_t { kX, kWeight, kNarrowX, kNarrowWeight, kBias, kInputs = kBias + 2 };

  static Tensors forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                         const at::Tensor& narrow_x, const at::Tensor& narrow_weight,
                         const OptionalTensor& bias, bool links) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    context->save_for_backward({weight.requires_grad() ? narrow_x : at::Tensor(),
                                x.requires_grad() ? narrow_weight : at::Tensor()});
    context->set_materialize_grads(false);
    context->saved_data["has_bias"] = bias.has_value();
    context->saved_data["is_wide"] = x.scalar_type() == at::kFloat;
    at::DimVector sizes(x.sizes());
    sizes.back() = weight.size(0);
    Tensors results = {stand_in(sizes, narrow_x.dtype(), narrow_weight)};
    if (links) results.push_back(stand_in(x.sizes(), x.dtype(), narrow_weight));
    return results;
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    Tensors results(kInputs);
    if (grads.size() > 1) results[kX] = grads[1];
    if (!grads[0].defined()) return results;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    auto& data = context->saved_data;
    const Tensors saved = context->get_saved_variables();
    const at::Tensor dy = as_matrix(grads[0]), x = as_matrix(saved[0]);
    const at::Tensor& weight = saved[1];
    const bool is_compiled = is_in_compiled_autograd<Projection>();
    const bool is_plain = is_plain_backward(dy) && !is_compiled;
    if (!is_plain && has_layer_kernels(dy)) layers_handed_back.add();
    const at::TensorOptions floats = dy.options().dtype(at::kFloat);

    if (weight.defined() && context->needs_input_grad(kX)) {
      at::DimVector sizes(grads[0].sizes());
      sizes.back() = weight.size(1);
      if (is_plain && data["is_wide"].toBool()) {
        results[kX] = float_product(dy, weight, as_matrix(results[kX])).view(sizes);
      } else {
        results[kNarrowX] = dy.mm(weight).view(sizes);
      }
      if (is_compiled && !results[kX].defined()) results[kX] = at::zeros(sizes, floats);
    }
    if (x.defined() && context->needs_input_grad(kWeight)) {
      results[is_plain ? kWeight : kNarrowWeight] =
          is_plain ? float_product(dy.t(), x) : dy.t().mm(x);
      if (is_compiled) results[kWeight] = at::zeros({dy.size(1), x.size(1)}, floats);
    }
    if (data["has_bias"].toBool() && context->needs_input_grad(kBias)) {
      results[kBias] = grads[0];  // Autograd sums it to the bias's shape.
    }
    return results;
  }
};

using OutNarrowAndLink = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

// By the operators that PyTorch's linear() ends in, which a selective checkpoint's policy names.
at::Tensor product_for(const at::Tensor& result, const at::Tensor& x, const at::Tensor& weight,
                       const OptionalTensor& bias) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const at::Tensor rows = as_matrix(x), columns = weight.transpose(0, 1);
  const at::Tensor product = bias ? at::addmm(*bias, rows, columns) : rows.mm(columns);
  at::Tensor out = at::_unsafe_view(product, result.sizes());
  // A selective checkpoint keeps the product, and must notice a change in place.
  torch::autograd::impl::set_version_counter(out, torch::autograd::impl::version_counter(product));
  if (result.requires_grad()) {
    torch::autograd::impl::set_gradient_edge(out, torch::autograd::impl::gradient_edge(result));
  }
  return out;
}

// With `narrow_x`, `x` is the link that came with it.
OutNarrowAndLink projection(const at::Tensor& x, const OptionalTensor& narrow_x,
                            const at::Tensor& weight, const OptionalTensor& bias,
                            at::ScalarType dtype, bool links) {
  // Of an input that is not contiguous, PyTorch saves a copy, and the program may rely on that.
  if (x.dim() < 2 || !narrow_x.value_or(x).is_contiguous() || (bias && bias->dim() != 1) ||
      (x.scalar_type() != at::kFloat && x.scalar_type() != dtype)) {
    return {at::linear(narrow_x.value_or(x), weight, bias), narrow_x.value_or(at::Tensor()), x};
  }
  serves_forward(x);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto cast = [&](const auto& tensor) {
    return at::autocast::cached_cast(dtype, tensor, x.device().type());
  };
  const at::Tensor narrow = narrow_x ? *narrow_x : cast(x), narrow_weight = cast(weight);
  const OptionalTensor narrow_bias = cast(bias);
  const bool has_link = links && x.requires_grad();
  const Tensors results =
      Projection::apply(x, weight, narrow, narrow_weight, narrow_bias, has_link);
  return {product_for(results[0], narrow, narrow_weight, narrow_bias), narrow,
          has_link ? results[1] : x};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def(
      "_projection(Tensor x, Tensor? narrow_x, Tensor weight, Tensor? bias, ScalarType dtype, "
      "bool links) -> (Tensor, Tensor, Tensor)",
      &projection);
}

}  // namespace tilewave::binding
