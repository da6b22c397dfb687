#include "tilewave/overlap.h"

#include <array>
#include <optional>
#include <vector>

#include "gemm/arguments.h"
#include "overlap/bands.h"
#include "overlap/communicators.h"
#include "overlap/end_call.h"
#include "overlap/side_stream.h"
#include "overlap/transfer.h"
#include "runtime/cuda_check.h"
#include "runtime/current_device.h"
#include "runtime/require.h"

namespace tilewave {
namespace {

using namespace overlap;

MatrixView staged(const Workspace& staging, DType dtype, std::int64_t rows, std::int64_t columns) {
  const auto bytes = static_cast<std::size_t>(rows * columns * 2);
  require(staging.bytes >= bytes, "overlap: staging has ", staging.bytes, " bytes, but needs ",
          bytes);
  return {staging.data, dtype, rows, columns, columns, 1};
}

BandedProduct banded_product(Collective collective, const Transfer& transfer, BandEnds ends) {
  if (collective == Collective::kAllReduce) return for_all_reduce(ends);
  if (collective == Collective::kAllToAll) return for_all_to_all(ends, transfer.send_rows());
  return for_reduce_scatter(ends, transfer.sharding());
}

}  // namespace

class Overlap::State {
 public:
  State(const Communicators::Maker& make_first, std::chrono::milliseconds timeout)
      : comms_(make_first, timeout) {
    ender_ = std::make_unique<CallEnder>(comms_);
  }

  Communicators& comms() { return comms_; }

  // One launch signals each band but the last to the side stream. The last follows the product on
  // the caller's stream, where all SMs are free.
  void multiply_then_send(const FusedProduct& fused, const Plan& plan, cudaStream_t stream) {
    const Collective collective = fused.collective;
    const MatrixView& result = fused.product.out;
    Product product = fused.product;
    if (collective != Collective::kAllReduce) {
      product.out = staged(fused.staging, result.dtype, product.a.rows, result.columns);
    }
    if (collective != Collective::kAllToAll && comms_.rank() != 0) product.bias = nullptr;
    const Transfer transfer(collective, product.out, result, comms_.ranks(), fused.outer,
                            fused.send_rows, fused.receive_rows);
    check_plan(plan, transfer.length());
    // The runs of uneven shares differ by rank, but all ranks must refuse a plan or none.
    require(collective != Collective::kAllToAll ||
                comms_.ranks() * std::ssize(plan.band_ends) <= kMaxRowRuns,
            "overlap: there are ", comms_.ranks(), " ranks and ", plan.band_ends.size(),
            " bands, but their product must be at most ", kMaxRowRuns);
    const BandedProduct banded = banded_product(collective, transfer, plan.band_ends);
    const int last = static_cast<int>(plan.band_ends.size()) - 1;
    GemmOptions options{
        .free_sms = last > 0 ? plan.comm_sms : 0, .runs = banded.runs, .signals = {}};
    if (!banded.runs.empty()) check_gemm(product, options);

    enqueue({result}, plan.last_sms, stream, [&] {
      comms_.capped_at(plan.last_sms);
      if (last > 0) {
        comms_.capped_at(plan.comm_sms);
        options.signals = side_.new_signals(banded.needed[last - 1]);
        side_.wait_for(stream);
      }
      if (!banded.runs.empty()) gemm(product, options, stream);
      for (int band = 0, awaited = 0; band < last; ++band) {
        while (awaited < banded.needed[band]) side_.wait_for_band(options.signals, awaited++);
        transfer.enqueue(plan.band_ends, band, comms_.capped_at(plan.comm_sms), side_.get());
      }
      if (last > 0) side_.hold_back(stream);
      transfer.enqueue(plan.band_ends, last, comms_.capped_at(plan.last_sms), stream);
    });
  }

  // A launch for the rank's own rows, then one for each band, ordered by events. A single launch
  // would have to spin for its input, and would never end if NCCL found no free SM.
  void gather_then_multiply(const FusedProduct& fused, const Plan& plan, cudaStream_t stream) {
    const MatrixView& share = fused.product.a;
    Product others = fused.product;
    others.a = staged(fused.staging, share.dtype, share.rows * comms_.ranks(), share.columns);
    const Transfer transfer(Collective::kAllGather, share, others.a, comms_.ranks(), fused.outer);
    check_plan(plan, transfer.length());
    check_gemm(others, {});
    require(others.out.rows == 1 || others.out.row_stride == others.out.columns,
            "overlap: out has a row stride of ", others.out.row_stride, ", but must be dense");
    const int bands = static_cast<int>(plan.band_ends.size());
    const std::vector<RowRun> own = own_runs(transfer.sharding(), comms_.rank(), share.rows);
    std::vector<std::vector<RowRun>> theirs;
    for (int band = 0; band < bands; ++band) {
      const Rows rows = band_of_share(plan.band_ends, band, share.rows);
      theirs.push_back(
          gathered_runs(transfer.sharding(), comms_.rank(), rows, fused.stages_by_band));
      check_gemm(others, {.runs = theirs.back(), .signals = {}});
    }

    enqueue({others.out, others.a}, plan.comm_sms, stream, [&] {
      const nccl::Connection over = comms_.capped_at(plan.comm_sms);
      const auto gather = [&](int band) {
        comms_.check();
        if (fused.stages_by_band) {
          transfer.enqueue(plan.band_ends, band, over, side_.get());
        } else {
          transfer.enqueue_messages(plan.band_ends, band, over, side_.get());
        }
        gathered_[band % 2].record(side_.get());
      };
      side_.wait_for(stream);
      gather(0);
      gemm(fused.product, {.free_sms = plan.comm_sms, .runs = own, .signals = {}}, stream);
      for (int band = 0; band < bands; ++band) {
        // Where all streams share one queue, a gather behind the wait would be held up by it.
        const bool has_next = band + 1 < bands;
        if (has_next) gather(band + 1);
        gathered_[band % 2].make_wait(stream);
        if (theirs[band].empty()) continue;
        gemm(others,
             {.free_sms = has_next ? plan.comm_sms : 0, .runs = theirs[band], .signals = {}},
             stream);
      }
    });
  }

