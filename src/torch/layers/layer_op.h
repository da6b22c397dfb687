// What the layers' operators share. tilewave.fuse() is their only caller.
//
// Each has a kernel and a definition in PyTorch's operators. The definition runs off the GPU, and
// gives the gradients where a kernel cannot: for a second derivative, under vmap and in a trace.
// A result that gets no gradient gives its inputs none, or an optimizer would decay their weights.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <optional>

#include "common/differentiate.h"
#include "common/find_op.h"
#include "common/launch.h"
#include "common/saved_results.h"
#include "layers/counts.h"
#include "override/torch_cuda.h"
#include "tilewave/layers.h"

namespace tilewave::binding {

using torch::autograd::AutogradContext;
using OptionalTensor = std::optional<at::Tensor>;

inline bool has_layer_kernels(const at::Tensor& tensor) { return tensor.is_cuda(); }

// Counts a forward pass, and says whether it is the kernel's.
inline bool serves_forward(const at::Tensor& input) {
  const bool serves = has_layer_kernels(input);
  (serves ? layers_served : layers_handed_back).add();
  return serves;
}

// Whether a backward pass may work on the memory of `grad`, unseen by autograd and the dispatcher.
inline bool is_plain_backward(const at::Tensor& grad) {
  return grad.has_storage() && !is_traced(grad) && !is_transformed(grad) && !has_tangent(grad) &&
         !grad._is_zerotensor() && !grad.is_neg() && !at::GradMode::is_enabled() &&
         !c10::impl::dispatch_mode_enabled();
}

// Whether a backward pass is the kernel's. It counts one on a GPU that is not.
inline bool serves_backward(const at::Tensor& grad) {
  if (!has_layer_kernels(grad)) return false;
  if (is_plain_backward(grad)) return true;
  layers_handed_back.add();
  return false;
}

// The gradients of definition(inputs), for those of the inputs that require one.
template <typename Definition>
Tensors gradients_of(const Definition& definition, Tensors inputs, const at::Tensor& grad) {
  const bool create_graph = at::GradMode::is_enabled();
  const WithAutograd with_autograd;
  Tensors wanted;
  for (at::Tensor& input : inputs) {
    const bool is_wanted = input.defined() && input.requires_grad();
    // An alias, so that no hook of the input runs, and no path from one input to another counts.
    if (is_wanted) input = input.alias();
    wanted.push_back(is_wanted ? input : at::Tensor());
  }
  return differentiate({definition(inputs)}, {grad}, wanted, create_graph);
}

// Whether the core takes a tensor with these strides, even if it is not contiguous.
inline bool is_viewable(at::IntArrayRef strides) {
  return !strides.empty() && strides.size() <= 4 && strides.back() == 1;
}

// `tensor`, or a copy if the core cannot take its rows. It may be undefined.
inline at::Tensor with_rows(const at::Tensor& tensor) {
  return !tensor.defined() || is_viewable(tensor.strides()) ? tensor : tensor.contiguous();
}

inline TensorView optional_view(const Launch& launch, const char* name, const at::Tensor& tensor) {
  return tensor.defined() ? launch.view(name, tensor) : TensorView{};
}

// With the dimensions in the order of those of `like`, as an elementwise operator's result has.
inline at::Tensor result_like(const at::Tensor& like, at::ScalarType dtype,
                              bool contiguous = false) {
  const bool keeps_order = is_viewable(like.strides()) && (!contiguous || like.is_contiguous());
  if (like.is_cuda() && keeps_order && like.is_non_overlapping_and_dense()) {
    return empty_unfilled(like.sizes(), like.strides(), like.options().dtype(dtype));
  }
  at::Tensor result =
      at::empty_like(like, like.options().dtype(dtype),
                     keeps_order ? at::MemoryFormat::Preserve : at::MemoryFormat::Contiguous);
  // Overlapping rows, such as those of unfold(), can put another dimension last.
  return !keeps_order || is_viewable(result.strides()) ? result : result_like(like, dtype, true);
}

// An operator may save a copy of its input, since the program may change that in place. The copy is
// a result of the operator, so that a second derivative finds its way back to the input.
inline Tensors with_copy(Tensors results, const at::Tensor& copy) {
  if (copy.defined()) results.push_back(copy);  // Autograd takes no undefined result.
  return results;
}

// The copy, or its gradient, if `list` has one after the `others`.
inline at::Tensor copy_in(const Tensors& list, std::size_t others) {
  return list.size() > others ? list.back() : at::Tensor();
}

inline at::Tensor sum_of_defined(const at::Tensor& first, const at::Tensor& second) {
  if (!first.defined()) return second;
  return second.defined() ? first + second : first;
}

// Registers an operator's kernel for every device, and the function that gives it a gradient.
template <auto* kKernel, auto* kWithGradient>
void define_layer(torch::Library& library, const char* name, const char* signature) {
  library.def((std::string(name) + signature).c_str());
  library.impl(name, c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(*kKernel));
  library.impl(name, c10::DispatchKey::Autograd, TORCH_FN(*kWithGradient));
}

}  // namespace tilewave::binding
