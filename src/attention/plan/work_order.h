// The order in which a plan hands out its items. It bears on speed alone.
#pragma once

#include "attention/plan/packing.h"
#include "attention/plan/plan.h"
#include "attention/plan/request.h"
#include "attention/plan/schedule.h"
#include "attention/plan/tuning.h"
#include "attention/plan/workspace.h"

namespace tilewave::attention {

// Causal, with q_len == kv_len and no mask or packing: item lengths fall evenly with rank, to 0.
bool is_causal_self_attention(const Request& request);

// An estimate of when the last SM ends.
double makespan(double items, double mean, double longest);

Schedule schedule_by_query(const Request& request, int tile_queries);
Schedule schedule_by_key(const Request& request, int tile_keys, int heads_per_item);

// For ordered dQ accumulation.
Schedule ordered_schedule(const Request& request, const BackwardTuning& tuning, int heads_per_item);

Stagger stagger_of(const Shape& shape, const BackwardTuning& tuning, const Schedule& schedule,
                   int heads_per_item);

// For items that add to dQ in any order.
Walk fastest_walk(const Request& request, const BackwardTuning& tuning, int heads_per_item);

// The order for packed sequences is made on the device. These are its rules and its tables, for
// those of a plan's schedules that have tiles.
PackingPlan plan_packing(const Request& request, Divider& workspace, const Schedule& by_query,
                         int tile_queries, const Schedule& by_key = {}, int tile_keys = 0,
                         int least_cohort = 1);

}  // namespace tilewave::attention
