// Whether the backward pass splits the query heads that share a key head over several items.
#pragma once

#include "attention/plan/request.h"
#include "attention/plan/tuning.h"

namespace tilewave::attention {

// How many of a KV head's query heads one item processes.
int heads_per_item(const Request& given, const BackwardTuning& tuning);

}  // namespace tilewave::attention
