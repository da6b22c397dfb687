// What both passes over small windows share: a call with a bias, and many heads of at most 64
// queries, keys and columns, as in Swin.
//
// A block is one warpgroup. It stays with one head and strides through the batch, so a bias that
// the batch shares is read once, and its gradient is summed in registers.
//
//   filled   a stage's tiles have arrived. A __syncthreads() frees the stage.
#pragma once

#include <cmath>

#include "attention/common/softmax.cuh"
#include "attention/mask/dense_mask.cuh"
#include "sm90/global_memory.cuh"
#include "sm90/launch.cuh"
#include "sm90/wgmma.cuh"

namespace tilewave::attention::small {

using namespace sm90;

inline constexpr int kSide = SmallPlan::kSide;
using Scores = Accumulator<kSide>;
template <class T>
using Tile = SharedTile<T, kSide, kSide>;

// The inputs, in the order q, k, v and in the backward pass grad_out.
template <int kInputs>
struct Inputs {
  TensorMap maps[kInputs];
  DenseMask mask;
  Shape shape;
  int splits;
  float scale;

  template <class... Views>
  static Inputs of(const Launch& job, const SmallPlan& plan, const Views&... views) {
    return {.maps = {make_tensor_map(views, kSide)...},
            .mask = DenseMask::of(job, plan.mask),
            .shape = job.request.shape,
            .splits = plan.splits,
            .scale = job.scale};
  }

  Grid grid(std::size_t shared_bytes) const {
    return {splits * shape.heads, kWarpgroupThreads, shared_bytes};
  }
};

template <class T, int kInputs>
struct Stages {
  static constexpr int kCount = 2;

  Tile<T> tiles[kCount][kInputs];
  Barrier filled[kCount];
};

// The whole block calls `visit(tiles, logits, corner)` for each of its windows, with a warp's share
// of the logits. `start_products(tiles)` may queue other products behind S.
template <int kOtherProducts, class T, int kInputs, class Start, class Visit>
__device__ __forceinline__ void for_each_window(const Inputs<kInputs>& inputs,
                                                Stages<T, kInputs>& stages, Start start_products,
                                                Visit visit) {
  constexpr int kCount = Stages<T, kInputs>::kCount;
  const Shape& shape = inputs.shape;
  const int block = static_cast<int>(blockIdx.x);
  Corner corner{block / shape.heads, block % shape.heads, 16 * warp_index(), 0};
  const auto load = [&](int index, int batch) {
    if (corner.query != 0 || batch >= shape.batch) return;
    if (elect_one()) {
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
        load_tile(stages.tiles[index][input], inputs.maps[input], {batch, corner.head, 0},
                  stages.filled[index]);
      }
    }
    __syncwarp();
  };
  if (threadIdx.x == 0) {
    for (Barrier& filled : stages.filled) filled.init(kInputs);
  }
  publish_barriers();
  wait_for_previous_kernel();
  for (int index = 0; index < kCount; ++index) load(index, corner.batch + (index * inputs.splits));

  Scores bias;
  bool has_bias = false;
  for (Stage<kCount> stage; corner.batch < shape.batch; stage.advance()) {
    if (!has_bias) {
      const auto keep = [&](int i, float term) { bias[i] = term; };
      const Place place = Place::of<Down::kQueries>(corner);
      if (inputs.mask.dtype == DType::kFloat32) {
        inputs.mask.template read<Down::kQueries, float, kSide>(corner.batch, corner.head, place,
                                                                keep);
      } else {
        inputs.mask.template read<Down::kQueries, T, kSide>(corner.batch, corner.head, place, keep);
      }
      hide_unseen<Down::kQueries>(bias, shape, corner, -INFINITY);
      has_bias = inputs.mask.strides.batch == 0;
    }
    const auto& tiles = stages.tiles[stage.index];
    stages.filled[stage.index].wait(stage.lap);
    Scores logits;
    multiply(logits, rows_of(tiles[0]), rows_of(tiles[1]));
    start_products(tiles);
    wait_for_products<kOtherProducts>(logits);
#pragma unroll
    for (int i = 0; i < logits.kSize; ++i) {
      const float logit = __fadd_rn(__fmul_rn(logits[i], inputs.scale), bias[i]);
      logits[i] = bias[i] == -INFINITY ? -INFINITY : logit;
    }
    visit(tiles, logits, corner);
    __syncthreads();
    load(stage.index, corner.batch + (kCount * inputs.splits));
    corner.batch += inputs.splits;
  }
}

}  // namespace tilewave::attention::small
