// The choices of a plan that bear on speed alone: its row of tuning.h, and its order of work.
#pragma once

#include "attention/packing.h"
#include "attention/plan.h"
#include "attention/request.h"
#include "attention/schedule.h"
#include "attention/tuning.h"
#include "attention/workspace.h"

namespace tilewave::attention {

int forward_row(const Request& request);
int backward_row(const Request& request);

// How many of a key head's query heads an item of the backward pass walks.
int heads_per_item(const Request& given, const BackwardTuning& tuning);

Schedule schedule_by_query(const Request& request, int tile_queries);
Schedule schedule_by_key(const Request& request, int tile_keys, int heads_per_item);

// For key tiles that take turns.
Schedule ordered_schedule(const Request& request, const BackwardTuning& tuning, int heads_per_item);

Stagger stagger_of(const Shape& shape, const BackwardTuning& tuning, const Schedule& schedule,
                   int heads_per_item);

// For key tiles that take no turns.
Walk fastest_walk(const Request& request, const BackwardTuning& tuning, int heads_per_item);

// The tables for packed sequences, for those of a plan's schedules that have tiles.
PackingPlan plan_packing(const Request& request, Divider& workspace, const Schedule& by_query,
                         int tile_queries, const Schedule& by_key = {}, int tile_keys = 0,
                         int least_cohort = 1);

}  // namespace tilewave::attention
