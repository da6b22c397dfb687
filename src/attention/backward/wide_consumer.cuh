// What both consumers in wide.cu are made of; config.cuh has the other barriers.
//
// dK and dV of 64 keys would not fit one warpgroup's registers, so each warpgroup owns half of
// their columns for all the item's keys: see transposed_gradient.cuh. Each computes P and dS for
// half of the keys, and shares them with the other.
//
//   named barrier 1   both halves of P and dS are in shared memory. With two buffers for each,
//                     passing it also shows that the other warpgroup no longer reads the ones that
//                     the next step writes.
#pragma once

#include "attention/backward/scores.cuh"
#include "attention/backward/transposed_gradient.cuh"
#include "sm90/wgmma.cuh"

namespace tilewave::attention::backward {

template <class C>
class WideConsumer {
  static_assert(C::kQueries == 64 && C::kKeys % 16 == 0);

 protected:
  using T = typename C::T;
  using GradK = TransposedGradient<C, C::kHeadDim>;
  using GradV = TransposedGradient<C, C::kValueDim>;
  using OwnScores = Accumulator<C::kKeys / 2>;
  // There are registers for only part of a warpgroup's dQ at a time.
  using FirstDq = Accumulator<64>;
  using SecondDq = Accumulator<(C::kHeadDim > 192 ? 64 : 32)>;
  static constexpr bool kIsPaired = C::kBlocks > 1;

 public:
  static constexpr bool kDelaysDq = false;

  struct Scratch {
    SharedTile<T, C::kKeys, C::kQueries> p[2], ds[2];
  };

  __device__ __forceinline__ WideConsumer(const Params<C>& params, Shared<C, Scratch>& shared,
                                          const DropoutPattern& dropout, int warp)
      : params_(params),
        shared_(shared),
        dropout_(dropout),
        warpgroup_(warp / 4),
        first_row_(16 * (warp % 4)) {}

  __device__ __forceinline__ void begin(const Stages<C>& /*stage*/, bool /*has_steps*/) {
    grad_k_ = {};
    grad_v_ = {};
  }

  __device__ __forceinline__ void epilogue(const HeldItem<C>& item, float grad_v_factor) {
    note_overflow(params_, grad_k_.sample());
    grad_v_.for_each_square(warpgroup_, [&](int key, int column, const Accumulator<16>& square) {
      store(params_.grad_v, params_.v_sums, item, key, column, square, grad_v_factor);
    });
    grad_k_.for_each_square(warpgroup_, [&](int key, int column, const Accumulator<16>& square) {
      store(params_.grad_k, params_.k_sums, item, key, column, square, params_.scale);
    });
  }

 protected:
  // Q must have arrived.
  __device__ __forceinline__ void start_scores(OwnScores& s, const Stages<C>& stage) const {
    multiply(s, rows_of<kIsPaired>(shared_.q[stage.q.index]),
             rows_of<kIsPaired>(shared_.k[stage.k.index], first_key()));
  }

  __device__ __forceinline__ void start_dp(OwnScores& dp, const Stages<C>& stage) const {
    shared_.grad_out_pipe.wait(stage.grad_out);
    shared_.v_pipe.wait(stage.v);
    multiply(dp, rows_of<kIsPaired>(shared_.grad_out[stage.grad_out.index]),
             rows_of<kIsPaired>(shared_.v[0], first_key()));
  }

  // Turns S and dP into this warp's part of P and dS, in the buffers of this step.
  template <class Products>
  __device__ __forceinline__ void share_scores(OwnScores& p, OwnScores& ds,
                                               const Products& products, const Step& step,
                                               const Stages<C>& stage, const HeldItem<C>& item,
                                               bool is_last) const {
    const Scores<C, Down::kQueries, C::kKeys / 2> scores(params_, dropout_, step, item, first_row_,
                                                         first_key());
    const Values values{*this, stage.q.index, own_rows(shared_.delta[stage.q.index])};
    scores.finish(p, ds, products, values, [&] {
      write_columns(shared_.scratch.p[buffer_], first_key(), first_row_, pack<T>(p));
    });
    shared_.v_pipe.release(stage.v, is_last);
    write_columns(shared_.scratch.ds[buffer_], first_key(), first_row_, pack<T>(ds));
    publish_shared_writes();
  }

  static __device__ __forceinline__ void meet() { named_barrier_wait<32 * kConsumerWarps>(1); }

  template <class Part>
  __device__ __forceinline__ void start_dq(Part& grad_q, int part, unsigned buffer,
                                           const Stages<C>& stage) const {
    multiply(grad_q, columns_of<kIsPaired>(shared_.scratch.ds[buffer]),
             columns_of<kIsPaired>(shared_.k[stage.k.index], dq_column(part)));
  }

  // The first column, in this block, of this warpgroup's part 0 or 1 of dQ.
  __device__ __forceinline__ int dq_column(int part) const {
    if constexpr (C::kHeadDim > 192) return (128 * warpgroup_) + (64 * part);
    return part == 0 ? 64 * warpgroup_ : 128 + (32 * warpgroup_);
  }

  __device__ __forceinline__ TileOrigin strip_of(const Step& step, const HeldItem<C>& item) const {
    return in_sums({item.keys.batch, step.head, step.row + first_row_}, item.span.q);
  }

  const Params<C>& params_;
  Shared<C, Scratch>& shared_;
  const DropoutPattern& dropout_;
  int warpgroup_;
  int first_row_;        // This warp's, within any product.
  unsigned buffer_ = 0;  // The parity of the steps so far.
  GradK grad_k_;
  GradV grad_v_;

 private:
  // For Scores::finish().
  struct Values {
    const WideConsumer& consumer;
    int stage;
    RowValues early_delta;

    __device__ __forceinline__ RowValues delta() const { return early_delta; }
    __device__ __forceinline__ RowValues lse_log2() const {
      return consumer.own_rows(consumer.shared_.lse_log2[stage]);
    }
    __device__ __forceinline__ RowValues largest() const {
      return consumer.own_rows(consumer.shared_.largest[stage]);
    }
  };

  __device__ __forceinline__ int first_key() const { return warpgroup_ * C::kKeys / 2; }

  __device__ __forceinline__ RowValues own_rows(const float* values) const {
    return {{values[stored_position(first_row_ + fragment_row(lane_index(), 0))],
             values[stored_position(first_row_ + fragment_row(lane_index(), 1))]}};
  }

  // The sums take each 16x16 square still transposed, and postprocess.cu turns it back.
  __device__ __forceinline__ void store(const Rows<T>& gradient, const Sums& sums,
                                        const HeldItem<C>& item, int key, int column,
                                        Accumulator<16> square, float factor) const {
    const TileOrigin keys{item.keys.batch, item.keys.head, item.keys.row + key};
    column += first_own_column<C::kBlocks>() + first_row_;
    if (params_.owns_keys) {
      scale_rows(square, factor, factor);
      PackedTile<T, 16> packed = pack<T>(square);
      transpose_squares(packed);
      within(gradient, item.span.k).store(keys, column, packed);
    } else {
      sums.add(in_sums(keys, item.span.k), column, square);
    }
  }
};

}  // namespace tilewave::attention::backward
