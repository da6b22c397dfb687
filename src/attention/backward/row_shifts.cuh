// Queries whose `lse` is too large to recover P from.
//
// In a huge lse, the log of the row's sum has been rounded away: under a mask of the lowest float,
// lse equals every logit. For such a row P = exp(logit - shift) / sum, where the shift is the
// largest logit. Preprocess computes the two and parks them in the row of grad_q, which is not
// written until every key tile has read them. In float16 repair.cu needs them after that, so they
// go to the workspace. Where the plan puts more than them in grad_q, they lie there side by side.
#pragma once

#include <cuda_fp16.h>

#include <cfloat>
#include <cmath>
#include <type_traits>

#include "attention/common/rows.cuh"
#include "attention/kernels.h"

namespace tilewave::attention {

struct alignas(8) RowShift {
  float shift;
  float sum_log2;
};

template <class T>
struct RowShifts {
  Rows<T> rows;  // A shift is at the start of each.

  static RowShifts of(const Launch& job, const AttentionBackward& call, const BackwardPlan& plan) {
    Rows<T> rows = Rows<T>::of(call.grad_q);
    if (plan.shifts.bytes > 0) {
      rows.data = job.at<T>(plan.shifts);
      rows.row_stride = sizeof(RowShift) / sizeof(T);
      rows.head_stride = rows.length * rows.row_stride;
      rows.batch_stride = rows.heads * rows.head_stride;
    }
    return {rows};
  }

  // Below the limit, the rounding of lse changes P by less than P's own rounding to 16 bits does.
  static __device__ __forceinline__ bool needed(float lse) {
    return fabsf(lse) > (std::is_same_v<T, __half> ? 512 : 4096) && fabsf(lse) <= FLT_MAX;
  }

  // Undefined unless needed() holds for the row's lse.
  __device__ __forceinline__ RowShift& operator[](sm90::TileOrigin row) const {
    return *reinterpret_cast<RowShift*>(rows.at(row));
  }
};

}  // namespace tilewave::attention
