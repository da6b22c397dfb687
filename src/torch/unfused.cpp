#include "unfused.h"

#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/searchsorted.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "attend_checks.h"
#include "call.h"
#include "meter/attention_scope.h"

namespace tilewave::binding {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

at::Tensor positions(const at::Tensor& tokens) {
  return at::arange(tokens.sym_size(2), tokens.options().dtype(at::kLong));
}

// Whether a key is outside the band. `diagonal` has each query's own key.
at::Tensor outside_band(const Operands& operands, const at::Tensor& diagonal) {
  constexpr std::int64_t kNoLimit = std::numeric_limits<std::int64_t>::max();
  const at::Tensor ahead = positions(operands.k).sub(diagonal.unsqueeze(1));
  const std::int64_t right = operands.causal ? 0 : operands.extras.right.value_or(kNoLimit);
  return ahead.gt(right).logical_or(ahead.lt(-operands.extras.left.value_or(kNoLimit)));
}

// The sinks, if any, are the last column.
at::Tensor logits_of(const Operands& operands, const at::Tensor& scores) {
  const auto& [q, k, v, mask, dropout_p, causal, scale, extras] = operands;
  at::Tensor logits = scores.mul(scale_of(operands));
  if (extras.softcap != 0) logits = logits.div(extras.softcap).tanh().mul(extras.softcap);
  if (mask) {
    logits = mask->is_floating_point() ? logits.add(*mask)
                                       : logits.masked_fill(mask->logical_not(), kHidden);
  }
  if (causal || extras.left || extras.right) {
    const c10::SymInt shift = extras.bottom_right ? k.sym_size(2) - q.sym_size(2) : 0;
    logits = logits.masked_fill(outside_band(operands, positions(q).add(shift)), kHidden);
  }
  if (!extras.sinks) return logits;
  const at::Tensor sinks = extras.sinks->to(logits.scalar_type()).unsqueeze(1).unsqueeze(2);
  return at::cat({logits, sinks.expand_symint({q.sym_size(0), -1, q.sym_size(2), 1})}, 3);
}

// The gradient of logsumexp() would be NaN in a row that is all hidden.
at::Tensor lse_of(const at::Tensor& logits) {
  const at::Tensor is_empty = logits.isneginf().all(3);
  return logits.masked_fill(is_empty.unsqueeze(3), 0).logsumexp(3).masked_fill(is_empty, kHidden);
}

// repeat_interleave() would put a guard on the length that torch.export cannot prove.
at::Tensor repeat_groups(const at::Tensor& grouped, const c10::SymInt& heads) {
  if (grouped.sym_size(1) == heads) return grouped;
  if (heads == 0) return grouped.slice(1, 0, 0);
  const std::int64_t group = (heads / grouped.sym_size(1)).guard_int(__FILE__, __LINE__);
  std::vector<at::Tensor> repeated;
  for (const at::Tensor& head : grouped.split(1, 1)) repeated.insert(repeated.end(), group, head);
  return at::cat(repeated, 1);
}

Saved attend_densely(const Operands& operands, const at::Tensor& kept) {
  const at::Tensor& q = operands.q;
  const Extras& extras = operands.extras;
  const Call call{.query = q,
                  .key = operands.k,
                  .value = operands.v,
                  .attn_mask = operands.mask,
                  .is_causal = operands.causal,
                  .scale = operands.scale,
                  .enable_gqa = true};
  const meter::AttentionScope scope(call, {extras.left, extras.right, extras.bottom_right});
  const at::ScalarType dtype = c10::promoteTypes(q.scalar_type(), at::kFloat);
  const auto per_query_head = [&](const at::Tensor& t) {
    return repeat_groups(t.to(dtype), q.sym_size(1));
  };

  const at::Tensor logits =
      logits_of(operands, q.to(dtype).matmul(per_query_head(operands.k).mT()));
  at::Tensor weights = at::_safe_softmax(logits, 3).slice_symint(3, 0, operands.k.sym_size(2));
  if (const double p = operands.dropout_p; kept.defined()) {
    weights = weights.mul(kept).mul(p < 1 ? 1 / (1 - p) : 0);
  } else {
    weights = at::dropout(weights, p, /*train=*/true);
  }
  return {.out = weights.matmul(per_query_head(operands.v)).to(q.scalar_type()),
          .lse = extras.differentiable_lse ? lse_of(logits) : logits.new_empty({1, 0, 0}),
          .dropout_state = {}};
}

// The tokens before the sequences, those of each sequence, and those after them.
std::vector<std::int64_t> pieces_of(const char* name, const at::Tensor& starts,
                                    const at::Tensor& tokens) {
  std::vector<std::int64_t> sizes = checked_starts(name, starts, tokens.size(2));
  sizes.push_back(tokens.size(2));
  for (std::size_t index = sizes.size() - 1; index > 0; --index) sizes[index] -= sizes[index - 1];
  return sizes;
}

Saved attend_one_by_one(const Operands& operands, const at::Tensor& q_starts,
                        const at::Tensor& kv_starts) {
  const auto q_sizes = pieces_of("cu_seqlens_q", q_starts, operands.q);
  const auto kv_sizes = pieces_of("cu_seqlens_k", kv_starts, operands.k);
  const std::vector<at::Tensor> q = operands.q.split_with_sizes(q_sizes, 2);
  const std::vector<at::Tensor> k = operands.k.split_with_sizes(kv_sizes, 2);
  const std::vector<at::Tensor> v = operands.v.split_with_sizes(kv_sizes, 2);
  std::vector<at::Tensor> outs, lses;
  for (std::size_t index = 0; index < q.size(); ++index) {
    const bool is_outside = index == 0 || index + 1 == q.size();
    const std::int64_t keys = is_outside ? 0 : kv_sizes[index];
    Extras extras = operands.extras;
    if (is_outside) extras.sinks.reset();
    const Saved piece =
        attend_densely({q[index], k[index].slice(2, 0, keys), v[index].slice(2, 0, keys),
                        operands.mask, operands.dropout_p, operands.causal, operands.scale, extras},
                       {});
    outs.push_back(piece.out.transpose(1, 2));
    lses.push_back(piece.lse);
  }
  return {.out = at::cat(outs, 1).transpose(1, 2), .lse = at::cat(lses, 2), .dropout_state = {}};
}

// For lengths that cannot be read, as in a trace: a mask over all the tokens keeps sequences apart.
Saved attend_under_a_mask(const Operands& operands, const at::Tensor& q_starts,
                          const at::Tensor& kv_starts) {
  const auto on_device = [&](const at::Tensor& starts) {
    return starts.to(operands.q.device(), at::kLong).contiguous();
  };
  const at::Tensor q_edges = on_device(q_starts), kv_edges = on_device(kv_starts);
  const auto next_edge = [](const at::Tensor& edges, const at::Tensor& tokens) {
    return at::searchsorted(edges, positions(tokens), /*out_int32=*/false, /*right=*/true);
  };
  const at::Tensor next = next_edge(q_edges, operands.q);
  const c10::SymInt last = q_edges.sym_size(0) - 1;
  const at::Tensor is_outside = next.eq(0).logical_or(next.gt(last));
  const at::Tensor aligned = next.sub(operands.extras.bottom_right ? 0 : 1).clamp(0, last);
  const at::Tensor diagonal = positions(operands.q).add(kv_edges.sub(q_edges).gather(0, aligned));
  const at::Tensor hidden = next.unsqueeze(1)
                                .ne(next_edge(kv_edges, operands.k))
                                .logical_or(is_outside.unsqueeze(1))
                                .logical_or(outside_band(operands, diagonal));
  Extras extras = operands.extras;
  extras.left = extras.right = std::nullopt;
  Saved saved = attend_densely({operands.q, operands.k, operands.v, hidden.logical_not(),
                                operands.dropout_p, /*causal=*/false, operands.scale, extras},
                               {});
  if (extras.differentiable_lse) saved.lse = saved.lse.masked_fill(is_outside, kHidden);
  return saved;
}

bool is_unreadable(const at::Tensor& starts) {
  if (is_traced(starts) || starts.is_meta()) return true;
  if (!is_transformed(starts)) return false;
  // A wrapper does not show what is inside it: maybe a fake tensor, or lengths that vmap varies.
  if (c10::impl::dispatch_mode_enabled()) return true;
  try {
    starts.select(0, 0).item();
    return false;
  } catch (const c10::Error&) {
    return true;
  }
}

Saved attend_as_packed(const Operands& operands, const at::Tensor& kept) {
  if (!operands.extras.q_starts) return attend_densely(operands, kept);
  const at::Tensor& q_starts = *operands.extras.q_starts;
  const at::Tensor kv_starts = operands.extras.kv_starts.value_or(q_starts);
  if (is_traced(operands.q) || is_unreadable(q_starts) || is_unreadable(kv_starts)) {
    return attend_under_a_mask(operands, q_starts, kv_starts);
  }
  return attend_one_by_one(operands, q_starts, kv_starts);
}

}  // namespace

Saved unfused_attention(const Operands& operands, const at::Tensor& kept) {
  Saved saved = attend_as_packed(operands, kept);
  // Models that put tokens first count on a result that does.
  if (operands.q.sym_stride(1) < operands.q.sym_stride(2)) {
    saved.out = saved.out.transpose(1, 2).contiguous().transpose(1, 2);
  }
  return saved;
}

}  // namespace tilewave::binding
