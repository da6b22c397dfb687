#include "attention/fallback/sequences.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>

namespace tilewave::binding {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// Where each piece starts, and where the last one ends.
at::Tensor edges_of(const at::Tensor& starts, const at::Tensor& tokens) {
  const at::Tensor inner = starts.to(tokens.device(), at::kLong);
  const at::Tensor zero = inner.new_zeros({1});
  return at::cat({zero, inner, zero.add(tokens.sym_size(2))});
}

at::Tensor pieces_of(const at::Tensor& edges, const at::Tensor& tokens) {
  const at::Tensor positions = at::arange(tokens.sym_size(2), edges.options());
  return at::searchsorted(edges.slice(0, 1, -1), positions, /*out_int32=*/false, /*right=*/true);
}

// For a tensor [1, heads, tokens, ...].
at::Tensor fill_tokens(const at::Tensor& tensor, const at::Tensor& wanted, double value) {
  return tensor.masked_fill(tensor.dim() == 4 ? wanted.unsqueeze(1) : wanted, value);
}

}  // namespace

VisibleKeys within_window(const Call& call, const at::Tensor& diagonal, VisibleKeys keys) {
  constexpr std::int64_t kEndless = std::int64_t{1} << 62;
  const std::optional<std::int64_t> left = call.window_left;
  const std::optional<std::int64_t> right = call.causal ? 0 : call.window_right;
  if (left) keys.first = keys.first.maximum(diagonal.sub(std::min(*left, kEndless)));
  if (right) keys.limit = keys.limit.minimum(diagonal.add(std::min(*right, kEndless) + 1));
  return keys;
}

UnreadSequences::UnreadSequences(const Call& call) {
  const at::Tensor q_edges = edges_of(call.q_starts, call.q);
  const at::Tensor kv_edges = edges_of(call.kv_starts, call.k);
  of_query_ = pieces_of(q_edges, call.q);
  of_key_ = pieces_of(kv_edges, call.k);
  is_malformed_ = q_edges.diff().lt(0).logical_or(kv_edges.diff().lt(0)).any();

  const c10::SymInt pieces = q_edges.sym_size(0) - 1;
  const at::Tensor piece = at::arange(pieces, q_edges.options());
  is_sequence_ = piece.gt(0).logical_and(piece.lt(pieces - 1)).logical_and(~is_malformed_);
  is_spoilt_ = at::zeros_like(is_sequence_);

  const at::Tensor aligned = of_query_.add(call.bottom_right ? 1 : 0);
  diagonal_ = at::arange(call.q.sym_size(2), q_edges.options())
                  .add(kv_edges.sub(q_edges).gather(0, aligned));
  const at::Tensor limits = kv_edges.slice(0, 1).mul(is_sequence_);
  visible_ = within_window(
      call, diagonal_, {kv_edges.gather(0, of_query_).clamp_min(0), limits.gather(0, of_query_)});
}

at::Tensor UnreadSequences::finite(const at::Tensor& tensor, const at::Tensor& pieces) {
  const at::Tensor is_lost = tensor.isfinite().logical_not();
  const at::Tensor by_token = is_lost.transpose(0, 2).flatten(1).sum(1);
  const at::Tensor by_piece =
      at::zeros_like(is_spoilt_, at::kLong).scatter_add(0, pieces, by_token);
  is_spoilt_ = is_spoilt_.logical_or(by_piece.gt(0).logical_and(is_sequence_));
  return tensor.masked_fill(is_lost, 0);
}

at::Tensor UnreadSequences::finite_lse_gradient(const at::Tensor& grad_lse) {
  return finite_queries(grad_lse).mul(is_sequence_.gather(0, of_query_));
}

void UnreadSequences::finish(Saved& results) const {
  const at::Tensor is_lost = is_spoilt_.logical_or(is_malformed_).gather(0, of_query_);
  results.out = fill_tokens(results.out, is_lost, kNan);
  if (results.lse.sym_numel() == 0) return;
  const at::Tensor is_padding = is_sequence_.logical_not().gather(0, of_query_);
  results.lse = fill_tokens(results.lse, is_padding, -std::numeric_limits<double>::infinity());
  results.lse = fill_tokens(results.lse, is_lost, kNan);
}

void UnreadSequences::finish(Inputs& grads) const {
  grads.q = fill_tokens(grads.q, is_spoilt_.gather(0, of_query_), kNan);
  grads.k = fill_tokens(grads.k, is_spoilt_.gather(0, of_key_), kNan);
  grads.v = fill_tokens(grads.v, is_spoilt_.gather(0, of_key_), kNan);
  if (grads.sinks.defined()) grads.sinks = grads.sinks.masked_fill(is_spoilt_.any(), kNan);
}

}  // namespace tilewave::binding
