// Where the backward pass finds the RowShift of a query whose `lse` is too large to recover P from.
//
// The forward pass leaves them in `lse_parts`. Without those, preprocess computes each one that is
// needed and parks it in the row of grad_q, which is not written until every key tile has read it.
// In float16 repair.cu needs them after that, so they go to the workspace. Where the plan puts more
// than them in grad_q, they lie there side by side.
#pragma once

#include <cuda_fp16.h>

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "attention/common/row_shift.cuh"
#include "attention/common/rows.cuh"
#include "attention/kernels.h"

namespace tilewave::attention {

template <class T>
struct RowShifts {
  Rows<T> rows;  // A shift is at the start of each.

  static RowShifts of(const Launch& job, const AttentionBackward& call, const BackwardPlan& plan) {
    Rows<T> rows = Rows<T>::of(call.grad_q);
    auto* const given = reinterpret_cast<T*>(const_cast<std::uint64_t*>(call.lse_parts));
    if (given != nullptr || plan.shifts.bytes > 0) {
      rows.data = given != nullptr ? given : job.at<T>(plan.shifts);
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
