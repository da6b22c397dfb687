// What only Python can answer. This library uses no Python API, so the package implements these as
// operators.
#pragma once

#include <cstdint>

#include "common/boxed_arguments.h"
#include "tilewave/flops.h"

namespace tilewave::binding::meter {

// The id of the innermost module on this thread's Python stack that a meter knows, or 0.
std::int64_t running_module();

// The result of the formula that the user registered for this operator.
Flops run_user_formula(const c10::OperatorName& op, const Arguments& arguments);

}  // namespace tilewave::binding::meter
