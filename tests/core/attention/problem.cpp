#include "attention/problem.h"

#include <algorithm>
#include <array>
#include <cstddef>

#include "runtime/dtype.h"

namespace tilewave::test {
namespace {

void print(std::ostream& stream, const char* name, const std::vector<std::int32_t>& starts) {
  constexpr std::size_t kMostShown = 10;
  stream << ", " << name << " start at";
  for (std::size_t i = 0; i < std::min(starts.size(), kMostShown); ++i) stream << ' ' << starts[i];
  if (starts.size() > kMostShown) stream << " ...";
}

void print_extras(std::ostream& stream, const Problem& problem) {
  if (problem.window.left) stream << ", left " << *problem.window.left;
  if (problem.window.right) stream << ", right " << *problem.window.right;
  if (problem.bottom_right) stream << ", bottom right";
  if (problem.packed) {
    print(stream, "queries", problem.packed->q);
    print(stream, "keys", problem.packed->kv);
  }
  if (problem.softcap != 0) stream << ", softcap " << problem.softcap;
  if (problem.logit_offset != 0) stream << ", logits near " << problem.logit_offset;
  stream << (problem.sinks ? ", sinks" : "") << (problem.grad_lse ? ", grad_lse" : "");
}

}  // namespace

AttentionOptions Problem::options() const {
  AttentionOptions options{
      .causal = causal,
      .dropout = {.probability = dropout, .seed = kDropoutSeed, .offset = kDropoutOffset},
      .deterministic = deterministic,
      .window = window,
      .bottom_right = bottom_right,
      .softcap = softcap};
  if (packed) options.packed = PackedSequences{.count = std::ssize(packed->q) - 1};
  return options;
}

bool Problem::is_malformed() const {
  const auto is_bad = [](const std::vector<std::int32_t>& starts, int length) {
    return !std::ranges::is_sorted(starts) || starts.front() < 0 || starts.back() > length;
  };
  return packed && (is_bad(packed->q, q_len) || is_bad(packed->kv, kv_len));
}

std::optional<Sequence> Problem::sequence_of(int query) const {
  if (!packed) return Sequence{0, 0, q_len, 0, kv_len};
  const auto& [q, kv] = *packed;
  for (int i = 0; i + 1 < std::ssize(q); ++i) {
    if (q[i] <= query && query < q[i + 1]) return Sequence{i, q[i], q[i + 1], kv[i], kv[i + 1]};
  }
  return std::nullopt;
}

bool Problem::sees(const Sequence& sequence, int query, int key) const {
  if (key < sequence.kv_begin || key >= sequence.kv_end) return false;
  const int diagonal = bottom_right ? sequence.kv_end - (sequence.q_end - query)
                                    : sequence.kv_begin + (query - sequence.q_begin);
  if (causal && key > diagonal) return false;
  return (!window.left || diagonal - key <= *window.left) &&
         (!window.right || key - diagonal <= *window.right);
}

std::ostream& operator<<(std::ostream& stream, const Problem& problem) {
  constexpr std::array kPatterns{"scattered", "blocks", "holes", "bias", "lowest"};
  constexpr std::array kLayouts{"contiguous", "expanded", "transposed", "shifted"};
  stream << "batch " << problem.batch << ", heads " << problem.heads << " / " << problem.kv_heads
         << ", " << problem.q_len << " x " << problem.kv_len << ", dims " << problem.head_dim
         << " / " << problem.value_dim << ", " << dtype_name(problem.dtype)
         << (problem.causal ? ", causal" : "") << (problem.deterministic ? ", deterministic" : "");
  if (const auto& mask = problem.mask) {
    stream << ", " << dtype_name(mask->dtype) << " mask [" << mask->dims << "] ("
           << kPatterns.at(static_cast<int>(mask->pattern)) << ", "
           << kLayouts.at(static_cast<int>(mask->layout)) << ')';
  }
  if (problem.grad_mask) stream << ", grad_mask [" << *problem.grad_mask << ']';
  if (problem.dropout > 0) stream << ", dropout " << problem.dropout;
  print_extras(stream, problem);
  return stream << (problem.seed_on_device ? ", seed on the device" : "");
}

}  // namespace tilewave::test
