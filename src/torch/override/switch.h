// Whether PyTorch's own attention operators are to reach tilewave.
#pragma once

namespace tilewave::binding {

// The process-wide setting of tilewave.enable(). Inside a backward pass it is the setting that
// held when the running autograd node was made, on whichever thread, so that a backward, and a
// forward recomputed by activation checkpointing, take the route that the original forward took.
// Nodes made by such a recomputation inherit the setting of the node that recomputes.
bool is_enabled();

// The present setting, even inside a backward pass: for work that has no forward to agree with,
// such as an optimizer's step in a gradient hook.
bool is_enabled_now();

// While one is alive, is_enabled() is false on this thread: a call that has been handed back is
// not offered to us again by the operators that PyTorch runs it with.
class HandBackScope {
 public:
  HandBackScope();
  HandBackScope(const HandBackScope&) = delete;
  HandBackScope& operator=(const HandBackScope&) = delete;
  ~HandBackScope();

 private:
  bool was_active_;
};

}  // namespace tilewave::binding
