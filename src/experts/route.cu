// A stable counting sort of the choices by expert, in two kernels that give a block to each expert.
// Every block reads all the choices, which lie in L2, so none needs an atomic or waits for another.
#undef NDEBUG
#include <cassert>
#include <cstdint>

#include "experts/arguments.h"
#include "runtime/current_device.h"
#include "sm90/launch.cuh"
#include "sm90/threads.cuh"

namespace tilewave::experts {
namespace {

using namespace sm90;

constexpr int kThreads = 32 * kRouteWarps;

struct Params {
  const std::int64_t* choices;
  Tables tables;
};

// Calls `visit(choice, expert)` for the warp's range, in order, with a lane for each choice. Past
// the end `expert` is one that no block has.
template <class Visit>
__device__ __forceinline__ void for_own_choices(const Params& params, Visit visit) {
  constexpr int kAtOnce = 8;
  const int count = params.tables.choices, length = ceil_div(count, kThreads) * 32;
  const int begin = warp_index() * length, end = smaller(begin + length, count);
  for (int first = begin; first < end; first += 32 * kAtOnce) {
    std::int64_t experts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int choice = first + (32 * i) + lane_index();
      experts[i] = choice < end ? params.choices[choice] : kMaxExperts;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int choice = first + (32 * i) + lane_index();
      visit(choice < end ? choice : kNone, experts[i]);
    }
  }
}

__device__ __forceinline__ int sum_of_warp(int term) {
  return static_cast<int>(__reduce_add_sync(kAllLanes, term));
}

// All threads of the block call this.
__device__ __forceinline__ int sum_of_block(int term) {
  __shared__ int of_warps[kRouteWarps];
  const int warp = warp_index();
  term = sum_of_warp(term);
  __syncthreads();  // An earlier call's terms have been read.
  if (lane_index() == 0) of_warps[warp] = term;
  __syncthreads();
  return sum_of_warp(of_warps[lane_index()]);
}

__global__ void __launch_bounds__(kThreads) experts_count_kernel(Params params) {
  wait_for_previous_kernel();
  const Tables& tables = params.tables;
  const int own = static_cast<int>(blockIdx.x);
  int count = 0;
  for_own_choices(params, [&](int choice, std::int64_t expert) {
    count += expert == own ? 1 : 0;
    if (own != 0 || choice == kNone) return;
    assert(expert >= 0 && "a token has chosen a negative expert");
    if (expert >= tables.experts) tables.row_of_choice[choice] = kNone;
  });
  tables.warp_counts[(own * kRouteWarps) + warp_index()] = sum_of_warp(count);
  count = sum_of_block(count);
  if (threadIdx.x == 0) tables.counts[own] = count;
}

__global__ void __launch_bounds__(kThreads) experts_place_kernel(Params params) {
  wait_for_previous_kernel();
  const Tables& tables = params.tables;
  const int own = static_cast<int>(blockIdx.x), thread = static_cast<int>(threadIdx.x);
  int rows_before = 0, tiles_before = 0;
  for (int other = thread; other < own; other += kThreads) {
    const Group alone = next_group({}, tables.counts[other]);
    rows_before += alone.rows;
    tiles_before += alone.tiles();
  }
  const int count = tables.counts[own];
  const Group group =
      next_group({own - 1, sum_of_block(rows_before), 0, sum_of_block(tiles_before)}, count);

  if (thread == 0) tables.groups[own] = group;
  if (thread == 0 && own == tables.experts - 1) tables.groups[own + 1] = next_group(group, 0);
  for (int block = thread; block < group.rows / kBlockRows; block += kThreads) {
    tables.expert_of_block[(group.first_row / kBlockRows) + block] = own;
    if (block < group.tiles()) tables.group_of_tile[group.first_tile + block] = group;
  }
  if (thread < group.rows - count) tables.choice_of_row[group.first_row + count + thread] = kNone;

  const int lane = lane_index();
  const int of_earlier_warp =
      lane < warp_index() ? tables.warp_counts[(own * kRouteWarps) + lane] : 0;
  int next = group.first_row + sum_of_warp(of_earlier_warp);
  for_own_choices(params, [&](int choice, std::int64_t expert) {
    const unsigned lanes = __ballot_sync(kAllLanes, expert == own);
    if (expert == own) {
      const int row = next + __popc(lanes & ((1U << lane) - 1));
      tables.choice_of_row[row] = choice;
      tables.row_of_choice[choice] = row;
    }
    next += __popc(lanes);
  });
}

}  // namespace
}  // namespace tilewave::experts

void tilewave::route(const std::int64_t* choices, const Routing& routing, cudaStream_t stream) {
  using namespace experts;
  const Params params{choices, checked_tables(routing)};
  check_array("choices", choices, sizeof(*choices));
  bind_current_device();
  for (const auto kernel : {experts_count_kernel, experts_place_kernel}) {
    sm90::launch(kernel, {.blocks = params.tables.experts, .threads = kThreads}, stream, params);
  }
}
