// The counters behind tilewave.stats(), and strict mode.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

namespace tilewave::binding {

// Defining one at namespace scope puts it in stats(), where "gemm.served" is ["gemm"]["served"].
class Counter {
 public:
  explicit Counter(const char* name);

  void add() { ++count_; }

  // Also counts under `reason` in stats()["reasons"], in step with this counter.
  void add(const std::string& reason);

  std::int64_t read(bool reset) { return reset ? count_.exchange(0) : count_.load(); }

 private:
  std::atomic<std::int64_t> count_ = 0;
};

// Of tensors that the kernels cannot address where they lie.
inline Counter copies_made("copies");

// Throws if TILEWAVE_STRICT is on: call it before leaving CUDA tensors to PyTorch.
void refuse_if_strict(const char* call, const std::string& reason);

}  // namespace tilewave::binding
