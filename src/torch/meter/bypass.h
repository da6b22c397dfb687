// Takes an operator's wrapper out of the way of calls, and puts it back.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace tilewave::binding::meter {

// Removing a kernel would break a call that another thread has begun. This leaves it in the table,
// and flips the bit by which new calls skip its key, so a call is sound whichever value it reads.
class Bypass {
 public:
  // For the kernel that has just been registered at kWrapperKey.
  explicit Bypass(const c10::OperatorHandle& op);

  // It does nothing while someone else's kernel hides that one. It does not hold the dispatcher's
  // lock, so it must not race with a registration or removal of a kernel of the same operator.
  void set(bool is_bypassed) const;

 private:
  c10::OperatorHandle op_;
  const c10::KernelFunction* wrapper_;
};

}  // namespace tilewave::binding::meter
