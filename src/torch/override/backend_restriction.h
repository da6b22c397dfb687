// The backends that sdpa_kernel() restricts PyTorch to, and what its attention does with those.
#pragma once

#include "attention/call.h"

namespace tilewave::binding {

// This is how users ask for a reference result.
bool only_math_is_allowed();

// Whether PyTorch would answer `call`, which is on CUDA, with "No available kernel". While a
// restriction is lifted that cannot be told, and the answer is yes.
bool restriction_leaves_no_kernel(const Call& call);

// While one is alive, PyTorch may also choose its efficient and math backends. Like sdpa_kernel(),
// that holds for all threads: the last one to end puts back the restriction that the first one
// found.
class LiftedRestriction {
 public:
  LiftedRestriction();
  LiftedRestriction(const LiftedRestriction&) = delete;
  LiftedRestriction& operator=(const LiftedRestriction&) = delete;
  ~LiftedRestriction();
};

// Whether PyTorch, having accepted `call`, runs it without any operator that we override.
bool goes_unfused(const Call& call);

}  // namespace tilewave::binding
