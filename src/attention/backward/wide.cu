// The backward pass for head dims over 128: two orders for the work of wide_consumer.cuh.
#include <type_traits>

#include "attention/backward/kernel.cuh"
#include "attention/backward/semaphore.cuh"
#include "attention/backward/wide_consumer.cuh"
#include "attention/common/dispatch.cuh"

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
  __device__ __forceinline__ void close() const {
    mailboxes[0].close(lap);
    mailboxes[1].close(lap);
  }
};

// Each step ends before the next begins.
template <class C>
class InTurn : public WideConsumer<C> {
  using Base = WideConsumer<C>;
  using Base::buffer_, Base::grad_k_, Base::grad_v_, Base::params_, Base::shared_, Base::warpgroup_;

 public:
  using Base::Base;

  __device__ __forceinline__ void step(const Stages<C>& stage, const HeldItem<C>& item,
                                       bool is_last) {
    typename Base::OwnScores p;
    typename Base::OwnScores ds;
    shared_.q_pipe.wait(stage.q);
    this->start_scores(p, stage);
    this->start_dp(ds, stage);
    const Step step = receive_step(shared_, stage.q);
    this->share_scores(p, ds, products(), step, stage, item, is_last);
    Base::meet();

    // Each part of dQ is added to the sums while other products run.
    const TileOrigin strip = this->strip_of(step, item);
    const int first_column = first_own_column<C::kBlocks>();
    typename Base::FirstDq first;
    this->start_dq(first, 0, buffer_, stage);
    grad_v_.add(shared_.grad_out[stage.grad_out.index], shared_.scratch.p[buffer_], warpgroup_);
    if (is_dq_ordered(params_)) acquire_strip(params_.q_sums.strip(strip), step.earlier_tiles);
    wait_for_products<Base::GradV::kProducts>(first);
    params_.q_sums.add(strip, first_column + this->dq_column(0), first);

    typename Base::SecondDq second;
    // The next dP waits for a single stage of dO to be refilled. Releasing it before the next
    // product is started makes the pass 3% faster at head dim 256, and 6% at 512.
    constexpr bool kReleasesFirst = C::kGradOutStages == 1;
    if constexpr (!kReleasesFirst) this->start_dq(second, 1, buffer_, stage);
    grad_v_.template wait<(kReleasesFirst ? 0 : 1)>();
    shared_.grad_out_pipe.release(stage.grad_out);
    if constexpr (kReleasesFirst) this->start_dq(second, 1, buffer_, stage);
    grad_k_.add(shared_.q[stage.q.index], shared_.scratch.ds[buffer_], warpgroup_);
    wait_for_products<Base::GradK::kProducts>(second);
    params_.q_sums.add(strip, first_column + this->dq_column(1), second);

    grad_k_.template wait<0>();
    shared_.q_pipe.release(stage.q);
    buffer_ ^= 1;
  }

  __device__ __forceinline__ void epilogue(const HeldItem<C>& item, float grad_v_factor) {
    if constexpr (C::kOrderedDq) release_strip();
    Base::epilogue(item, grad_v_factor);
  }

  __device__ __forceinline__ void close_mailboxes() const { products().close(); }

 private:
  __device__ __forceinline__ auto products() const {
    if constexpr (Base::kIsPaired) {
      const int warp = (4 * warpgroup_) + (this->first_row_ / 16);
      return PairedProducts<C::kKeys / 2>{shared_.mail.sums + (2 * warp), buffer_};
    } else {
      return OwnProducts<0>();
    }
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

  Semaphore held_;
};

// A step's dQ, dV and dK run between the next step's S and dP, and hide its exponentials. That
// takes a third stage of Q, and registers for scores beside dQ. ptxas serialises unless every
// product has been waited for at the end of an iteration.
template <class C>
class Interleaved : public WideConsumer<C> {
  using Base = WideConsumer<C>;
  using Base::buffer_, Base::grad_k_, Base::grad_v_, Base::params_, Base::shared_, Base::warpgroup_;
  static constexpr int kOfV = Base::GradV::kProducts;
  static constexpr int kOfK = Base::GradK::kProducts;
  static_assert(C::kTuning.features == 0 && !Base::kIsPaired && C::kQStages == 3);

 public:
  using Base::Base;

