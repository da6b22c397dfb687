#include "overlap/nccl.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>
#include <thread>

namespace tilewave {
namespace {

template <class Function>
bool look_up(Function*& function, const char* name) {
  // Python loads libraries locally, where only their own handle finds them.
  void* const loaded = dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD);
  function = reinterpret_cast<Function*>(dlsym(loaded != nullptr ? loaded : RTLD_DEFAULT, name));
  return function != nullptr;
}

nccl::Library load() {
  nccl::Library all{};
  const bool found =
      nccl_version() > 0 && look_up(all.error_string, "ncclGetErrorString") &&
      look_up(all.get_unique_id, "ncclGetUniqueId") &&
      look_up(all.init_rank, "ncclCommInitRankConfig") && look_up(all.split, "ncclCommSplit") &&
      look_up(all.count, "ncclCommCount") && look_up(all.user_rank, "ncclCommUserRank") &&
      look_up(all.async_error, "ncclCommGetAsyncError") && look_up(all.abort, "ncclCommAbort") &&
      look_up(all.destroy, "ncclCommDestroy") && look_up(all.group_start, "ncclGroupStart") &&
      look_up(all.group_end, "ncclGroupEnd") && look_up(all.all_reduce, "ncclAllReduce") &&
      look_up(all.reduce_scatter, "ncclReduceScatter") &&
      look_up(all.all_gather, "ncclAllGather") && look_up(all.send, "ncclSend") &&
      look_up(all.receive, "ncclRecv");
  if (!found) throw std::runtime_error("overlap: the process has not loaded NCCL 2.18 or later");
  return all;
}

}  // namespace

int nccl_version() {
  nccl::Status (*get_version)(int*) = nullptr;
  int version = 0;
  if (look_up(get_version, "ncclGetVersion")) get_version(&version);
  return version >= nccl::kOldestVersion ? version : 0;
}

NcclUniqueId new_nccl_id() {
  NcclUniqueId id{};
  nccl::check(nccl::library().get_unique_id(&id), "ncclGetUniqueId");
  return id;
}

const nccl::Library& nccl::library() {
  static const Library all = load();
  return all;
}

void nccl::check(Status status, const char* call) {
  if (status == 0) return;
  throw std::runtime_error(std::string(call) + " failed: " + library().error_string(status));
}

void nccl::Connection::finish(Status status, const char* call) const {
  while (status == kInProgress) {
    throw_if_given_up();
    std::this_thread::yield();
    check(library().async_error(comm, &status), "ncclCommGetAsyncError");
  }
  check(status, call);
}

}  // namespace tilewave
