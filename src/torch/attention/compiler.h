// Tells torch.compile about calls that it is tracing: see python/tilewave/_compiler.py.
#pragma once

namespace tilewave::binding {

// Each does nothing outside a trace.

// What this call becomes in the graph is tilewave's doing.
void note_own_trace();

// What it becomes depends on enable().
void note_switched_trace();

}  // namespace tilewave::binding
