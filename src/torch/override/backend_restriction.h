// What sdpa_kernel() has pinned, and what PyTorch's own attention does under that pin.
#pragma once

#include "attention/call.h"

namespace tilewave::binding {

// This is how users ask for a reference result.
bool only_math_is_allowed();

// Whether PyTorch would answer `call`, which is on CUDA, with "No available kernel". While a pin is
// lifted that cannot be told, and the answer is yes.
bool pin_leaves_no_kernel(const Call& call);

// While one is alive, PyTorch may also choose its efficient and math backends. Like a pin, that
// holds for all threads: the last one to end puts back the pin that the first one found.
class LiftedPin {
 public:
  LiftedPin();
  LiftedPin(const LiftedPin&) = delete;
  LiftedPin& operator=(const LiftedPin&) = delete;
  ~LiftedPin();
};

// Whether PyTorch, having accepted `call`, runs it without any operator that we override.
bool goes_unfused(const Call& call);

}  // namespace tilewave::binding
