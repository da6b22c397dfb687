#include "attention/fallback/fallback.h"

#include <ATen/ops/randint.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "attention/counts.h"
#include "attention/fallback/fused.h"
#include "attention/fallback/query_blocks.h"
#include "attention/fallback/unfused.h"
#include "attention/lengths.h"
#include "attention/ops.h"
#include "attention/transforms.h"
#include "override/switch.h"

namespace tilewave::binding {
namespace {

// The operator has no forward-mode derivative, and vmap would run it once for each small sample.
bool must_be_composite(const Call& call) {
  if (call.any_input(has_tangent) || is_under("Jvp")) return true;
  constexpr std::int64_t kSmallSample = 256 * 256;
  return is_under("Vmap") && !call.is_packed() &&
         call.q.sym_size(2) * call.k.sym_size(2) <= kSmallSample;
}

Saved attend_in_one_call(const Call& call) {
  const bool is_composite = must_be_composite(call);
  if (!is_composite && !is_under_a_transform()) {
    const meter::AttentionScope scope = metered(call);
    if (const auto out = fused_attention(call)) return {*out, no_lse(call.q)};
  }
  at::Tensor seed;
  if (call.dropout_p != 0) {
    seed = at::randint(std::int64_t{1} << 62, {1}, call.q.options().dtype(at::kLong));
  }
  if (!is_composite) return forward_op(Engine::kFallback, call, seed);
  const meter::AttentionScope scope = metered(call);
  return differentiable_attention(call, seed);
}

// The tokens before the sequences, those of each sequence, and those after them.
std::vector<std::int64_t> piece_sizes(const char* name, const at::Tensor& starts,
                                      const at::Tensor& tokens) {
  std::vector<std::int64_t> sizes = checked_starts(name, starts, tokens.size(2));
  sizes.push_back(tokens.size(2));
  for (std::size_t index = sizes.size() - 1; index > 0; --index) sizes[index] -= sizes[index - 1];
  return sizes;
}

// Each sequence is then a call of its own, which a fused kernel may take whole.
Saved attend_one_by_one(const Call& call) {
  const auto q_sizes = piece_sizes("cu_seqlens_q", call.q_starts, call.q);
  const auto kv_sizes = piece_sizes("cu_seqlens_k", call.kv_starts, call.k);
  const Tensors q = call.q.split_with_sizes(q_sizes, 2);
  const Tensors k = call.k.split_with_sizes(kv_sizes, 2);
  const Tensors v = call.v.split_with_sizes(kv_sizes, 2);
  std::vector<Saved> pieces;
  for (std::size_t index = 0; index < q.size(); ++index) {
    const bool is_padding = index == 0 || index + 1 == q.size();
    const std::int64_t keys = is_padding ? 0 : kv_sizes[index];
    Call piece = call.with({q[index], k[index].slice(2, 0, keys), v[index].slice(2, 0, keys),
                            call.mask, is_padding ? at::Tensor() : call.sinks});
    if (const at::Tensor& slopes = call.alibi_slopes; slopes.defined() && slopes.size(0) != 1) {
      const auto sequence = static_cast<std::int64_t>(index) - 1;
      piece.alibi_slopes = is_padding ? at::Tensor() : slopes.narrow(0, sequence, 1);
    }
    piece.q_starts = piece.kv_starts = at::Tensor();
    pieces.push_back(attend_in_one_call(piece));
  }
  return joined(pieces, call.q);
}

}  // namespace

Saved fallback_attention(const Call& call) {
  const HandBackScope scope;
  const bool splits = call.is_packed() && !is_traced(call.q) && !is_under_a_transform() &&
                      is_readable(call.q_starts) && is_readable(call.kv_starts);
  return splits ? attend_one_by_one(call) : attend_in_one_call(call);
}

}  // namespace tilewave::binding
