#include "meter/named_masks.h"

#include <atomic>
#include <cstddef>
#include <utility>

#include "meter/attribution.h"

namespace tilewave::binding::meter {
namespace {

// It holds no tensor, so a graph frees its inputs as early as it would without a meter.
struct MaskNames {
  std::vector<MaskStates> masks;
  std::vector<std::int64_t> order;
  std::size_t taken = 0;
};

thread_local MaskNames mask_names;

}  // namespace

void name_masks(std::vector<std::int64_t> order, const std::vector<std::string>& expressions,
                const std::vector<std::vector<at::Tensor>>& inputs) {
  static std::atomic<std::int64_t> serial = 0;
  std::vector<MaskStates> masks(expressions.size());
  for (std::size_t index = 0; index < masks.size(); ++index) {
    // The first serves even if the inputs have no versions, as in inference mode.
    masks[index].push_back(MaskState({}, {++serial}));
    if (expressions[index].empty() || thread_marks().refilling > 0) continue;
    masks[index].push_back(
        MaskState::of_contents(inputs.at(index), {}, expressions[index]).frozen());
  }
  mask_names = {.masks = std::move(masks), .order = std::move(order)};
}

void drop_mask_names() { mask_names = {}; }

MaskStates take_named_mask(c10::Device device, const std::vector<std::int64_t>& numbers,
                           const std::string& text) {
  if (mask_names.taken == mask_names.order.size()) return {};
  const std::int64_t index = mask_names.order[mask_names.taken++];
  if (index < 0) return {};
  MaskStates states = mask_names.masks.at(index);
  for (MaskState& state : states) state.add_call(device, numbers, text);
  return states;
}

}  // namespace tilewave::binding::meter
