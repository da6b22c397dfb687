// A problem's tensors on the device, and the two passes over them through the public API.
//
// Each tensor and workspace has an allocation of exactly its size, so that compute-sanitizer sees
// any access past its end. Results and workspaces start as NaN, but for results that are meant to
// end as NaN.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "attention/inputs.h"
#include "attention/problem.h"
#include "attention/reference.h"
#include "support/array.h"
#include "tilewave/attention.h"

namespace tilewave::test {

// Throws unless `status` is success.
void check(cudaError_t status);

class DeviceMemory {
 public:
  explicit DeviceMemory(std::size_t bytes);

  void* data() const { return data_.get(); }
  std::size_t bytes() const { return bytes_; }
  void fill_with_nan() const;
  void fill_with_zeros() const;

 private:
  std::unique_ptr<void, cudaError_t (*)(void*)> data_{nullptr, cudaFree};
  std::size_t bytes_;
};

class DeviceArray {
 public:
  DeviceArray(const Sizes& sizes, DType dtype);
  DeviceArray(const Array& array, DType dtype);

  TensorView view() const;
  Array download() const;
  void fill_with_nan() const { memory_.fill_with_nan(); }
  void fill_with_zeros() const { memory_.fill_with_zeros(); }

 private:
  Sizes sizes_;
  DType dtype_;
  DeviceMemory memory_;
};

// What the backward pass gets of `lse_parts`.
enum class LseParts : std::uint8_t { kNone, kGiven, kChecked };

class DeviceCall {
 public:
  // The workspaces start `workspace_offset` bytes into their allocations.
  DeviceCall(const Problem& problem, const Inputs& inputs, std::size_t workspace_offset = 0);

  // Overwrites the packed lengths on the device with as many others.
  void set_starts(const Starts& starts) const;

  // Queues the forward pass, then the backward pass.
  void launch(cudaStream_t stream, LseParts parts = LseParts::kGiven) const;

  // Waits for the device, and leaves results and workspaces as they started.
  Results take_results() const;

 private:
  void reset_results() const;
  TensorView mask_view(const MaskKind& kind) const;
  AttentionOptions options() const;
  AttentionForward forward(LseParts parts) const;
  AttentionBackward backward(LseParts parts) const;

  Problem problem_;
  std::size_t workspace_offset_;
  DeviceArray q_, k_, v_, grad_out_, mask_, out_, lse_, grad_q_, grad_k_, grad_v_, grad_mask_;
  DeviceArray sinks_, grad_lse_, grad_sinks_;
  DeviceMemory lse_parts_, q_starts_, kv_starts_;
  DeviceMemory dropout_source_, dropout_state_;  // Each holds a seed and an offset, or nothing.
  DeviceMemory forward_workspace_, backward_workspace_;
};

}  // namespace tilewave::test
