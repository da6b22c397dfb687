// Fills the tables of plan/packing.h. One block does it all, since there are few segments.
//
// Slots go to the segments with the longest items first, so that short ones fill the gaps at the
// end. The order within a class of lengths differs from run to run, and no result depends on it.
#include "attention/kernels.h"
#include "attention/plan/packing.h"
#include "sm90/launch.cuh"
#include "sm90/threads.cuh"

namespace tilewave::attention {
namespace {

using namespace sm90;

constexpr int kThreads = 512;
constexpr int kClasses = 128;

struct Table {
  Tiling tiling;
  Slot* slots;
};

struct Params {
  Lengths lengths;
  Span* spans;
  Table by_query, by_key;
  unsigned* tickets;  // Null, or a counter to clear.
};

// Four classes to an octave, from the longest down.
__device__ __forceinline__ int class_of(int length) {
  constexpr int kBitsOfOne = 127 << 2;
  return kClasses - 1 - ((__float_as_int(static_cast<float>(length + 1)) >> 21) - kBitsOfOne);
}

// A counting sort.
__device__ __forceinline__ void fill(const Table& table, const Lengths& lengths, bool malformed) {
  __shared__ int counts[kClasses];
  __shared__ int next_slot[kClasses];
  const Tiling& tiling = table.tiling;
  const int thread = static_cast<int>(threadIdx.x);
  if (thread < kClasses) counts[thread] = 0;
  __syncthreads();
  for (int index = thread; index < lengths.segments; index += kThreads) {
    const Span span = lengths.segment(index, malformed).span;
    atomicAdd(&counts[class_of(tiling.streamed(span))], tiling.tiles(span));
  }
  __syncthreads();
  if (thread < kClasses) {
    int before = 0;
#pragma unroll 16
    for (int other = 0; other < kClasses; ++other) before += other < thread ? counts[other] : 0;
    next_slot[thread] = before;
  }
  __syncthreads();
  for (int index = thread; index < lengths.segments; index += kThreads) {
    const Segment segment = lengths.segment(index, malformed);
    const int first =
        atomicAdd(&next_slot[class_of(tiling.streamed(segment.span))], tiling.tiles(segment.span));
    const Slot slot = tiling.slot(segment, first);
    for (int tile = 0; tile < slot.tiles; ++tile) table.slots[first + tile] = slot;
  }
  __syncthreads();
  for (int unused = next_slot[kClasses - 1] + thread; unused < tiling.slots; unused += kThreads) {
    table.slots[unused] = {};
  }
}

__global__ void __launch_bounds__(kThreads) attention_packing_kernel(Params params) {
  wait_for_previous_kernel();
  const Lengths& lengths = params.lengths;
  const int thread = static_cast<int>(threadIdx.x);
  if (thread == 0 && params.tickets != nullptr) *params.tickets = 0;

  bool malformed = false;
  for (int entry = thread; entry < lengths.segments - 1; entry += kThreads) {
    malformed |= lengths.is_malformed(entry);
  }
  malformed = __syncthreads_or(static_cast<int>(malformed)) != 0;

  for (int index = thread; index < lengths.segments; index += kThreads) {
    params.spans[index] = lengths.segment(index, malformed).span;
  }
  if (params.by_query.slots != nullptr) fill(params.by_query, lengths, malformed);
  if (params.by_key.slots != nullptr) fill(params.by_key, lengths, malformed);
}

}  // namespace

void launch_packing(const Launch& job, const PackingPlan& plan, unsigned* tickets) {
  if (!job.options.packed) return;
  const auto table = [&](const PackingPlan::Table& planned) {
    return Table{.tiling = planned.tiling, .slots = job.at<Slot>(planned.slots)};
  };
  launch(attention_packing_kernel, {.blocks = 1, .threads = kThreads}, job.stream,
         Params{.lengths = job.lengths(),
                .spans = job.at<Span>(plan.spans),
                .by_query = table(plan.by_query),
                .by_key = table(plan.by_key),
                .tickets = tickets});
}

}  // namespace tilewave::attention
