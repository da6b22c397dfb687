// How plans divide their workspace.
#include "attention/plan/workspace.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <vector>

#include "attention/plan/plan.h"
#include "attention/plan/tuning.h"
#include "plan/requests.h"

namespace tilewave::attention {
namespace {

using test::for_each_plan;

// A region, and what its kernels put there. With nothing to hold, it must be empty.
struct Part {
  const char* name;
  Region region;
  std::size_t needed_bytes;
  std::size_t alignment = 16;
};
using Parts = std::vector<Part>;

std::size_t padded(int size) { return ceil_div(std::size_t{1} * size, 16) * 16; }

// Each segment of packed tokens after the first may need one more strip.
std::size_t padded_rows(const Request& request, int length) {
  return padded(length) + (request.is_packed() ? 16 * (request.segments - 1) : 0);
}

std::size_t heads_of(const Shape& shape) { return std::size_t{1} * shape.batch * shape.heads; }
std::size_t kv_heads_of(const Shape& shape) {
  return std::size_t{1} * shape.batch * shape.kv_heads;
}

std::size_t blocks_of(const Request& request) { return request.mask ? request.mask->blocks() : 0; }

void add_summary(Parts& parts, const Request& request, const MaskPlan& plan, Orientations wanted) {
  const std::size_t blocks = blocks_of(request);
  const std::size_t bit_bytes = blocks * kBlockSide * kBlockSide / 8;
  const bool additive = request.mask && request.mask->additive;
  wanted.by_query |= !additive;
  parts.insert(
      parts.end(),
      {{"blocks", plan.blocks, blocks},
       {"anchors", plan.anchors, additive ? blocks * sizeof(BlockAnchors) : 0},
       {"words_by_query", plan.words_by_query, wanted.by_query ? bit_bytes : 0, kCacheLineBytes},
       {"words_by_key", plan.words_by_key, wanted.by_key ? bit_bytes : 0, kCacheLineBytes}});
}

void add_sums(Parts& parts, const Request& request, const MaskGradientPlan& plan) {
  const bool wide = plan.kind == MaskSums::kInteger || plan.kind == MaskSums::kDouble;
  parts.push_back(
      {"wide_sums", plan.wide_sums, wide ? sizeof(double) * request.grad_mask_entries : 0});
}

void add_packing(Parts& parts, const Request& request, const PackingPlan& plan, int query_tiles,
                 int key_tiles) {
  const std::size_t slot_bytes = request.is_packed() ? sizeof(Slot) : 0;
  parts.insert(parts.end(), {{"spans", plan.spans, request.segments * sizeof(Span)},
                             {"slots by query", plan.by_query.slots, query_tiles * slot_bytes},
                             {"slots by key", plan.by_key.slots, key_tiles * slot_bytes}});
}

void expect_aligned_apart_and_inside(Parts parts, std::size_t workspace_bytes) {
  std::ranges::sort(parts, {}, [](const Part& part) { return part.region.offset; });
  std::size_t end = 0;
  for (const auto& [name, region, needed_bytes, alignment] : parts) {
    EXPECT_EQ(region.bytes, needed_bytes) << name;
    if (region.bytes == 0) continue;
    EXPECT_EQ(region.offset % alignment, 0U) << name;
    EXPECT_GE(region.offset, end) << name;
    EXPECT_LT(region.offset, end + alignment) << name << " follows a region that is not listed";
    end = region.offset + region.bytes;
  }
  EXPECT_GE(workspace_bytes, end);
  EXPECT_LT(workspace_bytes, end + 16);
}

TEST(Workspace, ForwardHoldsItsParts) {
  for_each_plan<ForwardPlan>(plan_forward, [](const Request& request, const ForwardPlan& plan) {
    Parts parts{{"counter", plan.counter, sizeof(unsigned)}};
    add_summary(parts, request, plan.mask, {.by_query = true});
    add_packing(parts, request, plan.packing, plan.schedule.tiles, 0);
    expect_aligned_apart_and_inside(parts, plan.workspace_bytes);
  });
}

TEST(Workspace, DecodeHoldsItsParts) {
  for_each_plan<DecodePlan>(plan_forward, [](const Request& request, const DecodePlan& plan) {
    const Shape& shape = request.shape;
    const std::size_t rows = plan.splits > 1 ? heads_of(shape) * shape.q_len * plan.splits : 0;
    Parts parts{{"partial_out", plan.partial_out, rows * shape.value_dim * sizeof(float)},
                {"partial_totals", plan.partial_totals, rows * 2 * sizeof(float)}};
    add_summary(parts, request, plan.mask, {});
    expect_aligned_apart_and_inside(parts, plan.workspace_bytes);
  });
}

TEST(Workspace, BackwardHoldsItsPartsWithTheZeroedOnesFirst) {
  for_each_plan<BackwardPlan>(plan_backward, [](const Request& request, const BackwardPlan& plan) {
    const Shape& shape = request.shape;
    const std::size_t queries = heads_of(shape) * padded_rows(request, shape.q_len);
    const std::size_t keys = plan.heads_per_item < shape.group()
                                 ? kv_heads_of(shape) * padded_rows(request, shape.kv_len)
                                 : 0;
    // A counter for each warpgroup and each strip.
    const std::size_t semaphores =
        plan.semaphores.bytes > 0 ? queries / 16 * (shape.widest_dim() > 256 ? 4 : 2) : 0;
    const BackwardTuning& tuning = kBackwardTunings.at(plan.tuning);
    const std::size_t q_bytes = queries * padded(shape.head_dim) * sizeof(float);
    const bool relays = tuning.dq_mode == DqMode::kRelayed && shape.kv_len > tuning.tile_keys;
    const std::size_t if_float16 = request.dtype == DType::kFloat16 ? 1 : 0;
    Parts parts{{"q_sums", plan.q_sums, tuning.dq_mode == DqMode::kSummed ? q_bytes : 0},
                {"k_sums", plan.k_sums, keys * padded(shape.head_dim) * sizeof(float)},
                {"v_sums", plan.v_sums, keys * padded(shape.value_dim) * sizeof(float)},
                {"counter", plan.counter, sizeof(unsigned)},
                {"semaphores", plan.semaphores, semaphores * sizeof(int)},
                {"overflows", plan.overflows, if_float16 * sizeof(float)}};
    expect_aligned_apart_and_inside(parts, plan.zeroed_bytes);
    EXPECT_EQ(plan.zeroed_bytes % 16, 0U);

    const bool wide = is_wide(shape.widest_dim());
    parts.push_back({"relayed_sums", plan.relayed_sums, relays ? q_bytes : 0, kCacheLineBytes});
    const std::size_t row_bytes = heads_of(shape) * shape.q_len * sizeof(float);
    parts.push_back({"delta", plan.delta, row_bytes});
    parts.push_back({"shifts", plan.shifts, 2 * row_bytes});
    add_summary(parts, request, plan.mask, {.by_query = wide, .by_key = !wide});
    add_packing(parts, request, plan.packing, 0, plan.schedule.tiles);
    add_sums(parts, request, plan.mask_gradient);
    expect_aligned_apart_and_inside(parts, plan.workspace_bytes);
  });
}

TEST(Workspace, OnlyWhatNothingNeedsAfterPostprocessBorrowsGradQ) {
  int borrowers = 0;
  for_each_plan<BackwardPlan>(plan_backward, [&](Request request, const BackwardPlan& own) {
    const Shape& shape = request.shape;
    request.grad_q_bytes = heads_of(shape) * shape.q_len * shape.head_dim * 2;
    const auto plan = std::get<BackwardPlan>(plan_backward(request));
    ASSERT_EQ(plan.shifts.is_in_grad_q, plan.delta.is_in_grad_q);
    EXPECT_FALSE(plan.delta.is_in_grad_q && request.sinks);
    EXPECT_FALSE(plan.mask.blocks.is_in_grad_q && request.grad_mask_entries != 0);
    if (!plan.delta.is_in_grad_q && !plan.mask.blocks.is_in_grad_q) return;
    ++borrowers;
    EXPECT_EQ(kBackwardTunings.at(plan.tuning).dq_mode, DqMode::kSummed);
    for (const Region& last : {plan.shifts, plan.mask.words_by_query, plan.mask.words_by_key}) {
      EXPECT_TRUE(!last.is_in_grad_q || last.offset + last.bytes <= request.grad_q_bytes);
    }
    EXPECT_LE(plan.workspace_bytes, own.workspace_bytes);
  });
  EXPECT_GT(borrowers, 0);
}

template <bool kBackward>
void expect_float32_parts(const Request& request, const Float32Plan& plan) {
  const Shape& shape = request.shape;
  const std::size_t backward_heads = kBackward ? heads_of(shape) : 0;
  const std::size_t total_bytes =
      backward_heads * padded_rows(request, shape.q_len) * sizeof(float);
  Parts parts{{"sink_terms", plan.sink_terms,
               request.sinks ? backward_heads * shape.q_len * sizeof(float) : 0},
              {"delta", plan.delta, total_bytes},
              {"largest", plan.largest, total_bytes},
              {"inverse_sum", plan.inverse_sum, total_bytes}};
  const auto add = [&](const char* name, Float32Plan::Split split, std::size_t heads, int length,
                       int columns) {
    parts.push_back(
        {name, split.halves, heads * length * columns * sizeof(float), kCacheLineBytes});
    parts.push_back({name, split.units, heads * padded_rows(request, length) * sizeof(float)});
  };
  // The gradients of k and v have room for each other's halves.
  const bool borrows = kBackward && shape.head_dim == shape.value_dim;
  add("q", plan.q, heads_of(shape), shape.q_len, shape.head_dim);
  add("k", plan.k, kv_heads_of(shape), shape.kv_len, borrows ? 0 : shape.head_dim);
  add("v", plan.v, kv_heads_of(shape), shape.kv_len, borrows ? 0 : shape.value_dim);
  add("grad_out", plan.grad_out, backward_heads, shape.q_len, shape.value_dim);
  add_summary(parts, request, plan.mask, {.by_query = true, .by_key = kBackward});
  add_packing(parts, request, plan.packing, plan.by_query.tiles, kBackward ? plan.by_key.tiles : 0);
  add_sums(parts, request, plan.mask_gradient);
  expect_aligned_apart_and_inside(parts, plan.workspace_bytes);
}

TEST(Workspace, Float32HoldsItsParts) {
  for_each_plan<Float32Plan>(plan_forward, expect_float32_parts<false>);
  for_each_plan<Float32Plan>(plan_backward, expect_float32_parts<true>);
}

// Beside what grows with the caller's own mask and its gradient, it is no larger than q, k, v and
// grad_out would be in float, padded.
template <class Plan>
void expect_linear(const Request& request, const Plan& plan) {
  const Shape& shape = request.shape;
  const std::size_t rows = 2 * ((heads_of(shape) * padded_rows(request, shape.q_len)) +
                                (kv_heads_of(shape) * padded_rows(request, shape.kv_len)));
  const std::size_t columns = (ceil_div(shape.widest_dim(), 64) * 64) + 4;
  const std::size_t for_mask = (blocks_of(request) * (1024 + 32)) + (8 * request.grad_mask_entries);
  EXPECT_LE(plan.workspace_bytes, (sizeof(float) * rows * columns) + for_mask + 1024);
}

TEST(Workspace, IsLinearInTheLengthsButForTheMask) {
  for_each_plan<ForwardPlan>(plan_forward, expect_linear<ForwardPlan>);
  for_each_plan<DecodePlan>(plan_forward, expect_linear<DecodePlan>);
  for_each_plan<BackwardPlan>(plan_backward, expect_linear<BackwardPlan>);
  for_each_plan<Float32Plan>(plan_forward, expect_linear<Float32Plan>);
  for_each_plan<Float32Plan>(plan_backward, expect_linear<Float32Plan>);
}

}  // namespace
}  // namespace tilewave::attention
