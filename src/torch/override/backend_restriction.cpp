#include "override/backend_restriction.h"

#include <ATen/Context.h>

#include <mutex>

#include "common/state_lock.h"
#include "override/torch_cuda.h"

namespace tilewave::binding {
namespace {

struct Lifts {
  int alive = 0;
  bool efficient = false, math = false;  // As they were before.
};

Lifts& lifts() {
  static Lifts instance;
  return instance;
}

}  // namespace

bool only_math_is_allowed() {
  const at::Context& context = at::globalContext();
  return context.userEnabledMathSDP() && !context.userEnabledCuDNNSDP() &&
         !context.userEnabledFlashSDP() && !context.userEnabledMemEfficientSDP();
}

bool restriction_leaves_no_kernel(const Call& call) {
  {
    const std::scoped_lock lock(state_mutex);
    if (at::globalContext().userEnabledMathSDP()) return lifts().alive > 0;
  }
  return fused_backends_refuse(call);
}

LiftedRestriction::LiftedRestriction() {
  Lifts& all = lifts();
  at::Context& context = at::globalContext();
  const std::scoped_lock lock(state_mutex);
  if (all.alive++ == 0) {
    all.efficient = context.userEnabledMemEfficientSDP();
    all.math = context.userEnabledMathSDP();
  }
  context.setSDPUseMemEfficient(true);
  context.setSDPUseMath(true);
}

LiftedRestriction::~LiftedRestriction() {
  Lifts& all = lifts();
  const std::scoped_lock lock(state_mutex);
  if (--all.alive > 0) return;
  at::globalContext().setSDPUseMemEfficient(all.efficient);
  at::globalContext().setSDPUseMath(all.math);
}

bool goes_unfused(const Call& call) {
  return call.q.is_cuda() && at::globalContext().userEnabledMathSDP() && chooses_math_backend(call);
}

}  // namespace tilewave::binding