  void communicate(const Transfer& transfer, const MatrixView& target, int comm_sms,
                   cudaStream_t stream) {
    const Plan whole{.comm_sms = comm_sms, .band_ends = {transfer.length()}};
    if (comm_sms != 0) check_plan(whole, transfer.length());
    // Receipts would add to the time that is being measured.
    enqueue({target}, std::nullopt, stream,
            [&] { transfer.enqueue(whole.band_ends, 0, comms_.capped_at(comm_sms), stream); });
  }

 private:
  // The ranks exchange their receipts (end_call.h) on the communicator of `receipt_sms`.
  template <class Work>
  void enqueue(const Results& results, std::optional<int> receipt_sms, cudaStream_t stream,
               Work work) {
    int device = 0;
    check_cuda(cudaGetDevice(&device), "cudaGetDevice");
    require(device == comms_.device(), "overlap: the current device is ", device,
            ", but the group was set up on device ", comms_.device());
    bind_current_device();
    // A graph keeps no order of launches between its branches, which a wait for a flag relies on.
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check_cuda(cudaStreamIsCapturing(stream, &capture), "cudaStreamIsCapturing");
    require(capture == cudaStreamCaptureStatusNone,
            "overlap: a call cannot be captured in a graph");

    comms_.watch_call([&](std::uint32_t call) {
      previous_call_.make_wait(stream);  // It may be on another stream, and owns the flags.
      try {
        work();
      } catch (const std::exception&) {
        side_.hold_back(stream);  // The caller may free the buffers that earlier bands still use.
        throw;
      }
      std::optional<nccl::Connection> over;
      if (receipt_sms) over = comms_.capped_at(*receipt_sms);
      ender_->enqueue(call, results, over ? &*over : nullptr, stream);
      previous_call_.record(stream);
    });
  }

  SideStream side_;
  Event previous_call_;
  std::array<Event, 2> gathered_;
  std::unique_ptr<CallEnder> ender_;  // Made after comms_, which knows the ranks.
  Communicators comms_;               // Last, since its end waits for the calls that use the rest.
};

Overlap::Overlap(ncclComm* comm, std::chrono::milliseconds timeout) {
  require(comm != nullptr, "overlap: the communicator is null");
  state_ = std::make_unique<State>(Communicators::split_of(comm), timeout);
}

Overlap::Overlap(const NcclUniqueId& id, int rank, int ranks, std::chrono::milliseconds timeout) {
  require(rank >= 0 && rank < ranks, "overlap: rank is ", rank, ", but must be from 0 to ",
          ranks - 1);
  const auto connect = [=](nccl::Comm* made, nccl::Config* config) {
    return nccl::library().init_rank(made, ranks, id, rank, config);
  };
  state_ = std::make_unique<State>(Communicators::Maker{connect}, timeout);
}

Overlap::~Overlap() = default;

void Overlap::keep_only(std::span<const int> comm_sms) {
  require(!comm_sms.empty(),
          "overlap: comm_sms is empty, but one communicator must stay. To free all, destroy the "
          "Overlap");
  for (const int sms : comm_sms) {
    if (sms != 0) check_cap("comm_sms", sms);
  }
  state_->comms().keep_only(comm_sms);
}

void Overlap::abort() { state_->comms().fail("it was aborted"); }

void Overlap::check() const { state_->comms().check(); }

void Overlap::run(const FusedProduct& fused, const Plan& plan, cudaStream_t stream) {
  check_banded_operands(fused.product);
  require(fused.collective == Collective::kAllReduce || is_stored_by_rows(fused.product.a),
          "overlap: a is stored by columns, which only an all-reduce accepts");
  if (fused.collective == Collective::kAllGather) {
    state_->gather_then_multiply(fused, plan, stream);
  } else {
    require(fused.collective != Collective::kAllReduce ||
                fused.product.out.rows == fused.product.a.rows,
            "overlap: out has ", fused.product.out.rows, " rows, but must have as many as a, ",
            fused.product.a.rows);
    state_->multiply_then_send(fused, plan, stream);
  }
}

void Overlap::communicate(Collective collective, const MatrixView& source, const MatrixView& target,
                          int comm_sms, cudaStream_t stream) {
  state_->communicate(Transfer(collective, source, target, state_->comms().ranks()), target,
                      comm_sms, stream);
}

}  // namespace tilewave
