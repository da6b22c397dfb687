// Tells torch.compile about calls that it is tracing: see python/tilewave/_compiler.py.
#pragma once

#include "attention/call.h"

namespace tilewave::binding {

// Whether operators run on fake tensors, as they do in any trace.
bool is_faking();

// Whether there is a dispatch mode other than those with which PyTorch traces.
bool has_users_mode();

// Whether torch.compile is tracing this call, on tensors that stand for plain ones.
bool is_being_compiled(const Call& call);

// Each does nothing outside a trace.

// What this call becomes in the graph is tilewave's doing.
void note_own_trace();

// What it becomes depends on enable().
void note_switched_trace();

}  // namespace tilewave::binding
