// The operators behind tilewave.distributed. Python has checked their arguments and chosen a plan.
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <tuple>
#include <utility>
#include <vector>

#include "common/core_errors.h"
#include "gemm/matrices.h"
#include "tilewave/overlap.h"

namespace tilewave::binding {
namespace {

// Python knows each Overlap by a number.
class Overlaps {
 public:
  static Overlaps& instance() {
    static auto* const all = new Overlaps;  // Never destroyed: CUDA may have gone by then.
    return *all;
  }

  std::int64_t add(std::shared_ptr<Overlap> overlap) {
    const std::scoped_lock lock(mutex_);
    open_[++count_] = std::move(overlap);
    return count_;
  }

  std::shared_ptr<Overlap> find(std::int64_t handle, bool remove = false) {
    const std::scoped_lock lock(mutex_);
    const auto found = open_.find(handle);
    TORCH_CHECK(found != open_.end(), "overlap: the group has been closed");
    return remove ? open_.extract(found).mapped() : found->second;
  }

 private:
  std::mutex mutex_;
  std::map<std::int64_t, std::shared_ptr<Overlap>> open_;
  std::int64_t count_ = 0;
};

std::vector<std::int64_t> new_id() {
  const NcclUniqueId id = new_nccl_id();
  return {id.begin(), id.end()};
}

std::int64_t open_overlap(const std::vector<std::int64_t>& id_bytes, std::int64_t rank,
                          std::int64_t ranks, std::int64_t timeout_ms, c10::Device device) {
  NcclUniqueId id{};
  TORCH_CHECK_VALUE(id_bytes.size() == id.size(), "overlap: an id has ", id.size(), " bytes");
  std::ranges::copy(id_bytes, id.begin());
  const c10::cuda::CUDAGuard on_device(device);
  return Overlaps::instance().add(call_core([&] {
    return std::make_shared<Overlap>(id, static_cast<int>(rank), static_cast<int>(ranks),
                                     std::chrono::milliseconds(timeout_ms));
  }));
}

std::int64_t result_rows(Collective collective, std::int64_t rows, std::int64_t ranks,
                         at::IntArrayRef receive_rows) {
  if (collective == Collective::kReduceScatter) return rows / ranks;
  if (collective == Collective::kAllGather) return rows * ranks;
  return receive_rows.empty() ? rows : std::reduce(receive_rows.begin(), receive_rows.end());
}

// Returns the result and, for an all-gather, the gathered operand, band by band. Staging comes from
// the caching allocator. The one-GPU link brings its own `sink` for the result.
std::tuple<at::Tensor, at::Tensor> fused(const at::Tensor& a, const at::Tensor& b,
                                         const std::optional<at::Tensor>& bias, std::int64_t ranks,
                                         std::int64_t handle, std::int64_t collective_index,
                                         std::int64_t outer, at::IntArrayRef send_rows,
                                         at::IntArrayRef receive_rows, std::int64_t comm_sms,
                                         at::IntArrayRef band_ends, std::int64_t last_sms,
                                         const std::optional<at::Tensor>& sink) {
  const c10::cuda::CUDAGuard on_device(a.device());
  const std::shared_ptr<Overlap> overlap = Overlaps::instance().find(handle);
  const auto collective = static_cast<Collective>(collective_index);
  const bool gathers = collective == Collective::kAllGather;
  const bool in_place = collective == Collective::kAllReduce;
  const LeftLayout layout = gathers ? LeftLayout::kDense : LeftLayout::kByRows;
  const Factors factors(a, b, bias, in_place ? LeftLayout::kAny : layout, padded_dim(b.size(1)));

  const std::int64_t rows = result_rows(collective, a.size(0), ranks, receive_rows);
  const at::Tensor out = sink ? *sink : at::empty({rows, factors.n()}, a.options());
  const std::int64_t staged_rows = gathers ? rows : (in_place ? 0 : a.size(0));
  const at::Tensor staging =
      at::empty({staged_rows, gathers ? factors.k() : factors.n()}, a.options());
  const FusedProduct work{.collective = collective,
                          .product = factors.into(out),
                          .staging = {staging.mutable_data_ptr(), staging.nbytes()},
                          .outer = outer,
                          .send_rows = {send_rows.data(), send_rows.size()},
                          .receive_rows = {receive_rows.data(), receive_rows.size()},
                          .stages_by_band = true};
  const Plan plan{static_cast<int>(comm_sms), band_ends.vec(), static_cast<int>(last_sms)};
  call_core([&] { overlap->run(work, plan, c10::cuda::getCurrentCUDAStream()); });
  return {sink ? at::Tensor() : unpadded(out, b.size(1)),
          gathers ? unpadded(staging, a.size(1)) : at::Tensor()};
}

void communicate(const at::Tensor& source, const at::Tensor& target, std::int64_t handle,
                 std::int64_t collective, std::int64_t comm_sms) {
  const c10::cuda::CUDAGuard on_device(source.device());
  call_core([&] {
    Overlaps::instance().find(handle)->communicate(
        static_cast<Collective>(collective), matrix_of(source), matrix_of(target),
        static_cast<int>(comm_sms), c10::cuda::getCurrentCUDAStream());
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def("_nccl_version", []() -> std::int64_t { return nccl_version(); });
  library.def("_new_nccl_id", &new_id);
  library.def("_open_overlap", &open_overlap);
  library.def("_check_overlap",
              [](std::int64_t handle) { Overlaps::instance().find(handle)->check(); });
  library.def("_abort_overlap",
              [](std::int64_t handle) { Overlaps::instance().find(handle)->abort(); });
  library.def("_keep_communicators",
              [](std::int64_t handle, const std::vector<std::int64_t>& caps) {
                const std::vector<int> comm_sms(caps.begin(), caps.end());
                call_core([&] { Overlaps::instance().find(handle)->keep_only(comm_sms); });
              });
  library.def("_close_overlap",
              [](std::int64_t handle) { Overlaps::instance().find(handle, /*remove=*/true); });
  library.def(
      "_fused(Tensor a, Tensor b, Tensor? bias, int ranks, int overlap, int collective, int outer, "
      "int[] send_rows, int[] receive_rows, int comm_sms, int[] band_ends, int last_sms, "
      "Tensor(a!)? sink) -> "
      "(Tensor, Tensor)");
  library.impl("_fused", c10::DispatchKey::CUDA, TORCH_FN(fused));
  library.def(
      "_communicate(Tensor source, Tensor(a!) target, int overlap, int collective, int comm_sms) "
      "-> "
      "()");
  library.impl("_communicate", c10::DispatchKey::CUDA, TORCH_FN(communicate));
}

}  // namespace tilewave::binding
