// The last kernels of each call, which see to it that no rank takes an unfinished result for good.
//
// An aborted kernel of NCCL's skips its copies, but still tells its peers that the data has come.
// So a rank cannot tell from its own state that its result is right. After its last transfer, each
// rank writes a receipt that names the call, unless it has failed. The ranks gather these, and a
// result stands only with a receipt from every rank. An aborted gather leaves those of an earlier
// call.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <memory>

#include "overlap/communicators.h"

namespace tilewave::overlap {

// Dense. The second may be empty.
using Results = std::array<MatrixView, 2>;

class CallEnder {
 public:
  explicit CallEnder(const Communicators& comms);

  // Counts the call as ended. After a failure it fills the results with NaN: nobody must train on
  // what NCCL left. The receipts travel over `connection`; if it is null, none are asked for.
  void enqueue(std::uint32_t call, const Results& results, const nccl::Connection* connection,
               cudaStream_t stream) const;

 private:
  Health* health_;
  int rank_;
  int ranks_;
  std::unique_ptr<void, cudaError_t (*)(void*)> receipts_;  // On the device, one for each rank.
};

}  // namespace tilewave::overlap
