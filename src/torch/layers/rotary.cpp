// tilewave::_rotary. The tables broadcast against x once they are unsqueezed at each of `new_dims`.
// x has up to four dimensions, and the tables are the same along its second or third last.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <utility>

#include "layers/layer_op.h"

namespace tilewave::binding {
namespace {

at::Tensor broadcastable(at::Tensor table, at::IntArrayRef new_dims) {
  for (const std::int64_t dim : new_dims) table = table.unsqueeze(dim);
  return table;
}

at::Tensor rotary_definition(const at::Tensor& x, const Tensors& tables,
                             const RotaryOptions& options, at::ScalarType dtype) {
  const std::int64_t turned = options.rotary_dim, half = turned / 2;
  // The first or the second elements of all pairs.
  const auto side = [&](const at::Tensor& tensor, std::int64_t which) {
    if (tensor.size(-1) == half) return tensor.to(at::kFloat);
    return (options.interleaved ? tensor.slice(-1, which, turned, 2)
                                : tensor.narrow(-1, which * half, half))
        .to(at::kFloat);
  };
  const at::Tensor wide = x.to(at::kFloat);  // Once, so that its gradient is rounded once.
  const auto product = [&](std::int64_t of_x, const at::Tensor& table, std::int64_t of_table) {
    const at::Tensor exact = side(wide, of_x) * side(table, of_table);
    return options.rounds_products ? exact.to(dtype) : exact;
  };
  const Tensors sides = {product(0, tables[0], 0) - product(1, tables[1], 0),
                         product(1, tables[0], 1) + product(0, tables[1], 1)};
  const at::Tensor out = at::stack(sides, options.interleaved ? -1 : -2).flatten(-2);
  return at::cat({out.to(dtype), x.slice(-1, turned).to(dtype)}, -1);
}

void launch_rotary(decltype(rotary_forward)* pass, const at::Tensor& input, const Tensors& tables,
                   const at::Tensor& out, const RotaryOptions& options) {
  const Launch launch("rotary", input);
  const at::Tensor x = with_rows(input), cos = with_rows(tables[0]), sin = with_rows(tables[1]);
  Rotary call{.x = launch.view("x", x),
              .cos = launch.view("cos", cos),
              .sin = launch.view("sin", sin),
              .out = launch.view("out", out)};
  // The core takes the dimension along which the tables are the same for the heads.
  if (call.cos.sizes[1] != 1 || (call.x.sizes[1] == 1 && call.cos.sizes[2] == 1)) {
    for (TensorView* view : {&call.x, &call.cos, &call.sin, &call.out}) {
      std::swap(view->sizes[1], view->sizes[2]);
      std::swap(view->strides[1], view->strides[2]);
    }
  }
  call_core([&] { pass(call, options, launch.stream()); });
}

at::Tensor rotary_kernel(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                         at::IntArrayRef new_dims, std::int64_t rotary_dim, bool interleaved,
                         bool rounds, at::ScalarType dtype, bool contiguous) {
  const RotaryOptions options{rotary_dim, interleaved, rounds};
  const Tensors tables = {broadcastable(cos, new_dims), broadcastable(sin, new_dims)};
  at::Tensor out = result_like(x, dtype, contiguous);
  if (!serves_forward(x)) return out.copy_(rotary_definition(x, tables, options, dtype));
  launch_rotary(rotary_forward, x, tables, out, options);
  return out;
}

struct Rotate : torch::autograd::Function<Rotate> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& cos,
                            const at::Tensor& sin, at::IntArrayRef new_dims,
                            std::int64_t rotary_dim, bool interleaved, bool rounds,
                            at::ScalarType dtype, bool contiguous) {
    static const auto op = find_op<rotary_kernel>("tilewave::_rotary");
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    context->set_materialize_grads(false);
    context->save_for_backward({cos, sin});
    auto& data = context->saved_data;
    data["new_dims"] = new_dims;
    data["rotary_dim"] = rotary_dim;
    data["interleaved"] = interleaved;
    data["dtype"] = x.scalar_type();
    // In the order of x, the gradient becomes that of the projection without a copy.
    data["strides"] = at::infer_dense_strides(x.sizes(), x.strides());
    return op.call(x, cos, sin, new_dims, rotary_dim, interleaved, rounds, dtype, contiguous);
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    if (!grads[0].defined()) return Tensors(9);
    auto& data = context->saved_data;
    const at::Tensor& grad = grads[0];
    const RotaryOptions options{data["rotary_dim"].toInt(), data["interleaved"].toBool(), false};
    const at::TensorOptions like_x = grad.options().dtype(data["dtype"].toScalarType());
    Tensors tables = context->get_saved_variables(), results(9);
    for (at::Tensor& table : tables) table = broadcastable(table, data["new_dims"].toDimVector());
    if (serves_backward(grad)) {
      const at::DimVector strides = data["strides"].toDimVector();
      results[0] = is_viewable(strides) ? at::empty_strided(grad.sizes(), strides, like_x)
                                        : at::empty(grad.sizes(), like_x);
      launch_rotary(rotary_backward, grad, tables, results[0], options);
      return results;
    }
    const auto definition = [&](const Tensors& inputs) {
      return rotary_definition(inputs[0], tables, options, grad.scalar_type());
    };
    // The definition is linear in x, so any x gives the same gradient.
    const at::Tensor x = at::zeros(grad.sizes(), like_x).requires_grad_();
    results[0] = gradients_of(definition, {x}, grad)[0];
    return results;
  }
};

at::Tensor rotary_with_gradient(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                                at::IntArrayRef new_dims, std::int64_t rotary_dim, bool interleaved,
                                bool rounds, at::ScalarType dtype, bool contiguous) {
  TORCH_CHECK_VALUE(!at::GradMode::is_enabled() || !(cos.requires_grad() || sin.requires_grad()),
                    "rotary: cos and sin get no gradient, so they must not require one");
  return Rotate::apply(x, cos, sin, new_dims, rotary_dim, interleaved, rounds, dtype, contiguous);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  define_layer<rotary_kernel, rotary_with_gradient>(
      library, "_rotary",
      "(Tensor x, Tensor cos, Tensor sin, int[] new_dims, int rotary_dim, bool interleaved, "
      "bool rounds, ScalarType dtype, bool contiguous) -> Tensor");
}

}  // namespace tilewave::binding
