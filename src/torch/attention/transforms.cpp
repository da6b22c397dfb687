#include "attention/transforms.h"

#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <torch/library.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "attention/check.h"
#include "attention/fold.h"
#include "attention/masks.h"
#include "common/python_ops.h"

namespace tilewave::binding {
namespace {

// Their names, and of the innermost: its level, its number of samples if it is a vmap, and whether
// each of those draws its own random numbers.
using Transforms = std::tuple<std::vector<std::string>, std::int64_t, c10::SymInt, bool>;

// Python tells, since torch's wheels lack a header that functorch's need.
Transforms transforms() {
  return call_python(python_op("tilewave::_transforms"), {}).to<Transforms>();
}

// Null unless the vmap of this level maps `tensor`.
const at::functorch::BatchedTensorImpl* mapped_at(std::int64_t level, const at::Tensor& tensor) {
  const auto* mapped = at::functorch::maybeGetBatchedImpl(tensor);
  return mapped != nullptr && mapped->level() == level ? mapped : nullptr;
}

}  // namespace

bool is_under(std::string_view transform) {
  return is_under_a_transform() && std::ranges::count(std::get<0>(transforms()), transform) > 0;
}

at::Tensor as_mapped(const at::Tensor& tensor) {
  const auto [names, level, samples, differs] = transforms();
  if (mapped_at(level, tensor) != nullptr) return tensor;
  Shape sizes(tensor.dim() + 1, -1);
  sizes.front() = samples;
  return at::functorch::makeBatched(tensor.expand_symint(sizes), /*dim=*/0, level);
}

at::Tensor attend_mapped(const Call& call, at::Tensor (*attend)(const Call&)) {
  const Transforms vmap = transforms();
  const std::int64_t level = std::get<1>(vmap);
  if (call.dropout_p != 0 && !std::get<3>(vmap)) {
    // Only PyTorch's unfused dropout repeats one pattern, or raises vmap's error.
    return std::get<0>(at::_scaled_dot_product_attention_math(
        call.q, call.k, call.v, if_defined(additive_mask(call.mask, call.q)), call.dropout_p,
        call.causal, std::nullopt, call.scale, call.enable_gqa));
  }

  Shape sizes(leading_sizes(call).size() + 3, -1);
  sizes.front() = std::get<2>(vmap);
  const c10::impl::ExcludeDispatchKeyGuard below_vmap(c10::DispatchKeySet(
      {c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchVmapMode}));
  const auto is_mapped = [&](const at::Tensor& t) { return mapped_at(level, t) != nullptr; };
  if (call.dropout_p == 0 && !call.any_input(is_mapped)) return attend(call);

  Call whole = call;
  for (at::Tensor* tensor : {&whole.q, &whole.k, &whole.v, &whole.mask}) {
    if (!tensor->defined()) continue;
    const auto* mapped = mapped_at(level, *tensor);
    *tensor = mapped != nullptr ? mapped->value().movedim(mapped->bdim(), 0) : tensor->unsqueeze(0);
    while (tensor->dim() < std::ssize(sizes)) *tensor = tensor->unsqueeze(1);
  }
  whole.q = whole.q.expand_symint(sizes);
  return at::functorch::makeBatched(fold_and_attend(whole, attend), /*dim=*/0, level);
}

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def("_transforms() -> ((str[], int, SymInt, bool))");
}

}  // namespace tilewave::binding
