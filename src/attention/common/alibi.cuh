// ALiBi: each logit falls in proportion to its key's distance from the query's diagonal.
#pragma once

#include "attention/common/scores.cuh"
#include "attention/kernels.h"

namespace tilewave::attention {

struct AlibiBias {
  const float* slopes;  // Null if it is off.
  int sequence_stride;
  int sequences;  // If they are packed, and otherwise 0.
  bool bottom_right;

  static AlibiBias of(const Launch& job) {
    const Request& request = job.request;
    return {.slopes = job.options.alibi.slopes,
            .sequence_stride = job.options.alibi.by_sequence ? request.shape.heads : 0,
            .sequences = larger(request.segments - 2, 0),
            .bottom_right = job.options.bottom_right};
  }

  __device__ __forceinline__ bool is_on() const { return slopes != nullptr; }

  // To scaled scores, in a thread's upper (`half` 0) or lower row, which belongs to `span`.
  template <Down kDown, int kColumns>
  __device__ __forceinline__ void add_to_row(sm90::Accumulator<kColumns>& logits, int half,
                                             const Span& span, const Corner& corner) const {
    // The padding of a segment tells its number. No query of the first or the last sees a key.
    const int segment = (span.q.padding + 15) >> 4;
    const int sequence = sequences > 0 ? smaller(larger(segment, 1), sequences) - 1 : corner.batch;
    const float slope = slopes[(sequence * sequence_stride) + corner.head];
    const int diagonal = bottom_right ? span.k.end - span.q.end : span.k.begin - span.q.begin;
    const Place place = Place::of<kDown>(corner);
    const auto first = static_cast<float>(place.first_column - place.rows[half] +
                                          (kDown == Down::kQueries ? -diagonal : diagonal));
#pragma unroll
    for (int i = 0; i < logits.kSize; ++i) {
      if (sm90::fragment_half(i) != half) continue;
      const float distance = fabsf(first + static_cast<float>(sm90::fragment_column(0, i)));
      logits[i] = fmaf(-slope, distance, logits[i]);
    }
  }

  template <Down kDown, int kColumns>
  __device__ __forceinline__ void add(sm90::Accumulator<kColumns>& logits, const Span& span,
                                      const Corner& corner) const {
    if (!is_on()) return;
    add_to_row<kDown>(logits, 0, span, corner);
    add_to_row<kDown>(logits, 1, span, corner);
  }
};

}  // namespace tilewave::attention
