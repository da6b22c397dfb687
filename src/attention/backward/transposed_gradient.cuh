// One warpgroup's half of an item's dK or dV, for wide_consumer.cuh.
//
// It is held transposed, so the number of keys need not be wgmma's 64 rows. The columns come in
// panels of 64, and each warpgroup owns half of the panels for all keys. Of an odd last panel, each
// owns half of the keys.
#pragma once

#include "attention/backward/config.cuh"
#include "sm90/wgmma.cuh"

namespace tilewave::attention::backward {

template <class C, int kColumns>
class TransposedGradient {
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kOwnPanels = kPanels / 2;
  static constexpr bool kSharesLast = kPanels % 2 != 0;
  static constexpr bool kIsPaired = C::kBlocks > 1;
  static_assert(!kSharesLast || C::kKeys % 32 == 0);

 public:
  static constexpr int kProducts = kOwnPanels + (kSharesLast ? 1 : 0);

  // Starts `kProducts` products, which add streamed^T factors^T. `factors` is P^T or dS^T.
  template <class Streamed, class Factors>
  __device__ __forceinline__ void add(const Streamed& streamed, const Factors& factors,
                                      int warpgroup) {
#pragma unroll
    for (int i = 0; i < kOwnPanels; ++i) {
      multiply_add(own_[i], columns_of<kIsPaired>(streamed, own_column(warpgroup, i)),
                   rows_of<kIsPaired>(factors));
    }
    if constexpr (kSharesLast) {
      multiply_add(last_, columns_of<kIsPaired>(streamed, kLastColumn),
                   rows_of<kIsPaired>(factors, warpgroup * C::kKeys / 2));
    }
  }

  template <int kStillRunning>
  __device__ __forceinline__ void wait() {
    if constexpr (kSharesLast) {
      wait_for_products<kStillRunning>(own_[0], last_);
    } else if constexpr (kOwnPanels == 2) {
      wait_for_products<kStillRunning>(own_[0], own_[1]);
    } else {
      wait_for_products<kStillRunning>(own_[0]);
    }
  }

  // A sum with an entry from each of the thread's keys.
  __device__ __forceinline__ float sample() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < own_[0].kSize; i += 4) sum += own_[0][i] + own_[0][i + 1];
    return sum;
  }

  // Calls `visit(key, column, square)` for each of a warp's transposed squares of 16 x 16, with the
  // square's first key in the item and its panel's first column.
  template <class Visit>
  __device__ __forceinline__ void for_each_square(int warpgroup, Visit visit) const {
    const auto visit_panel = [&](const auto& panel, int first_key, int column) {
#pragma unroll
      for (int first = 0; first < panel.kSize; first += 8) {
        Accumulator<16> square;
#pragma unroll
        for (int i = 0; i < square.kSize; ++i) square[i] = panel[first + i];
        visit(first_key + (2 * first), column, square);
      }
    };
#pragma unroll
    for (int i = 0; i < kOwnPanels; ++i) visit_panel(own_[i], 0, own_column(warpgroup, i));
    if constexpr (kSharesLast) visit_panel(last_, warpgroup * C::kKeys / 2, kLastColumn);
  }

 private:
  static constexpr int kLastColumn = (kPanels - 1) * kPanelColumns;

  static __device__ __forceinline__ int own_column(int warpgroup, int index) {
    return ((kOwnPanels * warpgroup) + index) * kPanelColumns;
  }

  Accumulator<C::kKeys> own_[kOwnPanels];
  Accumulator<C::kKeys / 2> last_;  // Unused unless kSharesLast.
};

}  // namespace tilewave::attention::backward
