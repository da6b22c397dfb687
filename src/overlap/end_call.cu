#include "overlap/end_call.h"
#include "sm90/launch.cuh"
#include "sm90/threads.cuh"

namespace tilewave::overlap {
namespace {

constexpr int kThreads = 256;
constexpr std::uint16_t kNan = 0x7FFF;  // In float16 and in bfloat16.

struct Params {
  volatile Health* health;
  std::uint32_t call;
  MatrixView results[2];
};

__global__ void end_call_kernel(const Params params) {
  sm90::wait_for_previous_kernel();
  if (__syncthreads_or(threadIdx.x == 0 && params.health->failed != 0) != 0) {
#pragma unroll
    for (const MatrixView& result : params.results) {
      for (std::int64_t i = threadIdx.x; i < result.rows * result.columns; i += kThreads) {
        static_cast<std::uint16_t*>(result.data)[i] = kNan;
      }
    }
  }
  if (threadIdx.x == 0) params.health->ended_calls = params.call;
}

}  // namespace

void end_call(Health* health, std::uint32_t call, const Results& results, cudaStream_t stream) {
  sm90::launch(end_call_kernel, {1, kThreads}, stream,
               Params{health, call, {results[0], results[1]}});
}

}  // namespace tilewave::overlap
