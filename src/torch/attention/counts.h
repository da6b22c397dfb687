// Attention's counters in tilewave.stats(), and its calls as the FLOP meter sees them.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "attention/call.h"
#include "attention/check.h"
#include "common/stats.h"
#include "meter/attention_scope.h"

namespace tilewave::binding {

enum class Pass : std::uint8_t { kForward, kBackward };

inline std::array served_calls{Counter("served.forward"), Counter("served.backward")};
inline std::array handed_back_calls{Counter("handed_back.forward"),
                                    Counter("handed_back.backward")};

inline void count_served(Pass pass) { served_calls.at(static_cast<int>(pass)).add(); }

// Counts a call that is about to go to PyTorch, unless strict mode refuses it.
inline void count_handed_back(Pass pass, const std::string& reason, bool on_cuda) {
  if (on_cuda) {
    refuse_if_strict(pass == Pass::kForward ? "attention forward" : "attention backward", reason);
  }
  handed_back_calls.at(static_cast<int>(pass)).add(reason);
}

// The same for a forward call of one of our own functions. Tracing it is refused, but not counted.
inline void count_direct_hand_back(const at::Tensor& q, const std::string& reason) {
  if (!is_traced(q)) {
    count_handed_back(Pass::kForward, reason, q.is_cuda());
  } else if (q.is_cuda()) {
    refuse_if_strict("attention forward", reason);
  }
}

// While the result lives, an open meter takes the useful work of operators from this call.
inline meter::AttentionScope metered(const Call& call) {
  // The sizes of a shard, a jagged batch or a vmap level are not those that the operators get.
  const auto hides_its_sizes = [](const at::Tensor& t) {
    return is_traced(t) || is_transformed(t) || t.is_nested();
  };
  if (!meter::is_metering() || call.is_packed() || call.any_input(hides_its_sizes) ||
      why_invalid(call)) {
    return {};
  }
  std::int64_t heads = 1;
  for (const c10::SymInt& size : leading_sizes(call)) heads *= size.expect_int();
  return {{.heads = heads,
           .q_len = call.q.size(-2),
           .kv_len = call.k.size(-2),
           .head_dim = call.q.size(-1),
           .value_dim = call.v.size(-1),
           .band = {call.window_left, call.causal ? 0 : call.window_right, call.bottom_right}},
          call.mask};
}

}  // namespace tilewave::binding
