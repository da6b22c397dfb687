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
constexpr milliseconds kGraceForPeers{5000};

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

}  // namespace

Communicators::Communicators(const Maker& make_first, milliseconds timeout)
    : timeout_(std::min(timeout, kLongestTimeout)), health_(new_health(), cudaFreeHost) {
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
  try {
    within(kGraceForPeers, device_, [all = by_cap_] {
      for (const auto& [cap, comm] : all) nccl::library().destroy(comm);
      return true;
    });
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): CUDA has shut down already.
  }
}

nccl::Comm Communicators::make(const Maker& maker, int blocks) const {
  const std::optional<nccl::Comm> comm = within(timeout_, device_, [maker, blocks] {
    nccl::Config config;
    if (blocks > 0) {
      config.min_blocks = 1;
      config.max_blocks = blocks;
      // The product leaves SMs free in pairs, and can use only pairs. NCCL's default is four.
      config.cluster_blocks = kGemmClusterBlocks;
    }
    return maker(config);
  });
  if (!comm) throw std::runtime_error("overlap: while connecting, " + lost_peer(timeout_));
  return *comm;
}

nccl::Comm Communicators::capped_at(int blocks) {
  check();
  std::unique_lock lock(mutex_);
  if (const auto found = by_cap_.find(blocks); found != by_cap_.end()) return found->second;
  const auto split = [parent = by_cap_.at(0), rank = rank_](nccl::Config& config) {
    nccl::Comm comm = nullptr;
    nccl::check(nccl::library().split(parent, 0, rank, &comm, &config), "ncclCommSplit");
    return comm;
  };
  lock.unlock();
  // NCCL may deadlock if the parent is split while it has work. The watchdog bounds this wait.
  while (std::atomic_ref(health_->ended_calls) + 1 != started_calls_) {
    check();
    std::this_thread::sleep_for(milliseconds(1));
  }
  nccl::Comm comm = make(split, blocks);
  lock.lock();
  return by_cap_[blocks] = comm;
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
  throw std::runtime_error("overlap: the group has failed on rank " + std::to_string(rank_) +
                           ", and unfinished results are NaN: " + failure_);
}

bool Communicators::is_idle() const {
  return std::atomic_ref(health_->ended_calls) == started_calls_;
}

void Communicators::fail(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  if (failure_.empty()) failure_ = reason;
  std::atomic_ref(health_->failed) = 1;
}

std::string Communicators::async_error() const {
  for (const auto& [cap, comm] : by_cap_) {
    nccl::Status status = 0;
    nccl::library().async_error(comm, &status);
    constexpr nccl::Status kInProgress = 7;
    if (status != 0 && status != kInProgress) {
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
  // Each abort can wait for the kernels of the other communicators.
  std::vector<std::jthread> aborts;
  aborts.reserve(all.size());
  for (const auto& [cap, comm] : all) aborts.emplace_back(nccl::library().abort, comm);
}

}  // namespace tilewave::overlap
