// The consumer of the backward pass for head dims over 128; config.cuh has the other barriers.
//
// dK and dV of 64 keys would not fit one warpgroup's registers, so each warpgroup owns half of
// their columns for all the item's keys: see transposed_gradient.cuh. Each computes P and dS for
// half of the keys, and shares them with the other.
//
//   named barrier 1   both halves of P and dS are in shared memory. With two buffers for each,
//                     passing it also shows that the other warpgroup has done with the next two.
#include "attention/backward/kernel.cuh"
#include "attention/backward/scores.cuh"
#include "attention/backward/semaphore.cuh"
#include "attention/backward/transposed_gradient.cuh"
#include "attention/common/dispatch.cuh"
#include "sm90/wgmma.cuh"

namespace tilewave::attention {
namespace {

using namespace backward;

// S and dP as OwnProducts has them, but summed over a pair of blocks.
template <int kColumns>
struct PairedProducts {
  SumMailbox<kColumns>* mailboxes;  // The warp's two.
  unsigned lap;

  // The exponentials then hide the time that dP takes to arrive.
  __device__ __forceinline__ void wait_for_scores(Accumulator<kColumns>& s,
                                                  Accumulator<kColumns>& dp) const {
    wait_for_products<1>(s);
    mailboxes[0].send(s, lap);
    wait_for_products<0>(dp);
    mailboxes[1].send(dp, lap);
    mailboxes[0].add_received(s, lap);
  }
  __device__ __forceinline__ void wait_for_dp(Accumulator<kColumns>& dp) const {
    mailboxes[1].add_received(dp, lap);
  }
};

template <class C>
class Wide {
  using T = typename C::T;
  using GradK = TransposedGradient<C, C::kHeadDim>;
  using GradV = TransposedGradient<C, C::kValueDim>;
  static constexpr bool kIsPaired = C::kBlocks > 1;
  // Of a warpgroup's dQ, the first part has 64 columns and the second this many.
  static constexpr int kSecondPart = C::kHeadDim > 192 ? 64 : 32;
  static_assert(C::kQueries == 64 && C::kKeys % 16 == 0);

 public:
  static constexpr bool kDelaysDq = false;

  struct Scratch {
    SharedTile<T, C::kKeys, C::kQueries> p[2], ds[2];
  };

