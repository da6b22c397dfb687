// The consumer of the backward pass for head dims over 128; config.cuh has the other barriers.
//
// dK and dV of 64 keys would not fit one warpgroup's registers, so each warpgroup owns half of the
// head dim for all the item's keys. It holds them transposed, so the number of keys need not be
// wgmma's 64 rows. Each computes P and dS for half of the keys, and shares them with the other.
//
//   named barrier 1   both halves of P and dS are in shared memory. With two buffers for each,
//                     passing it also shows that the other warpgroup has done with the next two.
#include "attention/backward/kernel.cuh"
#include "attention/backward/scores.cuh"
#include "attention/backward/semaphore.cuh"
#include "attention/common/dispatch.cuh"
#include "sm90/wgmma.cuh"

namespace tilewave::attention {
namespace {

using namespace backward;

template <class C>
class Wide {
  using T = typename C::T;
  static_assert(C::kHeadDim == 256 && C::kQueries == 64 && C::kKeys % 16 == 0);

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
    grad_k_[0] = {};
    grad_k_[1] = {};
    grad_v_[0] = {};
    grad_v_[1] = {};
  }

  __device__ __forceinline__ void step(const Stages<C>& stage, const HeldItem<C>& item,
                                       bool is_last) {
    const auto& k = shared_.k[stage.k.index];
    const auto& q = shared_.q[stage.q.index];
    const auto& grad_out = shared_.grad_out[stage.grad_out.index];
    auto& shared_p = shared_.scratch.p[buffer_];
    auto& shared_ds = shared_.scratch.ds[buffer_];
    buffer_ ^= 1;
    const int key_offset = warpgroup_ * C::kKeys / 2;

    Accumulator<C::kKeys / 2> p;
    Accumulator<C::kKeys / 2> ds;
    shared_.q_pipe.wait(stage.q);
    multiply(p, rows_of(q), rows_of(k, key_offset));
    shared_.grad_out_pipe.wait(stage.grad_out);
    shared_.v_pipe.wait(stage.v);
    multiply(ds, rows_of(grad_out), rows_of(shared_.v[stage.v.index], key_offset));

    const Step step = receive_step(shared_, stage.q);
    const Scores<C, Down::kQueries, C::kKeys / 2> scores(params_, dropout_, step, item, first_row_,
                                                         key_offset);
    const RowValues delta = own_rows(shared_.delta[stage.q.index]);
    scores.finish(
        p, ds, [&] { return own_rows(shared_.lse_log2[stage.q.index]); }, [&] { return delta; },
        [&] { write_columns(shared_p, key_offset, first_row_, pack<T>(p)); });
    shared_.v_pipe.release(stage.v, is_last);
    write_columns(shared_ds, key_offset, first_row_, pack<T>(ds));
    publish_shared_writes();
    named_barrier_wait<32 * kConsumerWarps>(1);

    // There are registers for only 64 columns of dQ at a time. Each such part is added to the sums
    // while other products run.
    const TileOrigin queries =
        in_sums({item.keys.batch, step.head, step.row + first_row_}, item.span.q);
    Accumulator<64> grad_q;
    multiply(grad_q, columns_of(shared_ds), columns_of(k, column(0)));
    multiply_add(grad_v_[0], columns_of(grad_out, column(0)), rows_of(shared_p));
    multiply_add(grad_v_[1], columns_of(grad_out, column(1)), rows_of(shared_p));
    if (is_dq_ordered(params_)) acquire_strip(params_.q_sums.strip(queries), step.earlier_tiles);
    wait_for_products<2>(grad_q);
    params_.q_sums.add(queries, column(0), grad_q);

    multiply(grad_q, columns_of(shared_ds), columns_of(k, column(1)));
    wait_for_products<1>(grad_v_[0], grad_v_[1]);
    shared_.grad_out_pipe.release(stage.grad_out);
    multiply_add(grad_k_[0], columns_of(q, column(0)), rows_of(shared_ds));
    multiply_add(grad_k_[1], columns_of(q, column(1)), rows_of(shared_ds));
    wait_for_products<2>(grad_q);
    params_.q_sums.add(queries, column(1), grad_q);

    wait_for_products<0>(grad_k_[0], grad_k_[1]);
    shared_.q_pipe.release(stage.q);
  }

  __device__ __forceinline__ void epilogue(const HeldItem<C>& item, float grad_v_factor) {
    if constexpr (C::kOrderedDq) release_strip();
    float sample = 0;
#pragma unroll
    for (int i = 0; i < grad_k_[0].kSize; i += 4) sample += grad_k_[0][i] + grad_k_[0][i + 1];
    note_overflow(params_, sample);
    store_part(params_.grad_v, params_.v_sums, item, 0, grad_v_[0], grad_v_factor);
    store_part(params_.grad_v, params_.v_sums, item, 1, grad_v_[1], grad_v_factor);
    store_part(params_.grad_k, params_.k_sums, item, 0, grad_k_[0], params_.scale);
    store_part(params_.grad_k, params_.k_sums, item, 1, grad_k_[1], params_.scale);
  }

 private:
  // The first of the 64 columns of the head dim in this warpgroup's part 0 or 1.
  __device__ __forceinline__ int column(int part) const { return (128 * warpgroup_) + (64 * part); }

  // The previous step's semaphore is released only here, when its additions have long landed.
  __device__ __forceinline__ void acquire_strip(int strip, int earlier_tiles) {
    if (strip == Sums::kNoStrip) {
      release_strip();
      return;
    }
    const Semaphore next = Semaphore::at(strip, warpgroup_);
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

  __device__ __forceinline__ RowValues own_rows(const float (&values)[C::kQueries]) const {
    return {{values[stored_position(first_row_ + fragment_row(lane_index(), 0))],
             values[stored_position(first_row_ + fragment_row(lane_index(), 1))]}};
  }

  // The sums take each 16x16 square still transposed, and postprocess.cu turns it back.
  __device__ __forceinline__ void store_part(const Rows<T>& gradient, const Sums& sums,
                                             const HeldItem<C>& item, int part,
                                             const Accumulator<C::kKeys>& transposed,
                                             float factor) const {
    TileOrigin keys = item.keys;
#pragma unroll
    for (int first = 0; first < transposed.kSize; first += 8, keys.row += 16) {
      Accumulator<16> square;
#pragma unroll
      for (int i = 0; i < square.kSize; ++i) square[i] = transposed[first + i];
      if (params_.owns_keys) {
        scale_rows(square, factor, factor);
        PackedTile<T, 16> packed = pack<T>(square);
        transpose_squares(packed);
        within(gradient, item.span.k).store(keys, column(part) + first_row_, packed);
      } else {
        sums.add(in_sums(keys, item.span.k), column(part) + first_row_, square);
      }
    }
  }

  const Params<C>& params_;
  Shared<C, Scratch>& shared_;
  const DropoutPattern& dropout_;
  Semaphore held_;
  int warpgroup_;
  int first_row_;  // This warp's, within any product.
  int buffer_ = 0;
  Accumulator<C::kKeys> grad_k_[2];
  Accumulator<C::kKeys> grad_v_[2];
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
