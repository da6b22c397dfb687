// One call of scaled_dot_product_attention, as the model made it. Its backend may pad the head dim
// or run dense matrix products, so the operators inside give only the executed work. The useful and
// conventional work come from the call, and are the same on every backend.
#pragma once

#include <cstdint>
#include <optional>

#include "attention/call.h"
#include "common/node_id.h"
#include "meter/entry.h"
#include "meter/metering.h"

namespace tilewave::binding::meter {

class AttentionScope {
 public:
  // `band` applies beside the call's is_causal.
  explicit AttentionScope(const Call& call, const Band& band = {}) : call_(call), band_(band) {
    if (is_metering()) open();
  }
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
  void open();
  void close();

  const Call& call_;
  Band band_;
  bool is_open_ = false;
  std::optional<AttentionSizes> sizes_;  // Known from the first operator on.
  std::uint64_t first_sequence_nr_ = 0;
  std::optional<NodeId> last_node_;
};

}  // namespace tilewave::binding::meter