  __device__ __forceinline__ void first_step(const Stages<C>& stage, const HeldItem<C>& item,
                                             bool is_last) {
    typename Base::OwnScores p;
    typename Base::OwnScores ds;
    const Step step = receive(stage);
    this->start_scores(p, stage);
    this->start_dp(ds, stage);
    this->share_scores(p, ds, OwnProducts<0>(), step, stage, item, is_last);
    defer(step, stage, item);
  }

  __device__ __forceinline__ void step(const Stages<C>& stage, const HeldItem<C>& item,
                                       bool is_last) {
    typename Base::OwnScores p;
    typename Base::OwnScores ds;
    typename Base::FirstDq first;
    typename Base::SecondDq second;
    Base::meet();
    this->start_dq(first, 0, buffer_ ^ 1, stage);
    start_grad_v();
    const Step step = receive(stage);
    this->start_scores(p, stage);
    wait_for_products<kOfV + 1>(first);
    // The additions go in three runs. A longer run would hold up the next product.
    add_half(first, 0);
    finish_grad_v<1>();
    this->start_dp(ds, stage);
    this->start_dq(second, 1, buffer_ ^ 1, stage);
    start_grad_k();
    add_half(first, 1);
    this->share_scores(p, ds, OwnProducts<1 + kOfK>(), step, stage, item, is_last);
    wait_for_products<kOfK>(second);
    params_.q_sums.add(strip_, this->dq_column(1), second);
    finish_grad_k();
    defer(step, stage, item);
  }

  // The last step's dQ, dV and dK. It releases K.
  __device__ __forceinline__ void drain(const Stages<C>& stage) {
    typename Base::FirstDq first;
    typename Base::SecondDq second;
    Base::meet();
    this->start_dq(first, 0, buffer_ ^ 1, stage);
    this->start_dq(second, 1, buffer_ ^ 1, stage);
    start_grad_v();
    start_grad_k();
    wait_for_products<kOfV + kOfK>(first, second);
    shared_.k_pipe.release(stage.k);
    params_.q_sums.add(strip_, this->dq_column(0), first);
    finish_grad_v<kOfK>();
    params_.q_sums.add(strip_, this->dq_column(1), second);
    finish_grad_k();
  }

 private:
  __device__ __forceinline__ Step receive(const Stages<C>& stage) const {
    shared_.q_pipe.wait(stage.q);
    return receive_step(shared_, stage.q);
  }

  __device__ __forceinline__ void defer(const Step& step, const Stages<C>& stage,
                                        const HeldItem<C>& item) {
    buffer_ ^= 1;
    strip_ = this->strip_of(step, item);
    q_index_ = stage.q.index;
    grad_out_index_ = stage.grad_out.index;
  }

  __device__ __forceinline__ void add_half(const typename Base::FirstDq& grad_q, int half) const {
    Accumulator<32> columns;
#pragma unroll
    for (int i = 0; i < columns.kSize; ++i) columns[i] = grad_q[(columns.kSize * half) + i];
    params_.q_sums.add(strip_, this->dq_column(0) + (32 * half), columns);
  }

  __device__ __forceinline__ void start_grad_v() {
    grad_v_.add(shared_.grad_out[grad_out_index_], shared_.scratch.p[buffer_ ^ 1], warpgroup_);
  }
  __device__ __forceinline__ void start_grad_k() {
    grad_k_.add(shared_.q[q_index_], shared_.scratch.ds[buffer_ ^ 1], warpgroup_);
  }

  template <int kStillRunning>
  __device__ __forceinline__ void finish_grad_v() {
    grad_v_.template wait<kStillRunning>();
    shared_.grad_out_pipe.drained[grad_out_index_].arrive_as_warp();
  }
  __device__ __forceinline__ void finish_grad_k() {
    grad_k_.template wait<0>();
    shared_.q_pipe.drained[q_index_].arrive_as_warp();
  }

  // Of the step before.
  TileOrigin strip_{};
  int q_index_ = 0;
  int grad_out_index_ = 0;
};

}  // namespace

void launch_backward_wide(const Launch& job, const AttentionBackward& call,
                          const BackwardPlan& plan) {
  with_kernel<kBackwardTunings.size()>(call.q.dtype, plan.tuning, [&]<class T, int kIndex>() {
    using C = Config<T, kIndex>;
    using Consumer = std::conditional_t<C::kInterleaves, Interleaved<C>, InTurn<C>>;
    if constexpr (is_wide(C::kHeadDim)) launch_main<C, Consumer>(job, call, plan);
  });
}

}  // namespace tilewave::attention
