// The operators with which python/tilewave/_flex serves FlexAttention.
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <tuple>

#include "attention/check.h"
#include "attention/launch.h"
#include "tilewave/slots.h"

namespace tilewave::binding {
namespace {

Problem why_flex_is_refused(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) {
  const Call call{q, k, v};
  return why_invalid(call) ? "invalid arguments" : why_not_own_op(call);
}

// Returns the summary, and the SlotScores as rows of int32.
std::tuple<at::Tensor, at::Tensor> assign_flex_slots(
    const at::Tensor& partial_counts, const at::Tensor& partial_columns,
    const std::optional<at::Tensor>& full_counts, const std::optional<at::Tensor>& full_columns,
    std::array<std::int64_t, 4> sizes, std::array<std::int64_t, 2> block, std::int64_t slots) {
  const auto [batch, heads, down, across] = MaskSummary::blocks_of(sizes);
  const std::int64_t blocks = std::max<std::int64_t>(batch * heads * down * across, 1);
  std::int64_t words = kSparseWordsPerBlock + (((slots * kWordsPerSlot) + blocks - 1) / blocks);
  if (words == MaskSummary::kWordsPerBlock) ++words;
  const at::Tensor summary = partial_counts.new_empty({batch, heads, down, across, words});
  const at::Tensor scores = partial_counts.new_empty({slots + 1, sizeof(SlotScores) / 4});
  launch_slot_assignment({sizes, block, partial_counts, partial_columns,
                          full_counts.value_or(at::Tensor()), full_columns.value_or(at::Tensor())},
                         summary, scores);
  return {summary, scores};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def("_why_flex_is_refused", &why_flex_is_refused);
  library.def("_assign_slots", &assign_flex_slots);
  library.def(
      "_summarise_slots(Tensor visible, int first, Tensor scores, Tensor(a!) summary) -> ()",
      &launch_slot_summary);
}

}  // namespace tilewave::binding
