// All that a plan may depend on: a checked call's sizes and options, but none of its addresses.
#pragma once

#include <cstdint>
#include <optional>

#include "attention/plan/mask_blocks.h"
#include "attention/plan/shape.h"
#include "attention/plan/span.h"
#include "tilewave/tensor.h"

namespace tilewave::attention {

struct Request {
  Shape shape{};
  DType dtype = DType::kBFloat16;
  std::optional<MaskShape> mask;
  bool dropout = false;
  bool deterministic = false;
  std::int64_t grad_mask_entries = 0;  // 0 if that gradient is not wanted.
  int grad_mask_keys = 0;
  WindowBounds window = {};  // Unbounded if `shape.causal` alone says which keys a query sees.
  int segments = 0;          // Two more than the packed sequences, or 0: see packing.h.
  bool softcap = false;
  bool sinks = false;
  bool alibi = false;
  bool grad_lse = false;
  bool has_lse_parts = false;
  bool has_summary = false;      // The caller brings the mask as its summary.
  std::size_t grad_q_bytes = 0;  // 0 unless the plan may use its memory.

  constexpr bool is_packed() const { return segments > 0; }
  constexpr bool needs_spans() const { return is_packed() || !window.is_unbounded(); }
  // The extras are the options that scaled_dot_product_attention lacks.
  constexpr bool has_extras() const { return needs_spans() || softcap || sinks || alibi; }

  // The span of a call that is not packed.
  constexpr Span whole() const {
    return Span::of({0, shape.q_len, 0}, {0, shape.kv_len, 0},
                    shape.causal ? WindowBounds{.right = 0} : window);
  }
};

}  // namespace tilewave::attention
