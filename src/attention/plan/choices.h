// The row of tuning.h that a call takes.
#pragma once

#include "attention/plan/request.h"

namespace tilewave::attention {

int choose_forward_tuning(const Request& request);
int choose_backward_tuning(const Request& request);

}  // namespace tilewave::attention
