// The tuning that a call takes, as an index into its table in tuning.h.
#pragma once

#include "attention/plan/request.h"

namespace tilewave::attention {

int choose_forward_tuning(const Request& request);
int choose_backward_tuning(const Request& request);

}  // namespace tilewave::attention
