// One call of scaled_dot_product_attention, as the model made it. Its backend may pad the head dim
// or run dense matrix products, so the operators inside give only the executed work. The useful and
// conventional work come from the call, and are the same on every backend.
#pragma once

#include <cstdint>
#include <optional>

#include "common/node_id.h"
#include "meter/entry.h"
#include "meter/metering.h"

namespace tilewave::binding::meter {

class AttentionScope {
 public:
  AttentionScope() = default;  // Has no effect.
  AttentionScope(const AttentionSizes& sizes, bool has_mask);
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

  AttentionSizes sizes_;
  bool has_mask_ = false;
  bool is_open_ = false;
  bool is_counted_ = false;
  std::uint64_t first_sequence_nr_ = 0;
  std::optional<NodeId> last_node_;
};

}  // namespace tilewave::binding::meter
