#include "attention/transforms.h"

#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <torch/library.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "attention/fold.h"
#include "attention/stock_mask.h"
#include "common/python_ops.h"

namespace tilewave::binding {
namespace {

// Their names, and of the innermost, its level and whether each sample draws its own random
// numbers.
using Transforms = std::tuple<std::vector<std::string>, std::int64_t, bool>;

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

bool is_mapped(const Call& call) {
  if (!is_under_a_transform()) return false;
  const std::int64_t level = std::get<1>(transforms());
  return call.any_tensor([&](const at::Tensor& t) { return mapped_at(level, t) != nullptr; });
}

at::Tensor attend_mapped(const Call& call, at::Tensor (*attend)(const Call&)) {
  const Transforms vmap = transforms();
  const std::int64_t level = std::get<1>(vmap);
  if (call.dropout_p != 0 && !std::get<2>(vmap)) {
    // Only PyTorch's unfused dropout repeats one pattern, or raises vmap's error.
    return std::get<0>(at::_scaled_dot_product_attention_math(
        call.query, call.key, call.value, additive_mask(call), call.dropout_p, call.is_causal,
        std::nullopt, call.scale, call.enable_gqa));
  }

  Shape sizes(leading_sizes(call).size() + 3, -1);
  const c10::impl::ExcludeDispatchKeyGuard below_vmap(c10::DispatchKeySet(
      {c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchVmapMode}));
  const auto unwrapped = [&](const at::Tensor& given) {
    const auto* mapped = mapped_at(level, given);
    at::Tensor tensor =
        mapped != nullptr ? mapped->value().movedim(mapped->bdim(), 0) : given.unsqueeze(0);
    if (mapped != nullptr) sizes.front() = tensor.sym_size(0);
    while (tensor.dim() < std::ssize(sizes)) tensor = tensor.unsqueeze(1);
    return tensor;
  };
  const at::Tensor q = unwrapped(call.query), k = unwrapped(call.key), v = unwrapped(call.value);
  const auto mask = call.mask() != nullptr ? std::optional(unwrapped(*call.mask())) : std::nullopt;
  const at::Tensor out = fold_and_attend(call.with(q.expand_symint(sizes), k, v, mask), attend);
  return at::functorch::makeBatched(out, /*dim=*/0, level);
}

TORCH_LIBRARY_FRAGMENT(tilewave, library) { library.def("_transforms() -> ((str[], int, bool))"); }

}  // namespace tilewave::binding
