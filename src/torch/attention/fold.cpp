#include "attention/fold.h"

#include <ATen/TensorUtils.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <optional>
#include <utility>

#include "attention/check.h"
#include "attention/masks.h"
#include "attention/staging.h"
#include "common/stats.h"
#include "override/backend_restriction.h"

namespace tilewave::binding {
namespace {

// In a traced graph the copy is an operator of PyTorch's, which runs without us.
at::Tensor counted(at::Tensor copy) {
  if (!is_traced(copy)) copies_made.add();
  return copy;
}

at::Tensor with_rank(at::Tensor tensor, std::size_t rank) {
  while (std::cmp_less(tensor.dim(), rank)) tensor = tensor.unsqueeze(0);
  return tensor;
}

at::Tensor usable_mask(const at::Tensor& mask, const Call& call, std::size_t rank) {
  // PyTorch takes a scalar from the CPU. It also takes a mask that was made in inference mode,
  // which autograd refuses to save.
  const bool will_be_saved = mask.is_inference() && call.needs_backward();
  if (mask.device() == call.q.device() && !will_be_saved) return with_rank(mask, rank);
  const at::Tensor copy = unexpanded(mask, mask.dim())
                              .to(call.q.device(), mask.scalar_type(), /*non_blocking=*/false,
                                  /*copy=*/true);
  return with_rank(counted(copy), rank);
}

// The fewest heads that key and value can both be given.
c10::SymInt common_heads(const c10::SymInt& a, const c10::SymInt& b) {
  if (a == b || b == 1) return a;
  if (a == 1) return b;
  return std::lcm(a.guard_int(__FILE__, __LINE__), b.guard_int(__FILE__, __LINE__));
}

at::Tensor with_heads(const at::Tensor& tensor, const c10::SymInt& heads) {
  const c10::SymInt own = tensor.sym_size(-3);
  if (own == heads || own == 1) return tensor;
  return counted(tensor.repeat_interleave_symint(heads / own, -3));
}

at::Tensor expanded(const at::Tensor& tensor, Shape leading) {
  leading.append({tensor.sym_size(-2), tensor.sym_size(-1)});
  return tensor.expand_symint(leading);
}

c10::SymInt product(c10::SymIntArrayRef sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), c10::SymInt(1), std::multiplies());
}

c10::DimVector unpermuted(std::size_t rank) {
  c10::DimVector order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

// One way to fold the leading dimensions. Taken in `order`, those before `split` become the batch,
// and the rest the heads. The last three dimensions keep their places.
class Fold {
 public:
  Fold(c10::DimVector order, std::size_t split) : order_(std::move(order)), split_(split) {}

  // A mask stays at size 1 in the batch, or the heads, if it has size 1 in all their dimensions.
  at::Tensor expand_mask(const at::Tensor& mask, Shape leading) const {
    const c10::IntArrayRef dims = c10::IntArrayRef(order_).slice(0, leading.size());
    for (const c10::IntArrayRef group : {dims.slice(0, split_), dims.slice(split_)}) {
      if (std::ranges::all_of(group, [&](std::int64_t dim) { return mask.sym_size(dim) == 1; })) {
        for (const std::int64_t dim : group) leading[dim] = 1;
      }
    }
    return expanded(mask, std::move(leading));
  }

  bool is_view(const at::Tensor& tensor) const {
    const at::Tensor ordered = tensor.permute(order_);
    return at::detail::computeStride(ordered.sym_sizes(), ordered.sym_strides(), shape_of(ordered))
        .has_value();
  }

  at::Tensor operator()(const at::Tensor& tensor) const {
    const at::Tensor ordered = tensor.permute(order_);
    const at::Tensor folded = ordered.reshape_symint(shape_of(ordered));
    return is_view(tensor) ? folded : counted(folded);
  }

  // The result for the folded `q`, with the leading dimensions of `q`. That of our kernels is a
  // view.
  at::Tensor unfold(const at::Tensor& out, const at::Tensor& q) const {
    Shape sizes;
    for (const std::int64_t dim : order_) sizes.push_back(q.sym_size(dim));
    sizes.back() = out.sym_size(-1);
    return out.reshape_symint(sizes).movedim(unpermuted(order_.size()), order_);
  }

 private:
  Shape shape_of(const at::Tensor& ordered) const {
    const c10::SymIntArrayRef leading = ordered.sym_sizes().slice(0, order_.size() - 2);
    return {product(leading.slice(0, split_)), product(leading.slice(split_)), ordered.sym_size(-2),
            ordered.sym_size(-1)};
  }

  c10::DimVector order_;
  std::size_t split_;
};

// The fold that keeps the dimensions that `mask` is broadcast over apart from its others. It never
// expands the mask, which would take memory for all the scores.
Fold fold_around(const at::Tensor& mask) {
  const std::int64_t rank = mask.dim();
  c10::DimVector order, last;
  for (std::int64_t dim = 0; dim < rank; ++dim) {
    const bool is_like_heads = (mask.sym_size(dim) == 1) == (mask.sym_size(-3) == 1);
    (is_like_heads || dim >= rank - 2 ? last : order).push_back(dim);
  }
  const std::size_t split = order.size();
  order.append(last);
  return {std::move(order), split};
}

// The fold that copies the fewest inputs, among those that leave the mask a view.
Fold best_fold(const Shape& leading, at::TensorList inputs, const at::Tensor& mask) {
  std::optional<Fold> best;
  std::ptrdiff_t fewest = std::ssize(inputs) + 1;
  for (std::size_t split = leading.size() - 1; split > 0 && fewest > 0; --split) {
    const Fold fold(unpermuted(leading.size() + 2), split);
    if (mask.defined() && !fold.is_view(fold.expand_mask(mask, leading))) continue;
    const std::ptrdiff_t copies =
        std::ranges::count_if(inputs, [&](const at::Tensor& t) { return !fold.is_view(t); });
    if (copies < fewest) {
      best = fold;
      fewest = copies;
    }
  }
  return best ? *best : fold_around(mask);
}

at::Tensor serve_in_four_dims(const Call& call) {
  if (!call.mask.defined()) return stage_and_attend(call).out;
  return stage_and_attend(call.with({call.q, call.k, call.v, kernel_mask(call), call.sinks})).out;
}

// The kernels' backward pass reads `out` and an additive mask. Unfused, PyTorch's reads neither.
bool must_keep_own_copies(const Call& call) {
  if (!call.needs_backward()) return false;
  if (!has_kernel_shapes(call)) return true;
  if (call.mask.defined() && call.mask.dim() < 2) return false;  // PyTorch raises.
  // Asking PyTorch takes host time, which the usual call is spared, and puts guards on a trace.
  const at::Tensor& q = call.q;
  const bool is_usual =
      is_traced(q) ||
      (q.scalar_type() != at::kFloat && !call.mask.defined() && q.size(3) == call.v.size(3) &&
       (call.enable_gqa || q.size(1) == call.k.size(1)) &&
       (!call.causal || call.bottom_right || q.size(2) == call.k.size(2)) &&
       !call.any_input([](const at::Tensor& t) { return t.stride(3) != 1; }));
  return !is_usual && goes_unfused(call);
}

}  // namespace

