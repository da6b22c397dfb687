// Registers the counters' kernels. Removing one could break a call that another thread has begun,
// so they stay, and pass calls on while no meter is open.
#pragma once

#include <string>
#include <vector>

#include "meter/counter.h"

namespace tilewave::binding::meter {

// Wraps the operators that have a formula or may hold work, and any that are defined later.
void install_wrappers();

// The operators with a formula for which another library has a kernel in place of the wrapper.
// It takes milliseconds.
std::vector<std::string> displaced_operators();

// Has Python count this operator, named as "library::name" or "library::name.overload".
void use_user_formula(const std::string& op);

// Wraps one operator, and has `inner` run its calls. The dispatcher has one kernel for each key,
// and tilewave.enable() needs the same key as the meter.
void run_inside_wrapper(const c10::OperatorHandle& op, Inner inner);

}  // namespace tilewave::binding::meter
