// tilewave::_head: x @ weight.T + bias, for a 16-bit weight whose rows are no multiple of 8.
//
// cuBLAS has fast kernels only for matrices whose rows start and end on multiples of 16 bytes. So
// each product is cut into aligned parts, which hold nearly all of it, and thin edges.
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/mm.h>

#include <numeric>

#include "common/autocast.h"
#include "layers/layer_op.h"

namespace tilewave::binding {
namespace {

constexpr std::int64_t kAligned = 8;  // Elements in 16 bytes.

// The logits are dense, as callers expect, so their rows start anywhere. But rows that are `period`
// apart start alike, and form a matrix that is aligned from some column on.
at::Tensor head_kernel(const at::Tensor& input, const at::Tensor& weight,
                       const OptionalTensor& bias) {
  serves_forward(input);
  const at::Tensor x = input.contiguous();
  const std::int64_t rows = x.size(0), width = weight.size(0);
  TORCH_CHECK_VALUE(width >= kAligned, "head: weight has ", width,
                    " rows, but must have 8 or more");
  at::Tensor out = at::empty({rows, width}, x.options());
  const auto product = [&](const at::Tensor& left, at::Tensor to, std::int64_t first) {
    const at::Tensor right = weight.narrow(0, first, to.size(1)).t();
    bias ? at::addmm_out(to, bias->narrow(0, first, to.size(1)), left, right)
         : at::mm_out(to, left, right);
  };

  const at::Tensor edge = at::empty({rows, kAligned}, x.options());
  for (const std::int64_t first : {std::int64_t{0}, width - kAligned}) {
    product(x, edge, first);
    out.narrow(1, first, kAligned).copy_(edge);
  }
  const std::int64_t period = kAligned / std::gcd(width, kAligned);
  for (std::int64_t row = 0; row < std::min(period, rows); ++row) {
    const std::int64_t first = (kAligned - row * width % kAligned) % kAligned;
    const std::int64_t columns = (width - first) / kAligned * kAligned;
    product(x.slice(0, row, rows, period),
            out.slice(0, row, rows, period).narrow(1, first, columns), first);
  }
  return out;
}

// The gradient that tilewave::_cross_entropy gives needs no copy.
at::Tensor with_aligned_rows(const at::Tensor& grad) {
  if (grad.stride(1) == 1 && grad.stride(0) % kAligned == 0 && grad.stride(0) >= grad.size(1) &&
      grad.storage_offset() % kAligned == 0) {
    return grad;
  }
  return at::empty({grad.size(0), padded_dim(grad.size(1))}, grad.options())
      .narrow(1, 0, grad.size(1))
      .copy_(grad);
}

struct Head : torch::autograd::Function<Head> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                            const OptionalTensor& bias) {
    static const auto op = find_op<head_kernel>("tilewave::_head");
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    context->set_materialize_grads(false);
    context->save_for_backward(
        {weight.requires_grad() ? x : at::Tensor(), x.requires_grad() ? weight : at::Tensor()});
    context->saved_data["has_bias"] = bias.has_value();
    return op.call(x, weight, bias);
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    if (!grads[0].defined()) return Tensors(3);
    const Tensors saved = context->get_saved_variables();
    const at::Tensor &x = saved[0], &weight = saved[1];
    Tensors results(3);
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) {
      results[2] = grads[0].sum(0);
    }
    if (!is_plain_backward(grads[0])) {
      if (has_layer_kernels(grads[0])) layers_handed_back.add();
      if (context->needs_input_grad(0)) results[0] = grads[0].mm(weight);
      if (context->needs_input_grad(1)) results[1] = grads[0].t().mm(x);
      return results;
    }
    const std::int64_t width = grads[0].size(1), most = width / kAligned * kAligned;
    const Tensors parts = with_aligned_rows(grads[0]).tensor_split(at::IntArrayRef(most), 1);
    if (context->needs_input_grad(0)) {
      results[0] = parts[1].mm(weight.slice(0, most)).addmm_(parts[0], weight.slice(0, 0, most));
    }
    if (context->needs_input_grad(1)) {
      results[1] = at::empty({width, x.size(1)}, x.options());
      Tensors to = results[1].tensor_split(at::IntArrayRef(most));
      for (const int part : {0, 1}) at::mm_out(to[part], parts[part].t(), x);
    }
    return results;
  }
};

at::Tensor head_with_gradient(const at::Tensor& x, const at::Tensor& weight,
                              const OptionalTensor& bias) {
  return Head::apply(x, weight, bias);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  define_layer<head_kernel, head_with_gradient>(
      library, "_head", "(Tensor x, Tensor weight, Tensor? bias) -> Tensor");
  cast_under_autocast(library, "_head");
}

}  // namespace tilewave::binding