at::Tensor fold_and_attend(const Call& call, at::Tensor (*attend)(const Call&)) {
  Shape leading = leading_sizes(call);
  const std::size_t own_rank = leading.size() + 2;
  while (leading.size() < 2) leading.insert(leading.begin(), 1);
  const std::size_t rank = leading.size() + 2;

  at::Tensor k = with_rank(call.k, rank);
  at::Tensor v = with_rank(call.v, rank);
  Shape kv_leading = leading;
  kv_leading.back() = common_heads(k.sym_size(-3), v.sym_size(-3));
  k = expanded(with_heads(k, kv_leading.back()), kv_leading);
  v = expanded(with_heads(v, kv_leading.back()), kv_leading);
  const at::Tensor q = expanded(call.q, leading);

  at::Tensor mask = call.mask;
  if (mask.defined()) {
    // Each element of an expanded bias has a gradient of its own.
    mask = usable_mask(mask.requires_grad() ? mask : unexpanded(mask, mask.dim()), call, rank);
  }
  const Fold fold = best_fold(leading, {q, k, v}, mask);
  if (mask.defined()) mask = fold(fold.expand_mask(mask, leading));

  Call folded = call.with({fold(q), fold(k), fold(v), mask, call.sinks});
  folded.enable_gqa = kv_leading.back() != leading.back();
  at::Tensor out = fold.unfold(attend(folded), q);
  while (std::cmp_greater(out.dim(), own_rank)) out = out.squeeze(0);
  return out;
}

bool has_kernel_shapes(const Call& call) {
  if (call.q.dim() != 4 || call.k.dim() != 4 || call.v.dim() != 4) return false;
  const c10::SymIntArrayRef q = call.q.sym_sizes();
  const c10::SymIntArrayRef k = call.k.sym_sizes();
  const c10::SymIntArrayRef v = call.v.sym_sizes();
  // One key head that is broadcast over the query heads is a single group.
  return k[0] == q[0] && v[0] == q[0] && k[1] == v[1] && (q[1] != 1 || k[1] == 1);
}

at::Tensor kernel_mask(const Call& call) {
  return call.mask.defined() ? usable_mask(call.mask, call, /*rank=*/4) : call.mask;
}

at::Tensor serve(const Call& call) {
  if (!must_keep_own_copies(call)) {
    return has_kernel_shapes(call) ? serve_in_four_dims(call)
                                   : fold_and_attend(call, serve_in_four_dims);
  }
  Call own = call;
  if (own.mask.defined() && own.mask.is_floating_point() && !own.mask.is_inference()) {
    own.mask = mask_copy(own.mask);
  }
  return fold_and_attend(own, serve_in_four_dims).clone();
}

}  // namespace tilewave::binding
