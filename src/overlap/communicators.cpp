#include "overlap/communicators.h"

#include <algorithm>
#include <future>
#include <optional>
#include <stdexcept>
#include <tuple>
#include <utility>
#include <vector>

#include "gemm/scheduler/tile_order.h"
#include "runtime/cuda_check.h"
#include "runtime/require.h"

namespace tilewave::overlap {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

constexpr milliseconds kPollInterval{50};
constexpr milliseconds kLongestTimeout = std::chrono::years(10);  // Clocks count ns in 64 bits.
constexpr milliseconds kGraceForCall{500};
// A call's last few bytes can still be on their way over a network when its kernel has ended.
constexpr milliseconds kGraceForLastBytes{200};
constexpr const char* kPeerHasFailed = "another rank has given the call up";

// NCCL's blocking calls can wait for a lost peer for ever, so a thread that can be left behind
// makes them. Non-blocking communicators would start a thread for every collective.
template <class Function>
auto within(milliseconds limit, int device, Function function) {
  using Result = decltype(function());
  std::packaged_task<Result()> task([device, function = std::move(function)] {
    check_cuda(cudaSetDevice(device), "cudaSetDevice");
    return function();
  });
  std::future<Result> result = task.get_future();
  std::thread(std::move(task)).detach();
  return result.wait_for(limit) == std::future_status::ready ? std::optional(result.get())
                                                             : std::nullopt;
}

Health* new_health() {
  void* memory = nullptr;
  check_cuda(cudaHostAlloc(&memory, sizeof(Health), cudaHostAllocMapped), "cudaHostAlloc");
  return new (memory) Health{};
}

std::string lost_peer(milliseconds timeout) {
  return "nothing happened for " + std::to_string(timeout.count()) +
         " ms, the group's timeout. A rank has died, or has not made the same call";
}

// All at once: each takes up to 500 ms, and can wait for the kernels of the others.
// NCCL returns to the thread's device, so without `device` it opens a context on device 0.
void end_all(const std::map<int, nccl::Comm>& all, std::optional<int> device,
             nccl::Status (*end)(nccl::Comm)) {
  std::vector<std::jthread> threads;
  threads.reserve(all.size());
  for (const auto& entry : all) {
    threads.emplace_back([=] {
      if (!device || cudaSetDevice(*device) == cudaSuccess) end(entry.second);
    });
  }
}

// Whether the other ranks came in time.
bool destroy_within(milliseconds limit, int device, const std::map<int, nccl::Comm>& all) {
  const auto destroy = [all, device] {
    end_all(all, device, nccl::library().destroy);
    return true;
  };
  return within(limit, device, destroy).has_value();
}

}  // namespace

Communicators::Maker Communicators::split_of(nccl::Comm parent) {
  const auto start = [parent](nccl::Comm* made, nccl::Config* config) {
    int rank = 0;
    nccl::check(nccl::library().user_rank(parent, &rank), "ncclCommUserRank");
    return nccl::library().split(parent, 0, rank, made, config);
  };
  return {start, parent};
}

Communicators::Communicators(const Maker& make_first, milliseconds timeout)
    : timeout_(std::min(timeout, kLongestTimeout)),
      is_split_from_callers_(make_first.parent != nullptr),
      health_(new_health(), cudaFreeHost) {
  require(timeout.count() > 0, "overlap: the timeout is ", timeout.count(),
          " ms, but must be positive");
  check_cuda(cudaGetDevice(&device_), "cudaGetDevice");
  nccl::Comm first = by_cap_[0] = make(make_first, 0);
  nccl::check(nccl::library().user_rank(first, &rank_), "ncclCommUserRank");
  nccl::check(nccl::library().count(first, &ranks_), "ncclCommCount");
  watchdog_ = std::thread([this] { watch(); });
}

Communicators::~Communicators() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  wake_.notify_one();
  watchdog_.join();
  if (!is_idle()) std::ignore = health_.release();  // A failed call's kernel may yet use it.
  if (by_cap_.empty()) return;
  // Under splitShare, ours have the abort flag of the caller's, which an abort would end too.
  if (is_split_from_callers_) {
    try {
      destroy_within(timeout_, device_, by_cap_);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): CUDA has shut down.
    }
    return;
  }
  // ncclCommDestroy may wait for the other ranks, which need not be closing theirs yet. An abort
  // frees as much and waits for none, so no thread has to be left inside CUDA when the process
  // ends.
  if (ranks_ > 1) std::this_thread::sleep_for(kGraceForLastBytes);
  end_all(by_cap_, device_, nccl::library().abort);
}

nccl::Comm Communicators::make(const Maker& maker, int blocks) const {
  const std::string too_late = "overlap: while connecting, " + lost_peer(timeout_);
  const auto throw_if_late = [too_late, deadline = Clock::now() + timeout_, health = health()] {
    // Until the deadline this call is still waiting, so `health` is alive.
    if (Clock::now() > deadline) throw std::runtime_error(too_late);
    if (std::atomic_ref(health->failed) != 0) throw std::runtime_error("the group has failed");
  };
  const auto connect = [maker, blocks, throw_if_late] {
    nccl::Config config;
    if (blocks > 0) {
      config.min_blocks = 1;
      config.max_blocks = blocks;
      // The product leaves SMs free in pairs, and can use only pairs. NCCL's default is four.
      config.cluster_blocks = kGemmClusterBlocks;
    }
    const char* call = maker.parent != nullptr ? "ncclCommSplit" : "ncclCommInitRankConfig";
    // It is leaked after an error, since a thread of NCCL's may yet write to it.
    auto* const made = new nccl::Comm(nullptr);
    const nccl::Status status = maker.start(made, &config);
    if (status != nccl::kInProgress) nccl::check(status, call);
    // A split that does not block reports success at once, and its progress on the parent.
    if (maker.parent != nullptr) {
      nccl::Connection{maker.parent, throw_if_late}.finish(nccl::kInProgress, call);
    }
    nccl::Connection{*made, throw_if_late}.finish(nccl::kInProgress, call);
    return *std::unique_ptr<nccl::Comm>(made);
  };
  // The grace lets a thread that polls give up first, before the parent is aborted under it.
  const std::optional<nccl::Comm> comm = within(timeout_ + kGraceForCall, device_, connect);
  if (!comm) throw std::runtime_error(too_late);
  return *comm;
}

