#include "overlap/end_call.h"
#include "runtime/cuda_check.h"
#include "sm90/launch.cuh"
#include "sm90/threads.cuh"

namespace tilewave::overlap {
namespace {

constexpr int kThreads = 256;
constexpr std::uint16_t kNan = 0x7FFF;  // In float16 and in bfloat16.

struct Params {
  volatile Health* health;
  std::uint32_t call;
  std::uint64_t* receipts;
  int rank;
  int awaited_receipts;
  MatrixView results[2];
};

// The upper half is two NaNs with a payload, which no data that NCCL's buffers still hold will
// have.
__device__ std::uint64_t receipt_for(std::uint32_t call) { return 0x7FA57FC3'00000000 | call; }

// The watchdog sets `failed` before it aborts, so a receipt proves that no earlier kernel was
// aborted.
__global__ void write_receipt_kernel(const Params params) {
  sm90::wait_for_previous_kernel();
  params.receipts[params.rank] = params.health->failed == 0 ? receipt_for(params.call) : 0;
}

__global__ void end_call_kernel(const Params params) {
  sm90::wait_for_previous_kernel();
  bool has_failed = threadIdx.x == 0 && params.health->failed != 0;
  for (auto rank = static_cast<int>(threadIdx.x); rank < params.awaited_receipts;
       rank += kThreads) {
    // Volatile, as the kernel may have started before the receipts were written.
    const volatile std::uint64_t* receipts = params.receipts;
    has_failed |= receipts[rank] != receipt_for(params.call);
  }
  if (__syncthreads_or(has_failed) != 0) {
    if (threadIdx.x == 0) params.health->failed = 1;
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

CallEnder::CallEnder(const Communicators& comms)
    : health_(comms.health()),
      rank_(comms.rank()),
      ranks_(comms.ranks()),
      receipts_(nullptr, cudaFree) {
  const std::size_t bytes = sizeof(std::uint64_t) * ranks_;
  void* receipts = nullptr;
  check_cuda(cudaMalloc(&receipts, bytes), "cudaMalloc");
  receipts_.reset(receipts);
  // The memory may hold the receipts of a group that was closed, whose calls had the same numbers.
  check_cuda(cudaMemsetAsync(receipts, 0, bytes, cudaStreamPerThread), "cudaMemsetAsync");
  check_cuda(cudaStreamSynchronize(cudaStreamPerThread), "cudaStreamSynchronize");
  // A kernel is loaded at its first launch, which could wait behind a collective that is stuck.
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, write_receipt_kernel), "cudaFuncGetAttributes");
  check_cuda(cudaFuncGetAttributes(&attributes, end_call_kernel), "cudaFuncGetAttributes");
}

void CallEnder::enqueue(std::uint32_t call, const Results& results,
                        const nccl::Connection* connection, cudaStream_t stream) const {
  auto* const receipts = static_cast<std::uint64_t*>(receipts_.get());
  const int awaited = connection != nullptr && ranks_ > 1 ? ranks_ : 0;
  const Params params{health_, call, receipts, rank_, awaited, {results[0], results[1]}};
  if (awaited > 0) {
    sm90::launch(write_receipt_kernel, {1, 1}, stream, params);
    connection->finish(nccl::library().all_gather(receipts + rank_, receipts, 1, nccl::kUint64,
                                                  connection->comm, stream),
                       "ncclAllGather");
  }
  sm90::launch(end_call_kernel, {1, kThreads}, stream, params);
}

}  // namespace tilewave::overlap
