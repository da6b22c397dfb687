// Matrix products that overlap a collective, on the NCCL that the process has loaded.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <memory>
#include <span>

#include "tilewave/gemm.h"
#include "tilewave/plan.h"

struct ncclComm;  // NOLINT(readability-identifier-naming): an ncclComm_t points to one.

namespace tilewave {

// NCCL's version code, such as 22809. 0 if the process has no NCCL, or one older than 2.18.
int nccl_version();

using NcclUniqueId = std::array<char, 128>;
NcclUniqueId new_nccl_id();

// A product with its collective. With R ranks, and `a` of r x k:
//
//   collective      out                              staging
//   kAllReduce      r x n                            none
//   kReduceScatter  r / R x n                        r x n
//   kAllToAll       the sum of receive_rows x n      r x n
//   kAllGather      R r x n                          R r x k, and is left holding all ranks' `a`
//
// `out` is dense, and so is the `a` of an all-gather, whose k is a multiple of 8. Except in an
// all-reduce, `a` is stored by rows. Ahead of a sum, only rank 0 adds its bias.
struct FusedProduct {
  Collective collective = Collective::kAllReduce;
  Product product;
  Workspace staging;
  // For reduce-scatter and all-gather: the whole rows are [outer, R, inner], and a rank's share is
  // [outer, inner]. R x (outer + bands - 1) is at most 128.
  std::int64_t outer = 1;
  // For all-to-all: the rows for and from each rank. Both empty for even shares.
  std::span<const std::int64_t> send_rows;
  std::span<const std::int64_t> receive_rows;
  // For all-gather: leave each band [i, j) of the shares as [R, j - i] rows from row R i of
  // `staging`. NCCL's own all-gather can do that. Putting each row in its place takes sends
  // instead, and for those NCCL keeps buffers for every peer: R - 1 times the memory.
  bool stages_by_band = false;
};

// A rank's part in a group, on the device that is current when it is made. It makes communicators
// of its own, so construction and all calls are collective: every rank makes them in one order.
//
// If NCCL reports an error, or a call makes no progress within `timeout`, the communicators are
// aborted. On every rank, a result of `run` that lacks anything is then NaN, and later calls throw
// std::runtime_error.
class Overlap {
 public:
  // For the ranks of `comm`, which is not used afterwards. If it shares its resources with its
  // splits (splitShare), NCCL aborts it too when this group fails.
  Overlap(ncclComm* comm, std::chrono::milliseconds timeout);
  // `id` comes from new_nccl_id() on one of the ranks.
  Overlap(const NcclUniqueId& id, int rank, int ranks, std::chrono::milliseconds timeout);
  // Waits for the calls under way. If it was made from a communicator, it may also wait for the
  // other ranks to end theirs, within the timeout.
  ~Overlap();
  Overlap(const Overlap&) = delete;
  Overlap& operator=(const Overlap&) = delete;

  // Later work on `stream` sees the result. It waits for the device only on the first use of a
  // limit on SMs, and cannot be captured in a graph. Bad input throws std::invalid_argument
  // before anything is enqueued.
  void run(const FusedProduct& fused, const Plan& plan, cudaStream_t stream);

  // The collective alone, in even shares and on at most `comm_sms` SMs (0: NCCL's own choice), for
  // measuring a LinkCurve. The matrices are dense; for an all-reduce they may be the same.
  void communicate(Collective collective, const MatrixView& source, const MatrixView& target,
                   int comm_sms, cudaStream_t stream);

  // Each limit on SMs has a communicator, which holds device memory. This keeps one for each of
  // `comm_sms`, which must not be empty, and frees the others until a call needs them again. It
  // waits for the calls under way.
  void keep_only(std::span<const int> comm_sms);

  // Fails the group now, as the timeout would. It is not collective, and any thread may call it.
  void abort();

  // Throws what a call would throw after a failure.
  void check() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace tilewave