// The watchdog bounds this wait.
void Communicators::wait_until_ended(std::uint32_t call) const {
  while (std::atomic_ref(health_->ended_calls) != call) {
    check();
    std::this_thread::sleep_for(milliseconds(1));
  }
}

nccl::Comm Communicators::find_or_split(int blocks, std::uint32_t last_enqueued_call) {
  check();
  std::unique_lock lock(mutex_);
  if (const auto found = by_cap_.find(blocks); found != by_cap_.end()) return found->second;
  if (by_cap_.empty()) throw std::runtime_error(failure_);
  // Any will do: a cap is not inherited.
  nccl::Comm parent = by_cap_.begin()->second;
  lock.unlock();
  wait_until_ended(last_enqueued_call);  // NCCL may deadlock if a parent with work is split.
  check();
  nccl::Comm comm = make(split_of(parent), blocks);
  lock.lock();
  return by_cap_[blocks] = comm;
}

nccl::Connection Communicators::capped_at(int blocks) {
  return {find_or_split(blocks, started_calls_ - 1), [this] { check(); }};
}

void Communicators::keep_only(std::span<const int> caps) {
  const std::scoped_lock no_call(in_call_);
  check();
  try {
    wait_until_ended(started_calls_);
    for (const int cap : caps) find_or_split(cap, started_calls_);
    std::map<int, nccl::Comm> unused;
    {
      const std::scoped_lock lock(mutex_);
      unused.swap(by_cap_);
      for (const int cap : caps) by_cap_.insert(unused.extract(cap));
    }
    if (!destroy_within(timeout_, device_, unused)) {
      throw std::runtime_error("while closing communicators, " + lost_peer(timeout_));
    }
  } catch (const std::exception& error) {
    fail(error.what());
    check();
  }
}

void Communicators::watch_call(const std::function<void(std::uint32_t)>& enqueue) {
  const std::scoped_lock lock(in_call_);
  check();
  try {
    enqueue(++started_calls_);
  } catch (const std::exception& error) {
    fail(error.what());
    check();
  }
}

void Communicators::check() const {
  if (std::atomic_ref(health_->failed) == 0) return;
  const std::scoped_lock lock(mutex_);
  throw std::runtime_error(
      "overlap: the group has failed on rank " + std::to_string(rank_) +
      ", and unfinished results are NaN: " + (failure_.empty() ? kPeerHasFailed : failure_));
}

bool Communicators::is_idle() const {
  return std::atomic_ref(health_->ended_calls) == started_calls_;
}

void Communicators::fail(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  if (failure_.empty()) failure_ = std::atomic_ref(health_->failed) != 0 ? kPeerHasFailed : reason;
  std::atomic_ref(health_->failed) = 1;
}

std::string Communicators::async_error() {
  // If the communicators do not block, asking is not safe beside another thread's call.
  const std::unique_lock no_call(in_call_, std::try_to_lock);
  if (!no_call) return {};
  for (const auto& [cap, comm] : by_cap_) {
    nccl::Status status = 0;
    nccl::library().async_error(comm, &status);
    if (status != 0 && status != nccl::kInProgress) {
      return std::string("NCCL reports: ") + nccl::library().error_string(status);
    }
  }
  return {};
}

// It calls no CUDA function until it aborts, so it cannot disturb the capture of a graph.
void Communicators::watch() {
  std::uint32_t ended = 0;
  Clock::time_point last_progress = Clock::now();
  std::unique_lock lock(mutex_);
  while (failure_.empty()) {
    if (closing_ && is_idle()) return;
    wake_.wait_for(lock, kPollInterval);
    const std::uint32_t before = std::exchange(ended, std::atomic_ref(health_->ended_calls));
    if (ended != before || is_idle()) last_progress = Clock::now();
    if (failure_.empty() && std::atomic_ref(health_->failed) != 0) failure_ = kPeerHasFailed;
    // A peer that ends after its last call closes its connections, which is no failure.
    if (is_idle() || !failure_.empty()) continue;
    failure_ = Clock::now() - last_progress > timeout_ ? lost_peer(timeout_) : async_error();
  }
  std::atomic_ref(health_->failed) = 1;
  lock.unlock();
  abort_all();
}

void Communicators::abort_all() {
  // A call sees the failure before it next enters NCCL. Only the abort frees one that is stuck
  // there.
  const std::unique_lock no_call(in_call_, kGraceForCall);
  std::map<int, nccl::Comm> all;
  {
    const std::scoped_lock lock(mutex_);
    all.swap(by_cap_);
  }
  // No call of CUDA's may come first: it could wait for a thread that waits for the stuck kernels.
  end_all(all, std::nullopt, nccl::library().abort);
}

}  // namespace tilewave::overlap
