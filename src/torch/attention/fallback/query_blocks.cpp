#include "attention/fallback/query_blocks.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>

#include "attention/fallback/fused.h"
#include "attention/fallback/sequences.h"
#include "attention/fallback/unfused.h"
#include "attention/lengths.h"
#include "attention/masks.h"
#include "common/differentiate.h"

namespace tilewave::binding {
namespace {

struct Range {
  std::int64_t begin, end;

  std::int64_t size() const { return end - begin; }
};

struct Block {
  Range queries, keys;
  std::int64_t diagonal;  // The first query's own key.
  bool is_padding = false;
  std::optional<std::int64_t> sequence = std::nullopt;  // If it is one of several that are packed.
};

// The parts of a call's tensors that belong to a block. `mask` and `sinks` may be undefined. The
// inputs and their gradients are cut alike.
Inputs part_of(const Inputs& whole, const Block& block) {
  const auto cut = [](const at::Tensor& tensor, int dim, Range range) {
    return tensor.slice(dim, range.begin, range.end);
  };
  at::Tensor mask = whole.mask;
  if (mask.defined() && mask.size(2) != 1) mask = cut(mask, 2, block.queries);
  if (mask.defined() && mask.size(3) != 1) mask = cut(mask, 3, block.keys);
  return {cut(whole.q, 2, block.queries), cut(whole.k, 2, block.keys), cut(whole.v, 2, block.keys),
          mask, block.is_padding ? at::Tensor() : whole.sinks};
}

// SplitMix64's mixing of a seed and a weight's index, so that no pass needs the generator.
at::Tensor hashed(const at::Tensor& seed, const at::Tensor& rows, const at::Tensor& keys) {
  const auto odd = [](std::uint64_t bits) { return static_cast<std::int64_t>(bits); };
  const std::int64_t step = odd(0x9E37'79B9'7F4A'7C15);
  at::Tensor bits = rows.mul(step).add(seed).add(keys.mul(step));
  bits = bits.bitwise_xor(bits.bitwise_right_shift(30)).mul(odd(0xBF58'476D'1CE4'E5B9));
  return bits.bitwise_xor(bits.bitwise_right_shift(27)).mul(odd(0x94D0'49BB'1331'11EB));
}

class Blocks {
 public:
  // Lengths on a GPU are read only if it `may_wait`.
  Blocks(const Call& call, const at::Tensor& dropout, bool may_fuse, bool may_wait)
      : call_(call),
        dropout_(dropout),
        // A fused kernel's dropout could not be repeated.
        fuses_(may_fuse && call.dropout_p == 0 && has_fused_options(call)),
        inputs_(call.inputs()) {
    const Range queries{0, call.q.size(2)}, keys{0, call.k.size(2)};
    const at::Tensor &q_starts = call.q_starts, &kv_starts = call.kv_starts;
    const auto is_read = [&](const at::Tensor& t) {
      return is_readable(t) && (may_wait || t.is_cpu());
    };
    if (!call.is_packed()) {
      add_sequence(queries, keys);
    } else if (is_read(q_starts) && is_read(kv_starts)) {
      const auto q_edges = checked_starts("cu_seqlens_q", q_starts, queries.end);
      const auto kv_edges = checked_starts("cu_seqlens_k", kv_starts, keys.end);
      blocks_.push_back({{0, q_edges.front()}, {0, 0}, 0, /*is_padding=*/true});
      for (std::size_t end = 1; end < q_edges.size(); ++end) {
        add_sequence({q_edges[end - 1], q_edges[end]}, {kv_edges[end - 1], kv_edges[end]}, end - 1);
      }
      blocks_.push_back({{q_edges.back(), queries.end}, {0, 0}, 0, /*is_padding=*/true});
    } else {
      UnreadSequences& unread = unread_.emplace(call);
      inputs_.q = unread.finite_queries(inputs_.q);
      inputs_.k = unread.finite_keys(inputs_.k);
      inputs_.v = unread.finite_keys(inputs_.v);
      add_sequence(queries, keys);
    }
  }

  Saved forward() const {
    std::vector<Saved> parts;
    parts.reserve(blocks_.size());
    for (const Block& block : blocks_) parts.push_back(attend(block, part_of(inputs_, block)));
    Saved results = joined(parts, call_.q);
    if (unread_) unread_->finish(results);
    return results;
  }

  Inputs backward(Upstream upstream, bool mask_needs_grad) {
    if (unread_) {
      upstream.out = unread_->finite_queries(upstream.out);
      if (upstream.lse.defined()) upstream.lse = unread_->finite_lse_gradient(upstream.lse);
    }
    const auto zeros = [](const at::Tensor& like) {
      if (!like.defined()) return like;
      return at::zeros_like(like, c10::promoteTypes(like.scalar_type(), at::kFloat));
    };
    Inputs sums{at::zeros_like(inputs_.q), zeros(inputs_.k), zeros(inputs_.v),
                mask_needs_grad ? zeros(inputs_.mask) : at::Tensor(), zeros(inputs_.sinks)};
    for (const Block& block : blocks_) {
      const Tensors terms = gradients_of(block, upstream, mask_needs_grad);
      const Tensors targets = part_of(sums, block).list();
      for (std::size_t index = 0; index < terms.size(); ++index) {
        if (terms[index].defined()) targets[index].add_(terms[index]);
      }
    }
    if (unread_) unread_->finish(sums);
    return sums;
  }

 private:
  // A fused kernel needs many queries to fill a GPU, and only their mask takes memory. Unfused, a
  // block has several tensors of its scores alive at once.
  std::int64_t rows_per_block(std::int64_t keys) const {
    const at::Tensor& q = call_.q;
    const std::int64_t scores = q.is_cuda() ? 1 << 24 : 1 << 20;
    const std::int64_t fitting = scores / std::max<std::int64_t>(q.size(0) * q.size(1) * keys, 1);
    return fuses_ ? 1024 : std::max<std::int64_t>(fitting, 32);
  }

  // There is a block even for no queries, so that the results depend on every input.
  void add_sequence(Range queries, Range keys, std::optional<std::int64_t> sequence = {}) {
    const std::int64_t endless = queries.size() + keys.size();
    const std::int64_t left = std::min(call_.window_left.value_or(endless), endless);
    const std::int64_t right =
        call_.causal ? 0 : std::min(call_.window_right.value_or(endless), endless);
    const std::int64_t shift =
        call_.bottom_right ? keys.end - queries.end : keys.begin - queries.begin;
    const std::int64_t rows = rows_per_block(keys.size());
    for (std::int64_t first = queries.begin; first == queries.begin || first < queries.end;
         first += rows) {
      const Range own{first, std::min(first + rows, queries.end)};
      const auto inside = [&](std::int64_t key) { return std::clamp(key, keys.begin, keys.end); };
      const Range seen{inside(own.begin + shift - left), inside(own.end + shift + right)};
      blocks_.push_back(
          {own, unread_ ? keys : seen, first + shift, /*is_padding=*/false, sequence});
    }
  }

  at::Tensor positions(Range range) const {
    return at::arange(range.begin, range.end, call_.q.options().dtype(at::kLong));
  }

  // Which of its keys each of a block's queries sees, by the window and the sequences. Undefined if
  // the call has neither.
  at::Tensor visible(const Block& block) const {
    VisibleKeys seen;
    if (unread_) {
      const auto cut = [&](const at::Tensor& t) {
        return t.slice(0, block.queries.begin, block.queries.end);
      };
      seen = {cut(unread_->visible_keys().first), cut(unread_->visible_keys().limit)};
    } else if (call_.causal || call_.window_left || call_.window_right) {
      const at::Tensor diagonal =
          positions({block.diagonal, block.diagonal + block.queries.size()});
      seen = within_window(call_, diagonal,
                           {at::zeros_like(diagonal), at::full_like(diagonal, block.keys.end)});
    } else {
      return {};
    }
    const at::Tensor keys = positions(block.keys).view({1, 1, 1, block.keys.size()});
    return keys.ge(seen.first.unsqueeze(1)).logical_and(keys.lt(seen.limit.unsqueeze(1)));
  }

  // What ALiBi adds to a block's logits. Undefined without it.
  at::Tensor alibi(const Block& block) const {
    at::Tensor slopes = call_.alibi_slopes;
    if (!slopes.defined() || block.is_padding || slopes.size(0) == 0) return {};
    slopes = slopes.to(c10::promoteTypes(call_.q.scalar_type(), at::kFloat)).unsqueeze(2);
    at::Tensor diagonal = positions({block.diagonal, block.diagonal + block.queries.size()});
    if (unread_) {
      const Range& own = block.queries;
      diagonal = unread_->diagonal().slice(0, own.begin, own.end);
      const at::Tensor sequences = unread_->sequence_of_query().slice(0, own.begin, own.end);
      slopes = slopes.index_select(0, sequences.clamp(0, slopes.size(0) - 1)).transpose(0, 2);
    } else if (block.sequence && slopes.size(0) > 1) {
      slopes = slopes.narrow(0, *block.sequence, 1);
    }
    return positions(block.keys).sub(diagonal.unsqueeze(1)).abs().mul(slopes.neg().unsqueeze(3));
  }

  at::Tensor kept(const Block& block) const {
    if (call_.dropout_p == 0) return {};
    if (dropout_.scalar_type() == at::kBool) {
      return dropout_.slice(2, block.queries.begin, block.queries.end)
          .slice(3, block.keys.begin, block.keys.end);
    }
    const at::Tensor& q = call_.q;
    const at::Tensor heads = positions({0, q.size(0) * q.size(1)}).view({q.size(0), q.size(1), 1});
    const at::Tensor rows = heads.mul(q.size(2)).add(positions(block.queries)).unsqueeze(3);
    const double share = std::min(call_.dropout_p, 1 - 0x1p-53) - 0.5;
    return hashed(dropout_, rows.mul(call_.k.size(2)), positions(block.keys))
        .ge(static_cast<std::int64_t>(std::ldexp(share, 64)));
  }

  Saved attend(const Block& block, const Inputs& inputs) const {
    at::Tensor mask = inputs.mask;
    if (const at::Tensor seen = visible(block); seen.defined() && !mask.defined()) {
      mask = seen;
    } else if (seen.defined()) {
      mask = mask.is_floating_point() ? mask.where(seen, -std::numeric_limits<double>::infinity())
                                      : mask.logical_and(seen);
    }
    if (const at::Tensor bias = alibi(block); bias.defined()) {
      mask = mask.defined() ? bias.add(additive_mask(mask, inputs.q)) : bias;
    }
    Call call = call_.with({inputs.q, inputs.k, inputs.v, mask, inputs.sinks});
    call.causal = call.bottom_right = false;  // The mask now says all of these.
    call.window_left = call.window_right = std::nullopt;
    call.q_starts = call.kv_starts = call.alibi_slopes = at::Tensor();
    if (const auto out = fuses_ ? fused_attention(call) : std::nullopt) {
      return {.out = *out, .lse = no_lse(inputs.q)};
    }
    return unfused_attention(call, kept(block));
  }

  Tensors gradients_of(const Block& block, const Upstream& upstream, bool mask_needs_grad) const {
    const WithAutograd with_autograd;
    const auto leaf = [](const at::Tensor& t, bool wanted = true) {
      return t.defined() ? t.detach().requires_grad_(wanted) : t;
    };
    const auto [q, k, v, mask, sinks] = part_of(inputs_, block);
    const Inputs leaves{leaf(q), leaf(k), leaf(v), leaf(mask, mask_needs_grad), leaf(sinks)};
    const Saved results = attend(block, leaves);
    const auto cut = [&](const at::Tensor& t) {
      return t.defined() ? t.detach().slice(2, block.queries.begin, block.queries.end) : t;
    };
    return differentiate(
        {results.out, results.lse}, {cut(upstream.out), cut(upstream.lse)},
        {leaves.q, leaves.k, leaves.v, mask_needs_grad ? leaves.mask : at::Tensor(), leaves.sinks},
        /*create_graph=*/false);
  }

  const Call& call_;
  const at::Tensor& dropout_;
  bool fuses_;
  Inputs inputs_;
  std::optional<UnreadSequences> unread_;
  std::vector<Block> blocks_;
};

}  // namespace

Saved differentiable_attention(const Call& call, const at::Tensor& dropout) {
  return Blocks(call, dropout, /*may_fuse=*/false, /*may_wait=*/true).forward();
}

Saved forward_in_blocks(const Call& call, const at::Tensor& dropout) {
  return Blocks(call, dropout, /*may_fuse=*/true, /*may_wait=*/false).forward();
}

Inputs backward_in_blocks(const Call& call, const at::Tensor& dropout, const Upstream& upstream,
                          bool mask_needs_grad) {
  Call again = call;
  again.differentiable_lse = upstream.lse.defined();
  return Blocks(again, dropout, /*may_fuse=*/true, /*may_wait=*/false)
      .backward(upstream, mask_needs_grad);
}

Saved joined(const std::vector<Saved>& parts, const at::Tensor& q) {
  std::vector<at::Tensor> outs, lses;
  for (const Saved& part : parts) {
    outs.push_back(part.out.transpose(1, 2));
    lses.push_back(part.lse);
  }
  return {.out = in_order_of(q, at::cat(outs, 1).transpose(1, 2)), .lse = at::cat(lses, 2)};
}

}  // namespace tilewave::binding
