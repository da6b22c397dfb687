// Users' formulas, which the Python package runs in an operator that it implements.
#pragma once

#include "common/boxed_arguments.h"
#include "tilewave/flops.h"

namespace tilewave::binding::meter {

// The result of the formula that the user registered for this operator.
Flops run_user_formula(const c10::OperatorName& op, const Arguments& arguments);

}  // namespace tilewave::binding::meter
