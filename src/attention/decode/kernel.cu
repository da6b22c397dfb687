// The forward pass for a few queries against many keys (split-KV). It is bound by memory bandwidth.
// The warp roles and the timeline of a step are in docs/kernels-forward.md.
//
//   pipe              guards one ring, whose stages hold tiles of K and V alternately
//   named barrier 1   the consumer warpgroup has gathered Q into shared memory
#include <cmath>

#include "attention/common/dispatch.cuh"
#include "attention/common/row_shift.cuh"
#include "attention/common/rows.cuh"
#include "attention/common/softcap.cuh"
#include "attention/common/softmax.cuh"
#include "attention/kernels.h"
#include "attention/mask/dense_mask.cuh"
#include "attention/mask/visible_tiles.cuh"
#include "attention/plan/tuning.h"
#include "sm90/global_memory.cuh"
#include "sm90/launch.cuh"
#include "sm90/pipe.cuh"
#include "sm90/wgmma.cuh"

namespace tilewave::attention {
namespace {

using namespace sm90;

constexpr int kRows = DecodePlan::kRows;
constexpr int kKeys = DecodePlan::kKeys;
constexpr int kThreads = kWarpgroupThreads + 32;

template <class Element, int kIndex>
struct Config {
  using T = Element;
  static constexpr int kHeadDim = kDecodeTunings[kIndex].head_dim;
  static constexpr int kStages = kDecodeTunings[kIndex].stages;
  static constexpr int kBlocksPerSm = kDecodeTunings[kIndex].blocks_per_sm;
};

template <class T>
struct Params {
  TensorMap k, v;
  Rows<T> q, out;
  float* lse;
  RowShift* shifts;          // May be null.
  float* partial_out;        // [batch, heads, q_len, splits, value_dim]
  RowTotal* partial_totals;  // [batch, heads, q_len, splits]
  DenseMask mask;
  Shape shape;
  DecodePlan plan;
  float scale;
  Span span;
  Softcap softcap;
  const float* sinks;  // With several splits, the merge adds them instead.
};

template <class C>
struct Shared {
  SharedTile<typename C::T, kRows, C::kHeadDim> q;
  SharedTile<typename C::T, kKeys, C::kHeadDim> ring[C::kStages];
  Pipe<C::kStages> pipe;
};

// What this block takes.
template <class T>
class Item {
 public:
  __device__ __forceinline__ explicit Item(const Params<T>& params) : params_(params) {
    const DecodePlan& plan = params.plan;
    const int tile = static_cast<int>(blockIdx.x) / plan.splits;
    const int flat_head = tile / plan.row_tiles * plan.packed_heads;
    batch = flat_head / params.shape.heads;
    first_head = flat_head % params.shape.heads;
    split = static_cast<int>(blockIdx.x) % plan.splits;
    first_row_ = tile % plan.row_tiles * kRows;
  }

  __device__ __forceinline__ bool has_row(int row) const {
    return first_row_ + row < params_.plan.packed_heads * params_.shape.q_len;
  }

  __device__ __forceinline__ TileOrigin query(int row) const {
    const int packed = first_row_ + row;
    return {batch, first_head + (packed / params_.shape.q_len), packed % params_.shape.q_len};
  }

  // A converged warp calls `visit(first_key, block)` for the split's tiles that are not hidden.
  template <class Visit>
  __device__ __forceinline__ void for_each_tile(Visit visit) const {
    const int first = params_.plan.keys.begin + (split * params_.plan.tiles_per_split);
    const int end = smaller(first + params_.plan.tiles_per_split, params_.plan.keys.end);
    for_each_visible(
        end - first,
        [&](int tile) {
          return params_.mask.template blocks_at<kRows, kKeys>(
              {batch, first_head, 0, (first + tile) * kKeys});
        },
        [&](int tile, TileBlocks blocks) { visit((first + tile) * kKeys, blocks.at(0, 0)); });
  }

  int batch;
  int first_head;
  int split;

