// Registers the counters' kernels. They stay registered, but calls reach them only under a meter.
#pragma once

#include <string>

namespace tilewave::binding::meter {

// Wraps the operators that have a formula or may hold work, and any that are defined later.
void install_wrappers();

// Follows each change in is_metering().
void update_bypasses();

// Has Python count this operator, named as "library::name" or "library::name.overload".
void use_user_formula(const std::string& op);

}  // namespace tilewave::binding::meter
