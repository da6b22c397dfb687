#include "attention/inputs.h"

#include <cmath>
#include <cstddef>
#include <initializer_list>
#include <vector>

#include "attention/plan/mask_blocks.h"
#include "support/elements.h"
#include "support/random.h"

namespace tilewave::test {
namespace {

using attention::Block;
using attention::kBlockSide;

// The class that an entry is drawn from.
Block class_at(Pattern pattern, const Score& score) {
  if (pattern == Pattern::kScattered) return Block::kBits;
  if (pattern == Pattern::kBias) return Block::kValues;
  const int block_row = score.query / kBlockSide;
  const int across = score.key / kBlockSide;
  // Only the first row of blocks has such rows, so that the others keep their anchors.
  if (pattern != Pattern::kBlocks && block_row == 0 && score.query % 7 == 3) return Block::kHidden;
  if (pattern == Pattern::kHoles && (block_row / 2 == 1 || across / 2 == 1)) return Block::kHidden;
  return static_cast<Block>((2 + score.batch + (3 * score.head) + (2 * block_row) + across) % 4);
}

float random_entry(const MaskKind& kind, const Score& score, Random& random) {
  const float hidden = kind.pattern == Pattern::kLowest ? lowest_of(kind.dtype) : -INFINITY;
  const Block block = class_at(kind.pattern, score);
  if (block == Block::kHidden) return hidden;
  if (block == Block::kKept) return 0;
  if (kind.pattern != Pattern::kBias && random.between(0, 2) == 0) return hidden;
  if (block == Block::kBits || kind.dtype == DType::kBool) return 0;
  return rounded(kind.dtype, random.value());
}

Array random_mask(const Problem& problem, Random& random) {
  if (!problem.mask) return Array();
  const MaskKind& kind = *problem.mask;
  Array mask(problem.sizes_along(kind.dims));
  for (std::size_t i = 0; i < mask.values.size(); ++i) {
    mask.values[i] = random_entry(kind, mask.score_at(i), random);
  }
  return mask;
}

// The first column makes the offset. The others become coarse, so that no score is rounded.
void offset_logits(const Problem& problem, Inputs& inputs) {
  constexpr double kOfKeys = 4;
  const auto rewrite = [&](Array& array, double first_column) {
    for (std::size_t i = 0; i < array.values.size(); ++i) {
      double& value = array.values[i];
      value = i % problem.head_dim == 0 ? first_column : std::round(4 * value) / 4;
    }
  };
  rewrite(inputs.q, problem.logit_offset * std::sqrt(problem.head_dim) / kOfKeys);
  rewrite(inputs.k, kOfKeys);
}

void spoil_outside(const std::vector<std::int32_t>& starts, std::initializer_list<Array*> arrays) {
  for (Array* array : arrays) {
    for (std::size_t i = 0; i < array->values.size(); ++i) {
      const int token = array->score_at(i).query;
      if (token < starts.front() || token >= starts.back()) array->values[i] = NAN;
    }
  }
}

}  // namespace

Inputs random_inputs(const Problem& problem, std::uint32_t seed) {
  Random random(seed);
  const auto make = [&](int heads, int tokens, int dim) {
    Array array({problem.batch, heads, tokens, dim});
    for (double& value : array.values) value = rounded(problem.dtype, random.value());
    return array;
  };
  Inputs inputs{.q = make(problem.heads, problem.q_len, problem.head_dim),
                .k = make(problem.kv_heads, problem.kv_len, problem.head_dim),
                .v = make(problem.kv_heads, problem.kv_len, problem.value_dim),
                .grad_out = make(problem.heads, problem.q_len, problem.value_dim),
                .mask = random_mask(problem, random),
                .sinks = Array(problem.sinks ? problem.sizes_along("h") : Sizes{}),
                .grad_lse = make(problem.grad_lse ? problem.heads : 0, problem.q_len, 1)};
  // Large enough to count beside a few hundred keys.
  for (double& sink : inputs.sinks.values) sink = problem.logit_offset + 2 + random.value();
  if (problem.logit_offset != 0) offset_logits(problem, inputs);
  if (problem.packed && !problem.is_malformed()) {
    spoil_outside(problem.packed->q, {&inputs.q, &inputs.grad_out, &inputs.grad_lse});
    spoil_outside(problem.packed->kv, {&inputs.k, &inputs.v});
  }
  return inputs;
}

}  // namespace tilewave::test
