#include "attention/fallback/unfused.h"

#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/cat.h>

#include <cstdint>
#include <limits>
#include <vector>

namespace tilewave::binding {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

// The sinks, if any, are the last column.
at::Tensor logits_of(const Call& call, const at::Tensor& scores) {
  at::Tensor logits = scores.mul(call.scale_or_default());
  if (call.softcap != 0) logits = logits.div(call.softcap).tanh().mul(call.softcap);
  if (const at::Tensor& mask = call.mask; mask.defined()) {
    logits = mask.is_floating_point() ? logits.add(mask)
                                      : logits.masked_fill(mask.logical_not(), kHidden);
  }
  if (!call.sinks.defined()) return logits;
  const at::Tensor sinks = call.sinks.to(logits.scalar_type()).unsqueeze(1).unsqueeze(2);
  return at::cat({logits, sinks.expand_symint({call.q.sym_size(0), -1, call.q.sym_size(2), 1})}, 3);
}

// The gradient of logsumexp() is exp(logit - lse). That is NaN in a row that is all hidden, and
// too large where a huge lse has rounded the row's sum away. So the largest logit is taken out
// first.
at::Tensor lse_of(const at::Tensor& logits) {
  if (logits.sym_size(3) == 0) return logits.sum(3).add(kHidden);
  const at::Tensor largest = logits.detach().amax(3, /*keepdim=*/true);
  const at::Tensor rest = logits.sub(largest).masked_fill(largest.isinf(), 0);
  return rest.logsumexp(3).add(largest.squeeze(3));
}

}  // namespace

// repeat_interleave() would put a guard on the length that torch.export cannot prove.
at::Tensor repeat_groups(const at::Tensor& grouped, const c10::SymInt& heads) {
  if (grouped.sym_size(1) == heads) return grouped;
  if (heads == 0) return grouped.slice(1, 0, 0);
  const std::int64_t group = (heads / grouped.sym_size(1)).guard_int(__FILE__, __LINE__);
  std::vector<at::Tensor> repeated;
  for (const at::Tensor& head : grouped.split(1, 1)) repeated.insert(repeated.end(), group, head);
  return at::cat(repeated, 1);
}

at::Tensor no_lse(const at::Tensor& q) {
  return q.new_empty({1, 0, 0}, c10::promoteTypes(q.scalar_type(), at::kFloat));
}

at::Tensor in_order_of(const at::Tensor& q, const at::Tensor& out) {
  const bool is_tokens_first = q.sym_stride(1) < q.sym_stride(2);
  return is_tokens_first ? out.transpose(1, 2).contiguous().transpose(1, 2) : out.contiguous();
}

Saved unfused_attention(const Call& call, const at::Tensor& kept) {
  const at::Tensor& q = call.q;
  const at::ScalarType dtype = c10::promoteTypes(q.scalar_type(), at::kFloat);
  const auto per_query_head = [&](const at::Tensor& t) {
    return repeat_groups(t.to(dtype), q.sym_size(1));
  };

  const at::Tensor logits = logits_of(call, q.to(dtype).matmul(per_query_head(call.k).mT()));
  at::Tensor weights = at::_safe_softmax(logits, 3).slice_symint(3, 0, call.k.sym_size(2));
  if (const double p = call.dropout_p; p != 0) {
    weights = weights.mul(kept).mul(p < 1 ? 1 / (1 - p) : 0);
  }
  return {.out = weights.matmul(per_query_head(call.v)).to(q.scalar_type()),
          .lse = call.differentiable_lse ? lse_of(logits) : no_lse(q)};
}

}  // namespace tilewave::binding
