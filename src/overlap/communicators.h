// A rank's communicators, and the watchdog that aborts them when a peer is lost.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <thread>

#include "overlap/nccl.h"

namespace tilewave::overlap {

// In pinned memory: the device counts the calls that have ended. Either side may find a failure.
struct Health {
  std::uint32_t ended_calls;
  std::uint32_t failed;
};

class Communicators {
 public:
  // Starts to make a communicator, whose address NCCL writes to `made`. A split names its parent.
  struct Maker {
    std::function<nccl::Status(nccl::Comm* made, nccl::Config*)> start;
    nccl::Comm parent = nullptr;
  };
  static Maker split_of(nccl::Comm parent);

  // `make_first` makes the one without a cap. It runs on another thread, which may outlive this.
  Communicators(const Maker& make_first, std::chrono::milliseconds timeout);
  // Waits for this rank's calls. Only if the first was split from another communicator may it wait
  // for the other ranks to close theirs, within the timeout.
  ~Communicators();
  Communicators(const Communicators&) = delete;
  Communicators& operator=(const Communicators&) = delete;

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  int device() const { return device_; }
  Health* health() const { return health_.get(); }

  // Runs `enqueue(call_number)`, one at a time, and watches until Health counts that call as ended.
  // If it throws, the ranks are out of step, so the group has failed.
  void watch_call(const std::function<void(std::uint32_t)>& enqueue);

  // Within a call: the one that is held to so many blocks, or to none by 0. NCCL fixes the cap when
  // a communicator is made, so a first use makes one, after the earlier calls have ended and before
  // this one enqueues any work. Throws after a failure.
  nccl::Connection capped_at(int blocks);

  // Waits for the calls under way, makes those of `caps` that are missing, and destroys the others.
  void keep_only(std::span<const int> caps);

  // The watchdog then aborts the communicators. Any thread may call it.
  void fail(const std::string& reason);
  void check() const;

 private:
  nccl::Comm make(const Maker& maker, int blocks) const;
  bool is_idle() const;
  void wait_until_ended(std::uint32_t call) const;
  nccl::Comm find_or_split(int blocks, std::uint32_t last_enqueued_call);
  std::string async_error();
  void watch();
  void abort_all();

  std::chrono::milliseconds timeout_;
  bool is_split_from_callers_;
  int device_ = 0;
  int rank_ = 0;
  int ranks_ = 0;
  std::unique_ptr<Health, cudaError_t (*)(void*)> health_;
  std::atomic<std::uint32_t> started_calls_ = 0;
  std::timed_mutex in_call_;

  mutable std::mutex mutex_;  // Guards the next three.
  std::map<int, nccl::Comm> by_cap_;
  std::string failure_;
  bool closing_ = false;

  std::condition_variable wake_;
  std::thread watchdog_;
};

}  // namespace tilewave::overlap
