// Which weights dropout keeps.
//
// One Philox call serves one lane's eight weights in a square of 16 queries x 16 keys. Its counter
// is the square's place in the whole call, so no tiling or pass sees another pattern. Packed
// queries are given by their padded rows.
#pragma once

#include <cstdint>

#include "attention/common/philox.h"
#include "attention/common/scores.cuh"
#include "attention/plan/packing.h"
#include "attention/plan/request.h"
#include "tilewave/attention.h"

namespace tilewave::attention {

struct DropoutParams {
  Dropout source;
  std::uint64_t* state;  // Null, or where to leave the seed and the offset.
  std::uint32_t addend;
  float kept_scale;
  int heads;
  int squares_down;

  static DropoutParams of(const Dropout& dropout, const Request& request,
                          std::uint64_t* state = nullptr) {
    return {.source = dropout,
            .state = state,
            .addend = keep_addend(dropout.probability),
            .kept_scale = attention::kept_scale(dropout.probability),
            .heads = request.shape.heads,
            .squares_down = padded_length(request.shape.q_len, request.segments) / 16};
  }

  __device__ __forceinline__ bool is_on() const { return source.probability > 0; }
};

class DropoutPattern {
 public:
  DropoutPattern() = default;

  // The seed and the offset are hashed into half of every counter. The key can then be a constant,
  // and its 14 round keys take no registers.
  __device__ __forceinline__ explicit DropoutPattern(const DropoutParams& params) {
    const Dropout& source = params.source;
    const std::uint64_t seed = source.seed + (source.device_seed ? *source.device_seed : 0);
    const std::uint64_t offset = source.offset + (source.device_offset ? *source.device_offset : 0);
    if (params.state != nullptr && blockIdx.x == 0) {
      params.state[0] = seed;
      params.state[1] = offset;
    }
    const FourWords hash = philox(
        {{static_cast<std::uint32_t>(offset >> 2), static_cast<std::uint32_t>(offset >> 34), 0, 0}},
        seed);
    stream_[0] = hash.words[0];
    stream_[1] = hash.words[1];
  }

  template <Down kDown, int kColumns = 64>
  __device__ __forceinline__ KeepWord word(const DropoutParams& params,
                                           const Corner& corner) const {
    constexpr bool kTransposed = kDown == Down::kKeys;
    const std::uint32_t strip =
        (((corner.batch * params.heads) + corner.head) * params.squares_down) + (corner.query >> 4);
    const std::uint32_t along = (2U * corner.key) + sm90::lane_index();
    std::uint32_t bits = 0;
#pragma unroll
    for (std::uint32_t square = 0; square < kColumns / 16; ++square) {
      const FourWords random =
          philox({{kTransposed ? along : along + (32 * square),
                   kTransposed ? strip + square : strip, stream_[0], stream_[1]}},
                 0);
#pragma unroll
      for (int block = 0; block < 4; ++block) {
        const int source = kTransposed ? (block % 2 * 2) + (block / 2) : block;
        bits = (bits >> 1) | keep_flags(random.words[source], params.addend);
      }
    }
    bits >>= 16 - (kColumns / 4);
    return {kTransposed ? sm90::transpose_block(bits) : bits};
  }

 private:
  std::uint32_t stream_[2] = {};
};

}  // namespace tilewave::attention
