// What a test asks of the kernels: sizes, options and the kind of mask.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <string_view>
#include <vector>

#include "support/array.h"
#include "tilewave/attention.h"

namespace tilewave::test {

// The last two are for additive masks.
enum class Pattern : std::uint8_t {
  kScattered,  // Each key is hidden or kept at random.
  kBlocks,     // Hidden, kept, scattered and valued blocks alternate.
  kHoles,      // As kBlocks, with empty rows, and whole tiles of queries and of keys hidden.
  kBias,       // Random values.
  kLowest,     // As kBlocks, but hiding by the lowest float, which fills some rows.
};

enum class Layout : std::uint8_t {
  kContiguous,
  kExpanded,    // Has the sizes of the scores, and broadcasts by strides of 0.
  kTransposed,  // Queries are neighbours in memory.
  kShifted,     // Starts one element into its allocation.
};

// The dimensions that a mask or its gradient is not broadcast along: some of "bhqk".
using Dims = std::string_view;

struct MaskKind {
  DType dtype = DType::kBool;
  Dims dims = "bhqk";
  Pattern pattern = Pattern::kBlocks;
  Layout layout = Layout::kContiguous;
};

// Both have bits in either half.
inline constexpr std::uint64_t kDropoutSeed = 0x0123'4567'89AB'CDEF;
inline constexpr std::uint64_t kDropoutOffset = 0x0000'0A50'0000'1234;

// As in PackedSequences. They may be malformed.
struct Starts {
  std::vector<std::int32_t> q;
  std::vector<std::int32_t> kv = q;
};

struct Sequence {
  int index;
  int q_begin, q_end;
  int kv_begin, kv_end;
};

struct Problem {
  int batch = 1;
  int heads = 1;
  int kv_heads = 1;
  int q_len = 1;
  int kv_len = 1;
  int head_dim = 64;
  int value_dim = 64;
  DType dtype = DType::kBFloat16;
  bool causal = false;
  std::optional<MaskKind> mask;
  std::optional<Dims> grad_mask;
  float dropout = 0;
  bool seed_on_device = false;  // The backward pass then reads what the forward pass left.
  bool deterministic = false;
  Window window;
  bool bottom_right = false;
  std::optional<Starts> packed;
  float softcap = 0;
  bool sinks = false;
  bool grad_lse = false;
  // Added to every scaled score and sink. A power of two, with a head_dim of 64 or 256.
  float logit_offset = 0;

  // Without the mask, and without any address.
  AttentionOptions options() const;

  bool is_malformed() const;
  bool wants_grad_sinks() const { return sinks && !is_malformed(); }

  // The one that has this query, if any does. The lengths must not be malformed.
  std::optional<Sequence> sequence_of(int query) const;
  bool sees(const Sequence& sequence, int query, int key) const;

  Sizes sizes_along(Dims dims) const {
    const auto size = [dims](char dim, int full) {
      return dims.find(dim) == Dims::npos ? 1 : full;
    };
    return {size('b', batch), size('h', heads), size('q', q_len), size('k', kv_len)};
  }
};

std::ostream& operator<<(std::ostream& stream, const Problem& problem);

}  // namespace tilewave::test
