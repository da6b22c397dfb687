#include "attention/fallback/fallback.h"

#include <ATen/ops/randint.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "attention/call.h"
#include "attention/check/attend_checks.h"
#include "attention/fallback/fused.h"
#include "attention/fallback/query_blocks.h"
#include "attention/fallback/unfused.h"
#include "attention/ops.h"
#include "attention/transforms.h"
#include "meter/attention_scope.h"
#include "override/switch.h"

namespace tilewave::binding {
namespace {

// The operator has no forward-mode derivative, and vmap would run it once for each small sample.
bool must_be_composite(const Operands& operands) {
  const auto& [q, k, v, mask, dropout_p, causal, scale, extras] = operands;
  for (const at::Tensor* input :
       {&q, &k, &v, mask ? &*mask : &q, extras.sinks ? &*extras.sinks : &q}) {
    if (input->_fw_grad(/*level=*/0).defined()) return true;
  }
  if (is_under("Jvp")) return true;
  constexpr std::int64_t kSmallSample = 256 * 256;
  return is_under("Vmap") && !extras.q_starts && q.sym_size(2) * k.sym_size(2) <= kSmallSample;
}

// The meter takes the useful work of PyTorch's operators from the call around them.
template <typename Attend>
auto metered(const Operands& operands, const Attend& attend) {
  const auto& [q, k, v, mask, dropout_p, causal, scale, extras] = operands;
  if (extras.q_starts) return attend();
  const Call call{q, k, v, mask, 0, causal, scale, /*enable_gqa=*/true};
  const meter::AttentionScope scope(call, {extras.left, extras.right, extras.bottom_right});
  return attend();
}

Saved attend_in_one_call(const Operands& operands) {
  const at::Tensor& q = operands.q;
  const bool is_composite = must_be_composite(operands);
  if (!is_composite && !is_under_a_transform()) {
    if (const auto out = metered(operands, [&] { return fused_attention(operands); })) {
      return {.out = *out, .lse = no_lse(q), .dropout_state = {}};
    }
  }
  at::Tensor seed;
  if (operands.dropout_p != 0) {
    seed = at::randint(std::int64_t{1} << 62, {1}, q.options().dtype(at::kLong));
  }
  if (!is_composite) return fallback_op(operands, seed);
  return metered(operands, [&] { return differentiable_attention(operands, seed); });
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
Saved attend_one_by_one(const Operands& operands, const at::Tensor& q_starts,
                        const at::Tensor& kv_starts) {
  const auto q_sizes = piece_sizes("cu_seqlens_q", q_starts, operands.q);
  const auto kv_sizes = piece_sizes("cu_seqlens_k", kv_starts, operands.k);
  const std::vector<at::Tensor> q = operands.q.split_with_sizes(q_sizes, 2);
  const std::vector<at::Tensor> k = operands.k.split_with_sizes(kv_sizes, 2);
  const std::vector<at::Tensor> v = operands.v.split_with_sizes(kv_sizes, 2);
  std::vector<Saved> pieces;
  for (std::size_t index = 0; index < q.size(); ++index) {
    const bool is_padding = index == 0 || index + 1 == q.size();
    const std::int64_t keys = is_padding ? 0 : kv_sizes[index];
    const Extras& given = operands.extras;
    const Extras extras{.left = given.left,
                        .right = given.right,
                        .bottom_right = given.bottom_right,
                        .softcap = given.softcap,
                        .sinks = is_padding ? std::nullopt : given.sinks,
                        .deterministic = given.deterministic,
                        .differentiable_lse = given.differentiable_lse};
    pieces.push_back(attend_in_one_call(
        {q[index], k[index].slice(2, 0, keys), v[index].slice(2, 0, keys), operands.mask,
         operands.dropout_p, operands.causal, operands.scale, extras}));
  }
  return joined(pieces, operands.q);
}

}  // namespace

Saved fallback_attention(const Operands& operands) {
  const HandBackScope scope;
  Operands whole = operands;
  Extras& extras = whole.extras;
  if (!extras.q_starts) return attend_in_one_call(whole);
  if (!extras.kv_starts) extras.kv_starts = extras.q_starts;
  const bool is_eager = !is_traced(whole.q) && !is_under_a_transform();
  return is_eager && is_readable(*extras.q_starts) && is_readable(*extras.kv_starts)
             ? attend_one_by_one(whole, *extras.q_starts, *extras.kv_starts)
             : attend_in_one_call(whole);
}

}  // namespace tilewave::binding
