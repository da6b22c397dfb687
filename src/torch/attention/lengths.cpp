#include "attention/lengths.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/library.h>

#include <cstddef>
#include <limits>

#include "common/find_op.h"
#include "meter/streams.h"

namespace tilewave::binding {
namespace {

// Such a tensor has no storage of its own.
bool is_wrapper(const at::Tensor& tensor) {
  return is_transformed(tensor) || tensor.key_set().has(c10::DispatchKey::Functionalize);
}

std::vector<std::int64_t> entries_of(const at::Tensor& starts) {
  const at::Tensor here = starts.to(at::kCPU, at::kLong).contiguous();
  if (!is_wrapper(here)) {
    const auto* first = here.const_data_ptr<std::int64_t>();
    return {first, first + here.numel()};
  }
  std::vector<std::int64_t> entries;
  for (const at::Tensor& entry : here.unbind()) entries.push_back(entry.item<std::int64_t>());
  return entries;
}

using Tokens = std::optional<c10::SymInt>;

// Takes lengths from the CPU, and checks them for each side whose number of tokens is given. It is
// an operator so that no compiler drops the first copy, which is pageable: the transfer has read it
// when this returns, with no wait for the device. The caller's tensor may be pinned, and rewritten.
at::Tensor upload_starts(const at::Tensor& starts, Tokens q_tokens, Tokens kv_tokens,
                         c10::Device device) {
  if (q_tokens) checked_starts("cu_seqlens_q", starts, q_tokens->guard_int(__FILE__, __LINE__));
  if (kv_tokens) checked_starts("cu_seqlens_k", starts, kv_tokens->guard_int(__FILE__, __LINE__));
  return starts.to(at::kInt, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous)
      .to(device, at::kInt, /*non_blocking=*/true);
}

at::Tensor kernel_starts(const at::Tensor& starts, const Tokens& q_tokens, const Tokens& kv_tokens,
                         c10::Device device) {
  if (starts.is_cpu()) {
    static const auto upload = find_op<upload_starts>("tilewave::_upload_starts");
    return upload.call(starts, q_tokens, kv_tokens, device);
  }
  if (starts.scalar_type() == at::kInt) return starts;
  // An entry that is out of range stays so.
  return starts.clamp(-1, std::numeric_limits<std::int32_t>::max()).to(at::kInt);
}

}  // namespace

bool is_readable(const at::Tensor& starts) {
  if (is_traced(starts) || starts.is_meta()) return false;
  if (!is_wrapper(starts)) return !meter::is_capturing(starts.device());
  // A wrapper does not show what is inside it: maybe a fake tensor, or lengths that vmap varies.
  if (c10::impl::dispatch_mode_enabled()) return false;
  try {
    starts.select(0, 0).item();
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

std::vector<std::int64_t> checked_starts(const char* name, const at::Tensor& starts,
                                         std::int64_t tokens) {
  std::vector<std::int64_t> entries = entries_of(starts);
  std::int64_t least = 0;
  for (std::size_t index = 0; index < entries.size(); least = entries[index++]) {
    TORCH_CHECK_VALUE(entries[index] >= least && entries[index] <= tokens, "attention: ", name, "[",
                      index, "] is ", entries[index], ", but must be from ", least, " to ", tokens,
                      ": the entries may not decrease, be negative or pass the number of tokens");
  }
  return entries;
}

void put_starts_on_device(Call& call) {
  const c10::SymInt q_tokens = call.q.sym_size(2), kv_tokens = call.k.sym_size(2);
  const c10::Device device = call.q.device();
  if (call.kv_starts.is_same(call.q_starts)) {
    call.q_starts = call.kv_starts = kernel_starts(call.q_starts, q_tokens, kv_tokens, device);
  } else {
    call.q_starts = kernel_starts(call.q_starts, q_tokens, std::nullopt, device);
    call.kv_starts = kernel_starts(call.kv_starts, std::nullopt, kv_tokens, device);
  }
}

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def(
      "_upload_starts(Tensor starts, SymInt? q_tokens, SymInt? kv_tokens, Device device) -> Tensor",
      {at::Tag::pt2_compliant_tag, at::Tag::cudagraph_unsafe});
  library.impl("_upload_starts", c10::DispatchKey::CPU, TORCH_FN(upload_starts));
}

}  // namespace tilewave::binding
