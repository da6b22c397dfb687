// One call of scaled_dot_product_attention, as the model made it. Its backend may pad the head dim
// or run dense matrix products, so the operators inside give only the executed work. The useful and
// conventional work come from the call, and are the same on every backend.
#pragma once

#include <cstdint>
#include <optional>

#include "common/node_id.h"
#include "meter/entry.h"
#include "meter/metering.h"
#include "meter/pairs.h"

namespace tilewave::binding::meter {

// The model's work in one pass of a call. Only one of the pass's operators is given any.
struct ModelAttention {
  Work work;
  Flops useful_per_pair = 0;
  std::optional<DeviceValues> visible_pairs = {};  // If the call has a mask.

  // Files an operator as attention, with this work in place of its own.
  void give_to(Entry& entry) const;
};

class AttentionScope {
 public:
  AttentionScope() = default;  // Has no effect.
  AttentionScope(const AttentionSizes& sizes, at::Tensor mask);
  AttentionScope(const AttentionScope&) = delete;
  AttentionScope& operator=(const AttentionScope&) = delete;
  ~AttentionScope() {
    if (is_open_) close();
  }

  // The outermost on this thread, or null.
  static AttentionScope* current();

  // Files an operator that ran inside as attention, and labels its node for the backward.
  void claim(Entry& entry);

 private:
  void close();
  ModelAttention work_of(PassWork pass_work) const;

  AttentionSizes sizes_;
  at::Tensor mask_;
  DeviceValues visible_pairs_;
  bool is_open_ = false;
  bool is_counted_ = false;
  std::uint64_t first_sequence_nr_ = 0;
  std::optional<NodeId> last_node_;
};

}  // namespace tilewave::binding::meter
