// The part of NCCL's binary interface that the library uses.
//
// A second copy of NCCL in a process would not know the first one's communicators, so none is
// linked: the functions are looked up in the one that is loaded.
#pragma once

#include <cuda_runtime_api.h>

#include <climits>
#include <cstddef>
#include <functional>

#include "tilewave/overlap.h"

namespace tilewave::nccl {

using Comm = ncclComm*;
using Status = int;

inline constexpr int kOldestVersion = 21800;
inline constexpr Status kInProgress = 7;
inline constexpr int kSum = 0;
inline constexpr int kUint64 = 5;
constexpr int type_of(DType dtype) { return dtype == DType::kFloat16 ? 6 : 9; }

// ncclConfig_t as of the oldest version. Newer ones read its size, and fill in the rest.
struct Config {
  static constexpr int kDefault = INT_MIN;
  std::size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = kOldestVersion;
  int blocking = 1;
  int cluster_blocks = kDefault;
  int min_blocks = kDefault;
  int max_blocks = kDefault;
  const char* net_name = nullptr;
  int split_share = kDefault;
};

struct Library {
  const char* (*error_string)(Status);
  Status (*get_unique_id)(NcclUniqueId*);
  Status (*init_rank)(Comm*, int ranks, NcclUniqueId, int rank, Config*);
  Status (*split)(Comm, int colour, int key, Comm*, Config*);
  Status (*count)(Comm, int*);
  Status (*user_rank)(Comm, int*);
  Status (*async_error)(Comm, Status*);
  Status (*abort)(Comm);
  Status (*destroy)(Comm);
  Status (*group_start)();
  Status (*group_end)();
  Status (*all_reduce)(const void*, void*, std::size_t, int type, int op, Comm, cudaStream_t);
  Status (*reduce_scatter)(const void*, void*, std::size_t, int type, int op, Comm, cudaStream_t);
  Status (*all_gather)(const void*, void*, std::size_t, int type, Comm, cudaStream_t);
  Status (*send)(const void*, std::size_t, int type, int peer, Comm, cudaStream_t);
  Status (*receive)(void*, std::size_t, int type, int peer, Comm, cudaStream_t);
};

// Both throw std::runtime_error.
const Library& library();
void check(Status status, const char* call);

// A communicator in use. Ours ask to block, but NCCL_COMM_BLOCKING=0 overrides that. A call may
// then return while a thread of NCCL's still makes it, and nothing else may be enqueued until it is
// done.
struct Connection {
  Comm comm;
  std::function<void()> throw_if_given_up;

  // Waits for the call that returned `status`, and checks its outcome.
  void finish(Status status, const char* call) const;
};

}  // namespace tilewave::nccl
