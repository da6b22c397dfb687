// The row of tuning.h that a call takes.
#pragma once

#include "attention/plan/request.h"

namespace tilewave::attention {

int forward_row(const Request& request);
int backward_row(const Request& request);

}  // namespace tilewave::attention
