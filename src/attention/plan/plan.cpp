#include "attention/plan/plan.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "attention/plan/choices.h"
#include "attention/plan/head_split.h"
#include "attention/plan/tuning.h"
#include "attention/plan/work_order.h"

namespace tilewave::attention {
namespace {

std::int64_t rows_of(const Shape& shape, int heads, int length) {
  return std::int64_t{shape.batch} * heads * length;
}

std::int64_t padded_rows_of(const Request& request, int heads, int length) {
  return rows_of(request.shape, heads, padded_length(length, request.segments));
}

ForwardPlan plan_tiled_forward(const Request& request) {
  const int tuning = choose_forward_tuning(request);
  const int tile_queries = 64 * kForwardTunings.at(tuning).warpgroups;
  const Schedule schedule = schedule_by_query(request, tile_queries);
  Divider workspace;
  return {.tuning = tuning,
          .schedule = schedule,
          .counter = workspace.take<unsigned>(1),
          .mask = plan_mask(request, {.by_query = true}, workspace),
          .packing = plan_packing(request, workspace, schedule, tile_queries),
          .workspace_bytes = workspace.bytes()};
}

// Only the keys that are seen count, so a call that is causal from the top left never decodes.
bool is_decoding(const Request& request) {
  const int q_len = request.shape.q_len;
  if (request.dropout || request.alibi || request.is_packed() || q_len > DecodePlan::kRows ||
      request.shape.widest_dim() > kDecodeTunings.back().head_dim) {
    return false;
  }
  return key_tiles_of(request.whole(), 0, q_len, 1).size() >= 8 * q_len;
}

// How the keys are split decides the rounding. So a deterministic call goes by its lengths alone:
// enough splits for a small batch, yet long ones, so that their results stay smaller than k and v.
int tiles_per_split_of(const Request& request, int tiles, int items, int blocks_per_sm) {
  if (request.deterministic) return std::max({ceil_div(tiles, 32), request.shape.q_len, 8});
  // Memory is saturated a little before every SM has a block.
  const int wanted_splits = items >= kSms * 7 / 8 ? 1 : kSms * blocks_per_sm / items;
  return std::max(ceil_div(tiles, wanted_splits), 4);
}

DecodePlan plan_decode(const Request& request) {
  const Shape& shape = request.shape;
  const auto tuning = std::ranges::find_if(
      kDecodeTunings, [&](const auto& entry) { return entry.head_dim >= shape.widest_dim(); });
  // Packed heads skip the same tiles, so they must share their mask.
  const bool packs = !request.mask || request.mask->heads == 1;
  const int packed_heads = packs && shape.group() < (1 << 20) ? shape.group() : 1;
  const int row_tiles = ceil_div(packed_heads * shape.q_len, DecodePlan::kRows);
  const int items = shape.batch * (shape.heads / packed_heads) * row_tiles;

  const Tiles keys = key_tiles_of(request.whole(), 0, shape.q_len, DecodePlan::kKeys);
  const int tiles = keys.size();
  const int tiles_per_split = tiles_per_split_of(request, tiles, items, tuning->blocks_per_sm);
  const int splits = ceil_div(tiles, tiles_per_split);
  const std::int64_t partial_rows =
      splits > 1 ? splits * rows_of(shape, shape.heads, shape.q_len) : 0;
  Divider workspace;
  return {.tuning = static_cast<int>(tuning - kDecodeTunings.begin()),
          .packed_heads = packed_heads,
          .row_tiles = row_tiles,
          .items = items,
          .keys = keys,
          .splits = splits,
          .tiles_per_split = tiles_per_split,
          .partial_out = workspace.take<float>(partial_rows * shape.value_dim),
          .partial_totals = workspace.take<std::array<float, 2>>(partial_rows),
          .mask = plan_mask(request, {}, workspace),
          .workspace_bytes = workspace.bytes()};
}

// If batch x heads is under the number of SMs, the general kernels take one wave as well.
bool is_small(const Request& request) {
  const Shape& shape = request.shape;
  return request.mask && request.mask->additive && !request.has_extras() && !request.dropout &&
         !request.deterministic && shape.group() == 1 &&
         std::max({shape.q_len, shape.kv_len, shape.widest_dim()}) <= SmallPlan::kSide &&
         std::int64_t{shape.batch} * shape.heads >= kSms;
}

SmallPlan plan_small(const Request& request, int blocks_per_sm) {
  Divider workspace;
  return {.splits = std::clamp(kSms * blocks_per_sm / request.shape.heads, 1, request.shape.batch),
          .mask = {},
          .mask_gradient = plan_mask_gradient(request, workspace),
          .packing = {},
          .workspace_bytes = workspace.bytes()};
}

BackwardPlan plan_tiled_backward(const Request& request) {
  const Shape& shape = request.shape;
  const int index = choose_backward_tuning(request);
  const BackwardTuning& tuning = kBackwardTunings.at(index);
  const int walked = request.deterministic ? shape.group() : heads_per_item(request, tuning);
  const bool relays = tuning.dq_mode == DqMode::kRelayed;
  // Two terms have the same sum in either order.
  const bool ordered = relays ? shape.kv_len > tuning.tile_keys
                              : request.deterministic && shape.kv_len > 2 * tuning.tile_keys;
  const std::int64_t queries = rows_of(shape, shape.heads, shape.q_len);
  const std::int64_t strips = padded_rows_of(request, shape.heads, shape.q_len) / 16;
  const int summed_kv_heads = walked < shape.group() ? shape.kv_heads : 0;
  const bool wide = is_wide(tuning.head_dim);
  const bool may_overflow = request.dtype == DType::kFloat16;
  const Schedule schedule = ordered ? ordered_schedule(request, tuning, walked)
                                    : schedule_by_key(request, tuning.tile_keys, walked);

  // If dQ is summed, only postprocess writes grad_q. So its memory can hold what nothing reads
  // after that. The sinks' gradient reads delta. And a mask's gradient may run the pass twice, in
  // which case the second run reads the mask's summary.
  const Orientations orientations{.by_query = wide, .by_key = !wide};
  const std::int64_t shifts = request.has_lse_parts ? 0 : queries;
  const std::size_t room = tuning.dq_mode == DqMode::kSummed ? request.grad_q_bytes : 0;
  Divider grad_q(/*is_of_grad_q=*/true);
  const Region borrowed_delta = grad_q.take<float>(queries);
  const Region borrowed_shifts = grad_q.take<std::array<float, 2>>(shifts);
  const bool borrows_rows = grad_q.bytes() <= room && !request.sinks;
  const MaskPlan borrowed_mask = plan_mask(request, orientations, grad_q);
  const bool borrows_mask = grad_q.bytes() <= room && request.grad_mask_entries == 0;

  Divider workspace;
  const auto sums = [&](int heads, int length, int columns) {
    return workspace.take<float>(
        padded_rows_of(request, heads, length) * ceil_div(columns, 16) * 16, kCacheLineBytes);
  };
  return {.tuning = index,
          .wide = wide,
          .schedule = schedule,
          .stagger = relays ? stagger_of(shape, tuning, schedule, walked) : Stagger{},
          .walk = relays || ordered ? Walk::kBack : fastest_walk(request, tuning, walked),
          .heads_per_item = walked,
          .q_sums = sums(tuning.dq_mode == DqMode::kSummed ? shape.heads : 0, shape.q_len,
                         shape.head_dim),
          .k_sums = sums(summed_kv_heads, shape.kv_len, shape.head_dim),
          .v_sums = sums(summed_kv_heads, shape.kv_len, shape.value_dim),
          .counter = workspace.take<unsigned>(1),
          .semaphores = workspace.take<int>(
              ordered || relays ? 2 * blocks_per_item(tuning.head_dim) * strips : 0),
          .overflows = workspace.take<float>(may_overflow ? 1 : 0),
          .zeroed_bytes = workspace.bytes(),
          .relayed_sums = sums(relays && ordered ? shape.heads : 0, shape.q_len, shape.head_dim),
          .delta = borrows_rows ? borrowed_delta : workspace.take<float>(queries),
          .shifts = borrows_rows ? borrowed_shifts : workspace.take<std::array<float, 2>>(shifts),
          .mask = borrows_mask ? borrowed_mask : plan_mask(request, orientations, workspace),
          .mask_gradient = plan_mask_gradient(request, workspace),
          .packing = plan_packing(request, workspace, {}, 0, schedule, tuning.tile_keys,
                                  ordered ? schedule.cohort : 1),
          .workspace_bytes = workspace.bytes()};
}

Float32Plan plan_float32(const Request& request, bool backward) {
  const Shape& shape = request.shape;
  const int head_dim = shape.widest_dim() <= 64 ? 64 : 128;
  const int backward_heads = backward ? shape.heads : 0;
  constexpr int kRows = Float32Plan::kOwnRows;
  const Schedule by_query = schedule_by_query(request, kRows);
  const Schedule by_key = schedule_by_key(request, kRows, shape.group());
  Divider workspace;
  const auto row_values = [&](int heads, int length) {
    return workspace.take<float>(padded_rows_of(request, heads, length));
  };
  const auto split = [&](int heads, int length, int columns, bool borrows = false) {
    const std::int64_t halves = borrows ? 0 : 2 * rows_of(shape, heads, length) * columns;
    return Float32Plan::Split{.halves = workspace.take<std::uint16_t>(halves, kCacheLineBytes),
                              .units = row_values(heads, length)};
  };
  const bool borrows = backward && shape.head_dim == shape.value_dim;
  return {.head_dim = head_dim,
          .by_query = by_query,
          .by_key = by_key,
          .q = split(shape.heads, shape.q_len, shape.head_dim),
          .k = split(shape.kv_heads, shape.kv_len, shape.head_dim, borrows),
          .v = split(shape.kv_heads, shape.kv_len, shape.value_dim, borrows),
          .grad_out = split(backward_heads, shape.q_len, shape.value_dim),
          .delta = row_values(backward_heads, shape.q_len),
          .largest = row_values(backward_heads, shape.q_len),
          .inverse_sum = row_values(backward_heads, shape.q_len),
          .sink_terms = workspace.take<float>(
              rows_of(shape, request.sinks ? backward_heads : 0, shape.q_len)),
          .mask = plan_mask(request, {.by_query = true, .by_key = backward}, workspace),
          .mask_gradient = plan_mask_gradient(request, workspace),
          .packing = plan_packing(request, workspace, by_query, kRows,
                                  backward ? by_key : Schedule{}, kRows),
          .workspace_bytes = workspace.bytes()};
}

}  // namespace

std::variant<ForwardPlan, DecodePlan, SmallPlan, Float32Plan> plan_forward(const Request& request) {
  if (request.dtype == DType::kFloat32) return plan_float32(request, /*backward=*/false);
  if (is_decoding(request)) return plan_decode(request);
  if (is_small(request)) return plan_small(request, SmallPlan::kForwardBlocksPerSm);
  return plan_tiled_forward(request);
}

std::variant<BackwardPlan, SmallPlan, Float32Plan> plan_backward(const Request& request) {
  if (request.dtype == DType::kFloat32) return plan_float32(request, /*backward=*/true);
  // That kernel takes the softmax again, so it needs the promise that `lse` is not merged.
  if (is_small(request) && request.has_lse_parts && !request.grad_lse) {
    return plan_small(request, SmallPlan::kBackwardBlocksPerSm);
  }
  return plan_tiled_backward(request);
}

}  // namespace tilewave::attention
