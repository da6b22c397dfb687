// A step of AdamW on many tensors at once.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <span>

#include "tilewave/tensor.h"

namespace tilewave {

// One parameter, as four arrays of `size` adjacent elements in device memory. It owns nothing.
// Arrays that are all aligned to 16 bytes are the fastest.
struct AdamWTensor {
  void* param = nullptr;
  void* grad = nullptr;
  void* exp_avg = nullptr;
  void* exp_avg_sq = nullptr;
  const float* step = nullptr;  // Device memory: the number of this step, from 1.
  std::int64_t size = 0;
};

// The numbers are rounded to float32. The pointers are to device memory, and optional.
struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;  // Both are at least 0 and below 1.
  double beta2 = 0.999;
  double eps = 1e-8;  // 0, or from 1e-37 to 1e30.
  double weight_decay = 1e-2;
  bool maximize = false;
  const float* device_lr = nullptr;   // Takes the place of `lr`.
  const float* grad_scale = nullptr;  // Divides the gradients, which are also stored so divided.
  const float* found_inf = nullptr;   // If it holds 1, nothing is written.
};

// Enqueues the step on `stream`, on the current device, and never waits for it. All arrays are of
// `dtype`, float16, bfloat16 or float32, and none overlaps another. The arithmetic is in float32,
// with the roundings of PyTorch's fused AdamW. `tensors` need not outlive the call, even in a CUDA
// graph.
//
// Throws std::invalid_argument for bad input, before any launch, and std::runtime_error if CUDA
// fails or the device is not a Hopper GPU.
void adamw(std::span<const AdamWTensor> tensors, DType dtype, const AdamWOptions& options,
           cudaStream_t stream);

}  // namespace tilewave
