// Registers the counters' kernels. Removing one could break a call that another thread has begun,
// so they stay, and pass calls on while no meter is open.
#pragma once

#include <string>

namespace tilewave::binding::meter {

// Wraps the operators that have a formula or may hold work, and any that are defined later.
void install_wrappers();

// Has Python count this operator, named as "library::name" or "library::name.overload".
void use_user_formula(const std::string& op);

}  // namespace tilewave::binding::meter
