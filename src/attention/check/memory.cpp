// The checks of arguments.h that look at addresses and strides.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "attention/check/arguments.h"
#include "attention/check/refusal.h"
#include "runtime/addresses.h"
#include "runtime/dtype.h"
#include "sm90/tensor_map.h"

namespace tilewave::attention {
namespace {

void check_input(const char* name, const TensorView& view, const Sizes& sizes, DType dtype) {
  if (view.dtype != dtype) {
    refuse(name, " is ", dtype_name(view.dtype), ", but must have q's dtype, ", dtype_name(dtype));
  }
  if (view.sizes != sizes) {
    refuse(name, " has sizes ", text(view.sizes), ", but must have ", text(sizes));
  }
  if (!is_addressable(view)) {
    refuse(name, " has address ", view.data, " and strides ", text(view.strides),
           ", but the last stride must be 1, the token stride positive, and the address and the "
           "other strides non-negative multiples of 16 bytes");
  }
  check_elements(name, view);
}

void check_result(const char* name, const TensorView& view, const Sizes& sizes, DType dtype) {
  check_input(name, view, sizes, dtype);
  for (int dim = 0; dim < 3 && !is_empty(view); ++dim) {
    if (view.sizes.at(dim) > 1 && view.strides.at(dim) < view.sizes[3]) {
      refuse(name, " has strides ", text(view.strides),
             ", but its rows overlap unless each stride is at least its last size");
    }
  }
}

// It may be null.
template <class Element>
void check_array(const char* name, const Element* address) {
  if (!is_aligned(address, sizeof(Element))) {
    refuse(name, " is ", address, ", but must be aligned to ", sizeof(Element), " bytes");
  }
}

void check_packed_rows(const char* name, const TensorView& view) {
  if (view.sizes[2] > 1 && view.strides[2] >= sm90::RaggedMap::kWrapBytes / 2) {
    refuse(name, " has strides ", text(view.strides),
           ", but that of packed tokens must be under 2^34");
  }
}

template <class Call>
void check_packed_memory(const Call& call, const PackedSequences& packed) {
  if (packed.q_starts == nullptr || packed.kv_starts == nullptr) {
    refuse("packed sequences need both q_starts and kv_starts");
  }
  check_array("q_starts", packed.q_starts);
  check_array("kv_starts", packed.kv_starts);
  check_packed_rows("q", call.q);
  check_packed_rows("k", call.k);
  check_packed_rows("v", call.v);
}

bool needs_lse(const AttentionForward& /*call*/) { return true; }
bool needs_lse(const AttentionBackward& call) {
  return call.lse_parts == nullptr || call.checks_lse_parts || call.q.dtype == DType::kFloat32 ||
         call.grad_sinks != nullptr;
}

// Returns the sizes of `out`.
template <class Call>
Sizes check_common_memory(const Call& call) {
  check_input("q", call.q, call.q.sizes, call.q.dtype);
  check_input("k", call.k, call.k.sizes, call.q.dtype);
  check_input("v", call.v, call.v.sizes, call.q.dtype);
  if (call.options.mask) check_elements("mask", *call.options.mask);
  if (call.options.mask_summary) check_memory(*call.options.mask_summary);
  check_array("device_seed", call.options.dropout.device_seed);
  check_array("device_offset", call.options.dropout.device_offset);
  check_array("sinks", call.options.sinks);
  check_array("alibi.slopes", call.options.alibi.slopes);
  check_array("lse_parts", call.lse_parts);
  if (call.options.packed) check_packed_memory(call, *call.options.packed);
  if (needs_lse(call) && !is_empty(call.q) &&
      (call.lse == nullptr || !is_aligned(call.lse, sizeof(float)))) {
    refuse("lse is ", call.lse, ", but must point to batch x heads x q_len aligned floats");
  }
  return {call.q.sizes[0], call.q.sizes[1], call.q.sizes[2], call.v.sizes[3]};
}

}  // namespace

void check_elements(const char* name, const TensorView& view) {
  if (is_empty(view)) return;
  if (view.data == nullptr) refuse(name, " is null, but is not empty");
  if (!is_aligned(view.data, element_bytes(view.dtype))) {
    refuse(name, " has address ", view.data, ", but must be aligned to its elements");
  }
}

void check_memory(const MaskSummary& summary) {
  if (summary.data == nullptr && std::ranges::count(summary.blocks, 0) == 0) {
    refuse("the mask's summary is null, but is not empty");
  }
  if (summary.slots && (*summary.slots < 0 || *summary.slots > kMaxCount)) {
    refuse("the mask's summary has ", *summary.slots, " slots, but must have from 0 to 2^30");
  }
  check_array("the mask's summary", summary.data);
}

void check_memory(const AttentionForward& call) {
  check_result("out", call.out, check_common_memory(call), call.q.dtype);
  check_array("dropout_state", call.dropout_state);
}

void check_memory(const AttentionBackward& call) {
  const Sizes out_sizes = check_common_memory(call);
  check_input("out", call.out, out_sizes, call.q.dtype);
  check_input("grad_out", call.grad_out, out_sizes, call.q.dtype);
  check_result("grad_q", call.grad_q, call.q.sizes, call.q.dtype);
  check_result("grad_k", call.grad_k, call.k.sizes, call.q.dtype);
  check_result("grad_v", call.grad_v, call.v.sizes, call.q.dtype);
  if (call.grad_mask) check_elements("grad_mask", *call.grad_mask);
  if (call.options.packed) check_packed_rows("grad_out", call.grad_out);
  check_array("grad_lse", call.grad_lse);
  check_array("grad_sinks", call.grad_sinks);
  if (call.grad_sinks != nullptr && call.options.sinks == nullptr) refuse("grad_sinks needs sinks");
}

void check_workspace(Workspace workspace, std::size_t needed_bytes) {
  if (needed_bytes == 0) return;
  if (workspace.bytes < needed_bytes) {
    refuse("workspace has ", workspace.bytes, " bytes, but this call needs ", needed_bytes);
  }
  if (workspace.data == nullptr || !is_aligned(workspace.data, 16)) {
    refuse("workspace is at ", workspace.data, ", but must be device memory aligned to 16 bytes");
  }
}

}  // namespace tilewave::attention
