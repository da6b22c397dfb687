// Packed sequences whose lengths the host does not read. Every query then meets every key, under a
// mask, and what is in one sequence must be kept from the others by hand.
#pragma once

#include <ATen/core/Tensor.h>

#include "attention/call.h"

namespace tilewave::binding {

// For each query, the first key that it sees and the key after its last.
struct VisibleKeys {
  at::Tensor first, limit;
};

// `diagonal` has each query's own key, and `keys` the range of its sequence.
VisibleKeys within_window(const Call& call, const at::Tensor& diagonal, VisibleKeys keys);

class UnreadSequences {
 public:
  explicit UnreadSequences(const Call& call);

  const VisibleKeys& visible_keys() const { return visible_; }
  const at::Tensor& diagonal() const { return diagonal_; }           // Each query's own key.
  at::Tensor sequence_of_query() const { return of_query_.sub(1); }  // Out of range in padding.

  // NaN survives a weight of 0. So each input gives up what is not finite, and its sequence is
  // noted as spoilt. Tensors are [1, heads, tokens, ...].
  at::Tensor finite_queries(const at::Tensor& tensor) { return finite(tensor, of_query_); }
  at::Tensor finite_keys(const at::Tensor& tensor) { return finite(tensor, of_key_); }

  // The same for the gradient of `lse`, which counts for nothing in padding.
  at::Tensor finite_lse_gradient(const at::Tensor& grad_lse);

  // These put NaN in spoilt sequences, and treat padding and malformed lengths as the kernels do.
  void finish(Saved& results) const;
  void finish(Inputs& grads) const;

 private:
  at::Tensor finite(const at::Tensor& tensor, const at::Tensor& pieces);

  // Piece 0 is the padding before the sequences, and the last piece that after them.
  at::Tensor of_query_, of_key_;
  at::Tensor is_sequence_, is_spoilt_;  // By piece.
  at::Tensor is_malformed_;
  at::Tensor diagonal_;
  VisibleKeys visible_;
};

}  // namespace tilewave::binding