  __device__ __forceinline__ Wide(const Params<C>& params, Shared<C, Scratch>& shared,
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

  __device__ __forceinline__ void step(const Stages<C>& stage, const HeldItem<C>& item,
                                       bool is_last) {
    const auto& k = shared_.k[stage.k.index];
    const auto& q = shared_.q[stage.q.index];
    const auto& grad_out = shared_.grad_out[stage.grad_out.index];
    auto& shared_p = shared_.scratch.p[buffer_];
    auto& shared_ds = shared_.scratch.ds[buffer_];
    const int key_offset = warpgroup_ * C::kKeys / 2;

    Accumulator<C::kKeys / 2> p;
    Accumulator<C::kKeys / 2> ds;
    shared_.q_pipe.wait(stage.q);
    multiply(p, rows_of<kIsPaired>(q), rows_of<kIsPaired>(k, key_offset));
    shared_.grad_out_pipe.wait(stage.grad_out);
    shared_.v_pipe.wait(stage.v);
    multiply(ds, rows_of<kIsPaired>(grad_out), rows_of<kIsPaired>(shared_.v[0], key_offset));

    const Step step = receive_step(shared_, stage.q);
    const Scores<C, Down::kQueries, C::kKeys / 2> scores(params_, dropout_, step, item, first_row_,
                                                         key_offset);
    scores.finish(
        p, ds, products(), QueryValues::of(shared_, stage.q.index),
        [&](const float* values) { return own_rows(values); },
        [&] { write_columns(shared_p, key_offset, first_row_, pack<T>(p)); });
    buffer_ ^= 1;
    shared_.v_pipe.release(stage.v, is_last);
    write_columns(shared_ds, key_offset, first_row_, pack<T>(ds));
    publish_shared_writes();
    named_barrier_wait<32 * kConsumerWarps>(1);

    // There are registers for only 64 columns of dQ at a time. Each such part is added to the sums
    // while other products run.
    const TileOrigin queries =
        in_sums({item.keys.batch, step.head, step.row + first_row_}, item.span.q);
    const int first_column = first_own_column<C::kBlocks>();
    Accumulator<64> first;
    multiply(first, columns_of<kIsPaired>(shared_ds), columns_of<kIsPaired>(k, dq_column(0)));
    grad_v_.add(grad_out, shared_p, warpgroup_);
    if (is_dq_ordered(params_)) acquire_strip(params_.q_sums.strip(queries), step.earlier_tiles);
    wait_for_products<GradV::kProducts>(first);
    params_.q_sums.add(queries, first_column + dq_column(0), first);

    Accumulator<kSecondPart> second;
    multiply(second, columns_of<kIsPaired>(shared_ds), columns_of<kIsPaired>(k, dq_column(1)));
    grad_v_.template wait<1>();
    shared_.grad_out_pipe.release(stage.grad_out);
    grad_k_.add(q, shared_ds, warpgroup_);
    wait_for_products<GradK::kProducts>(second);
    params_.q_sums.add(queries, first_column + dq_column(1), second);

    grad_k_.template wait<0>();
    shared_.q_pipe.release(stage.q);
  }

  __device__ __forceinline__ void epilogue(const HeldItem<C>& item, float grad_v_factor) {
    if constexpr (C::kOrderedDq) release_strip();
    note_overflow(params_, grad_k_.sample());
    grad_v_.for_each_square(warpgroup_, [&](int key, int column, const Accumulator<16>& square) {
      store(params_.grad_v, params_.v_sums, item, key, column, square, grad_v_factor);
    });
    grad_k_.for_each_square(warpgroup_, [&](int key, int column, const Accumulator<16>& square) {
      store(params_.grad_k, params_.k_sums, item, key, column, square, params_.scale);
    });
  }

 private:
  __device__ __forceinline__ auto products() const {
    if constexpr (kIsPaired) {
      const int warp = (4 * warpgroup_) + (first_row_ / 16);
      return PairedProducts<C::kKeys / 2>{shared_.mail.sums + (2 * warp), buffer_};
    } else {
      return OwnProducts();
    }
  }

  // The first column of this warpgroup's part 0 or 1 of dQ.
  __device__ __forceinline__ int dq_column(int part) const {
    if constexpr (kSecondPart == 64) return (128 * warpgroup_) + (64 * part);
    return part == 0 ? 64 * warpgroup_ : 128 + (32 * warpgroup_);
  }

  // The previous step's semaphore is released only here, when its additions have long landed.
  __device__ __forceinline__ void acquire_strip(int strip, int earlier_tiles) {
    if (strip == Sums::kNoStrip) {
      release_strip();
      return;
    }
    const Semaphore next =
        Semaphore::at((C::kBlocks * strip) + rank_in_pair<C::kBlocks>(), warpgroup_);
    const int seen = next.peek(params_.semaphores);
    release_strip();
    next.acquire(params_.semaphores, earlier_tiles, seen);
    held_ = next;
  }

  __device__ __forceinline__ void release_strip() {
    if (!held_.exists()) return;
    wait_for_writes();
    __syncwarp();
    held_.release(params_.semaphores);
    held_ = {};
  }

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

  const Params<C>& params_;
  Shared<C, Scratch>& shared_;
  const DropoutPattern& dropout_;
  Semaphore held_;
  int warpgroup_;
  int first_row_;        // This warp's, within any product.
  unsigned buffer_ = 0;  // The parity of the steps so far.
  GradK grad_k_;
  GradV grad_v_;
};

}  // namespace

void launch_backward_wide(const Launch& job, const AttentionBackward& call,
                          const BackwardPlan& plan) {
  with_kernel<kBackwardTunings.size()>(call.q.dtype, plan.tuning, [&]<class T, int kIndex>() {
    using C = Config<T, kIndex>;
    if constexpr (is_wide(C::kHeadDim)) launch_main<C, Wide<C>>(job, call, plan);
  });
}

}  // namespace tilewave::attention