 private:
  const Params<T>& params_;
  int first_row_;
};

template <class C, class T>
__device__ __forceinline__ void produce(const Params<T>& params, Shared<C>& shared) {
  const Item<T> item(params);
  const int kv_head = item.first_head / params.shape.group();
  Stage<C::kStages> stage;
  item.for_each_tile([&](int first_key, Block /*block*/) {
    load_next(shared.ring, shared.pipe, stage, params.k, {item.batch, kv_head, first_key});
    load_next(shared.ring, shared.pipe, stage, params.v, {item.batch, kv_head, first_key});
  });
}

// The rows need not be evenly spaced in memory, so TMA cannot gather them.
template <class C, class T>
__device__ __forceinline__ void gather_q(const Params<T>& params, const Item<T>& item,
                                         Shared<C>& shared) {
  constexpr int kPieces = C::kHeadDim / 8;
#pragma unroll
  for (int first = 0; first < kRows * kPieces; first += kWarpgroupThreads) {
    const int row = (first + static_cast<int>(threadIdx.x)) / kPieces;
    const int column = static_cast<int>(threadIdx.x) % kPieces * 8;
    uint4 piece{};
    if (item.has_row(row) && column < params.shape.head_dim) {
      piece = __ldca(reinterpret_cast<const uint4*>(params.q.at(item.query(row)) + column));
    }
    reinterpret_cast<uint4*>(shared.q.elements)[tile_offset_bytes(kRows, row, column) / 16] = piece;
  }
  publish_shared_writes();
  named_barrier_wait<kWarpgroupThreads>(1);
}

template <class T, int kHeadDim>
__device__ __forceinline__ void epilogue(const Params<T>& params, const Item<T>& item,
                                         const int (&rows)[2], const OnlineSoftmax& softmax,
                                         Accumulator<kHeadDim>& out) {
  const int splits = params.plan.splits;
  const RowTotal totals[2] = {softmax.total(0), softmax.total(1)};
  RowEnd ends[2];
  RowTargets<T> whole{};
  RowTargets<float> partial{};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const TileOrigin query = item.query(rows[half]);
    const std::int64_t index = (params.out.flat_index(query) * splits) + item.split;
    const bool exists = item.has_row(rows[half]);
    ends[half] = totals[half].end(exists ? sink_of(params.sinks, query.head) : -INFINITY);
    whole.starts[half] = params.out.at(query);
    partial.starts[half] = params.partial_out + (index * params.shape.value_dim);
    whole.columns[half] = partial.columns[half] = exists ? params.shape.value_dim : 0;
    if (exists && splits == 1) params.lse[index] = ends[half].lse;
    if (exists && splits == 1 && params.shifts != nullptr) {
      params.shifts[index] = RowShift::of<T>(totals[half].largest, /*is_logit=*/true, ends[half]);
    }
    if (exists && splits > 1) params.partial_totals[index] = totals[half];
  }
  scale_rows(out, ends[0].factor, ends[1].factor);
  if (splits == 1) {
    store_rows(whole, pack<T>(out));
  } else {
    store_rows(partial, out);
  }
}

template <class C, class T>
__device__ __forceinline__ void consume(const Params<T>& params, Shared<C>& shared, int warp) {
  const Item<T> item(params);
  gather_q(params, item, shared);
  const int rows[2] = {(16 * warp) + fragment_row(lane_index(), 0),
                       (16 * warp) + fragment_row(lane_index(), 1)};
  const int tokens[2] = {item.query(rows[0]).row, item.query(rows[1]).row};

  Stage<C::kStages> stage;
  OnlineSoftmax softmax;
  Accumulator<C::kHeadDim> out{};
  item.for_each_tile([&](int first_key, Block block) {
    Accumulator<kKeys> scores;
    shared.pipe.wait(stage);
    multiply(scores, rows_of(shared.q), rows_of(shared.ring[stage.index]));
    wait_for_products<0>(scores);
    shared.pipe.release(stage);
    stage.advance();

    const Corner corner{item.batch, item.first_head, 0, first_key};
    if (params.softcap.is_on) params.softcap.squash(scores);
    scale_rows(scores, params.scale, params.scale);
    if (block != Block::kKept) {
      const Place place{.rows = {tokens[0], tokens[1]},
                        .first_column = Place::of<Down::kQueries>(corner).first_column};
      params.mask.template apply_to_rows<T>(scores, block, corner.batch, corner.head, place);
    }
    if (params.plan.keys.is_cut(first_key / kKeys)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        keep_of_row(scores, half, params.span.first_key(tokens[half]) - first_key,
                    params.span.key_limit(tokens[half]) - first_key, -INFINITY);
      }
    }
    softmax.weigh(scores);
    softmax.rescale(out);

    shared.pipe.wait(stage);
    multiply_add(out, pack<T>(scores), columns_of(shared.ring[stage.index]));
    wait_for_products<0>(out);
    shared.pipe.release(stage);
    stage.advance();
  });
  epilogue(params, item, rows, softmax, out);
}

template <class C>
__global__ void __launch_bounds__(kThreads, C::kBlocksPerSm)
    attention_decode_kernel(const __grid_constant__ Params<typename C::T> params) {
  static_assert(sizeof(Shared<C>) * C::kBlocksPerSm <= kMaxSharedBytes);
  auto& shared = shared_memory<Shared<C>>();
  if (threadIdx.x == 0) {
    prefetch(params.k);
    prefetch(params.v);
    shared.pipe.init(1, 4);
  }
  publish_barriers();
  wait_for_previous_kernel();

  const int warp = warp_index();
  if (warp < 4) {
    consume(params, shared, warp);
  } else {
    produce(params, shared);
  }
}

}  // namespace

void launch_forward(const Launch& job, const AttentionForward& call, const DecodePlan& plan) {
  const Shape& shape = job.request.shape;
  with_kernel<kDecodeTunings.size()>(call.q.dtype, plan.tuning, [&]<class T, int kIndex>() {
    using C = Config<T, kIndex>;
    const Params<T> params{.k = make_tensor_map(call.k, kKeys),
                           .v = make_tensor_map(call.v, kKeys),
                           .q = Rows<T>::of(call.q),
                           .out = Rows<T>::of(call.out),
                           .lse = call.lse,
                           .shifts = reinterpret_cast<RowShift*>(call.lse_parts),
                           .partial_out = job.at<float>(plan.partial_out),
                           .partial_totals = job.at<RowTotal>(plan.partial_totals),
                           .mask = DenseMask::of(job, plan.mask),
                           .shape = shape,
                           .plan = plan,
                           .scale = job.logit_scale(),
                           .span = job.request.whole(),
                           .softcap = Softcap::of(job),
                           .sinks = plan.splits == 1 ? call.options.sinks : nullptr};
    launch(attention_decode_kernel<C>,
           {.blocks = plan.items * plan.splits,
            .threads = kThreads,
            .shared_bytes = sizeof(Shared<C>)},
           job.stream, params);
  });
  if (plan.splits > 1) launch_decode_merge(job, call, plan);
}

}  // namespace tilewave::attention
