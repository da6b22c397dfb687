#include "meter/pairs.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gt.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "common/tensors.h"
#include "meter/attribution.h"
#include "meter/named_masks.h"
#include "meter/shared_counts.h"
#include "meter/unobserved.h"

namespace tilewave::binding::meter {
namespace {

// -10,000, the mildest of the numbers that people write for "hidden", as bfloat16 rounds it.
constexpr double kHighestHiding = -9984;

// Each piece of a mask costs the host eight operators, so one of 8,192 x 8,192 is a single piece.
constexpr std::int64_t kFlagsAtOnce = 1 << 26;

// PyTorch sums booleans by way of an int64 copy, eight times their size. So these are added eight
// at a time as the bytes of an int64, in runs too short for a byte to overflow.
class Flags {
 public:
  Flags(c10::IntArrayRef sizes, c10::Device device) {
    const std::int64_t count = c10::multiply_integers(sizes);
    const std::int64_t runs = (count + kRunBytes - 1) / kRunBytes;
    bytes_ = at::empty({runs * kRunBytes}, at::device(device).dtype(at::kBool));
    if (count % kRunBytes != 0) bytes_.slice(0, count).zero_();
    flags = bytes_.slice(0, 0, count).view(sizes);
  }

  at::Tensor count() const {
    return bytes_.view(at::kLong).view({-1, kRunBytes / 8}).sum(1).view(at::kByte).sum();
  }

  at::Tensor flags;

 private:
  static constexpr std::int64_t kRunBytes = 512;
  at::Tensor bytes_;
};

// Sets `repeats` to how many of the call's pairs each counted one stands for.
at::Tensor count_in_entries(at::Tensor mask, const AttentionSizes& sizes, std::int64_t& repeats) {
  while (mask.dim() < 2) mask = mask.unsqueeze(0);
  mask = unexpanded(mask, mask.dim());
  const auto& [left, right, bottom_right] = sizes.band;
  c10::DimVector shape(mask.sizes());
  std::int64_t& rows = shape[shape.size() - 2];
  if (left || right) {
    rows = sizes.q_len;
    shape.back() = sizes.kv_len;
    mask = mask.expand(shape);
  }
  repeats = sizes.heads * sizes.q_len * sizes.kv_len / mask.numel();

  const std::int64_t farthest = sizes.q_len + sizes.kv_len;
  const std::int64_t at_once = std::max<std::int64_t>(kFlagsAtOnce / (mask.numel() / rows), 1);
  at::Tensor total;
  for (std::int64_t first = 0; first < mask.size(-2); first += at_once) {
    const at::Tensor part = mask.slice(-2, first, first + at_once);
    Flags visible(part.sizes(), part.device());
    if (part.scalar_type() == at::kBool) {
      visible.flags.copy_(part);
    } else {
      at::gt_out(visible.flags, part, kHighestHiding);
    }
    const std::int64_t diagonal = first + (bottom_right ? sizes.kv_len - sizes.q_len : 0);
    if (right) visible.flags.tril_(diagonal + std::min(*right, farthest));
    if (left) visible.flags.triu_(diagonal - std::min(*left, farthest));
    total = total.defined() ? total.add_(visible.count()) : visible.count();
  }
  return total;
}

at::Tensor count_in_summary(const at::Tensor& summary, const AttentionSizes& sizes) {
  using Side = std::optional<std::int64_t>;
  static const auto op =
      c10::Dispatcher::singleton()
          .findSchemaOrThrow("tilewave::_count_pairs", "")
          .typed<at::Tensor(const at::Tensor&, std::int64_t, std::int64_t, Side, Side, bool)>();
  const auto& [left, right, bottom_right] = sizes.band;
  return op.call(summary, sizes.q_len, sizes.kv_len, left, right, bottom_right);
}

at::Tensor count_anew(const at::Tensor& mask, const AttentionSizes& sizes) {
  const Unobserved unobserved;
  if (sizes.heads == 0 || sizes.q_len == 0 || sizes.kv_len == 0) return at::zeros({}, at::kLong);
  std::int64_t repeats = 1;
  at::Tensor count;
  if (mask.scalar_type() == at::kInt) {
    repeats = sizes.heads / (mask.size(0) * mask.size(1));
    count = count_in_summary(mask, sizes);
  } else {
    count = count_in_entries(mask, sizes, repeats);
  }
  return repeats == 1 ? count : count.mul_(repeats);
}

std::vector<std::int64_t> numbers_of(const AttentionSizes& sizes) {
  const auto& [left, right, bottom_right] = sizes.band;
  return {sizes.heads,       sizes.q_len,        sizes.kv_len,
          left.value_or(-1), right.value_or(-1), bottom_right ? 1 : 0};
}

DeviceValues find_or_count(const at::Tensor& mask, const AttentionSizes& sizes,
                           const MaskStates& states) {
  if (DeviceValues count = find_count(states)) return count;
  if (!DeviceValues::can_read(mask.device())) return {};
  DeviceValues count = DeviceValues::of({count_anew(mask, sizes)});
  keep_count(states, count);
  return count;
}

}  // namespace

DeviceValues count_visible(const at::Tensor& mask, const AttentionSizes& sizes) {
  MaskStates states;
  if (thread_marks().refilling == 0) {
    states.push_back(MaskState::of_contents({mask}, numbers_of(sizes)));
  }
  return find_or_count(mask, sizes, states);
}

DeviceValues count_for_operator(const at::Tensor& mask, const at::Tensor& query,
                                const AttentionSizes& sizes, bool is_forward) {
  const std::vector<std::int64_t> numbers = numbers_of(sizes);
  // Inductor refills its buffers with no change of version, but not those that it has saved.
  MaskState saved({mask, query}, numbers);
  saved.is_for_backward = true;
  if (!is_forward) return find_or_count(mask, sizes, {saved});
  DeviceValues count = find_or_count(mask, sizes, take_named_mask(query.device(), numbers));
  saved.keep(count);
  return count;
}

void depend_on_pairs(Entry& entry, Flops useful_per_pair, std::function<DeviceValues()> count) {
  entry.dependence = {.values = std::move(count),
                      .work = [=, bound = entry.work, executed = entry.executed_per_pair](
                                  const Integers& values) -> std::optional<Work> {
                        if (is_stale(values)) {
                          share_by_contents(false);
                          return std::nullopt;
                        }
                        const auto pairs = static_cast<Flops>(values[0][0]);
                        return Work{.useful = pairs * useful_per_pair,
                                    .conventional = bound.conventional,
                                    .executed = executed != 0 ? pairs * executed : bound.executed};
                      },
                      .if_unread = Basis::kUnreadMask};
}

}  // namespace tilewave::binding::meter
