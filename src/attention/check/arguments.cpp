#include "attention/check/arguments.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <optional>

#include "attention/check/refusal.h"
#include "runtime/addresses.h"
#include "runtime/dtype.h"

namespace tilewave::attention {
namespace {

constexpr std::int64_t kMaxEntries = std::int64_t{1} << 42;
constexpr int kSmallestTile = 16;

void check_sizes(const char* name, const TensorView& view) {
  for (const std::int64_t size : view.sizes) {
    if (size < 0 || size > kMaxCount) {
      refuse(name, " has sizes ", text(view.sizes), ", but each must be from 0 to 2^30");
    }
  }
}

void check_tile_count(const Shape& shape) {
  const std::int64_t heads = std::int64_t{shape.batch} * std::max(shape.heads, shape.kv_heads);
  const int length = std::max(shape.q_len, shape.kv_len);
  if (heads > kMaxCount || heads * ceil_div(length, kSmallestTile) > kMaxCount) {
    refuse("batch (", shape.batch, ") x heads (", shape.heads, ") x length (", length,
           ", rounded up to 16) must be at most 2^34");
  }
}

void check_head_dim(const char* name, std::int64_t size, DType dtype) {
  if (!attention_supports_head_dim(size, dtype)) {
    refuse(name, " (", size, ") must be a multiple of 8 from 8 to 512, or to 128 in float32");
  }
}

template <class Call>
Shape checked_shape(const Call& call) {
  check_sizes("q", call.q);
  check_sizes("k", call.k);
  check_sizes("v", call.v);
  if (call.q.dtype > DType::kFloat32) {
    refuse("q is ", dtype_name(call.q.dtype), ", but must be float16, bfloat16 or float32");
  }
  const auto [batch, heads, q_len, head_dim] = call.q.sizes;
  const auto [kv_batch, kv_heads, kv_len, kv_head_dim] = call.k.sizes;
  const std::int64_t value_dim = call.v.sizes[3];
  check_head_dim("head_dim", head_dim, call.q.dtype);
  if (kv_batch != batch || kv_head_dim != head_dim) {
    refuse("k has sizes ", text(call.k.sizes), ", but must have q's batch (", batch,
           ") and head_dim (", head_dim, ")");
  }
  if (call.v.sizes != Sizes{batch, kv_heads, kv_len, value_dim}) {
    refuse("v has sizes ", text(call.v.sizes), ", but all but the last must be k's, ",
           text(call.k.sizes));
  }
  check_head_dim("value_dim", value_dim, call.q.dtype);
  if (kv_heads == 0 ? heads != 0 : heads % kv_heads != 0) {
    refuse("heads (", heads, ") must be a multiple of kv_heads (", kv_heads, ")");
  }
  const Shape shape{.batch = static_cast<int>(batch),
                    .heads = static_cast<int>(heads),
                    .kv_heads = static_cast<int>(kv_heads),
                    .q_len = static_cast<int>(q_len),
                    .kv_len = static_cast<int>(kv_len),
                    .head_dim = static_cast<int>(head_dim),
                    .value_dim = static_cast<int>(value_dim),
                    .causal = false};
  check_tile_count(shape);
  return shape;
}

void check_broadcasts_to_scores(const char* name, const TensorView& view, const Shape& shape) {
  const Sizes scores{shape.batch, shape.heads, shape.q_len, shape.kv_len};
  for (int dim = 0; dim < 4; ++dim) {
    if (view.sizes.at(dim) != 1 && view.sizes.at(dim) != scores.at(dim)) {
      refuse(name, " has sizes ", text(view.sizes), ", but each must be 1 or that of the scores, ",
             text(scores));
    }
  }
}

// `own` are the sizes at which the mask is summarised.
void check_mask_layout(const TensorView& mask, const Sizes& own) {
  const Sizes blocks = MaskSummary::blocks_of(own);
  std::int64_t count = 1;
  for (int dim = 0; dim < 4; ++dim) {
    if (mask.sizes.at(dim) > 1 && mask.strides.at(dim) < 0) {
      refuse("mask has strides ", text(mask.strides), ", but none may be negative");
    }
    count *= blocks.at(dim);
    if (count > kMaxCount) {
      refuse("mask has sizes ", text(mask.sizes), ", but may have at most 2^30 blocks of 64 x 64");
    }
  }
}

MaskShape checked_mask_shape(const TensorView& mask, const Shape& shape, DType dtype) {
  if (mask.dtype != DType::kBool && mask.dtype != DType::kFloat32 && mask.dtype != dtype) {
    refuse("mask is ", dtype_name(mask.dtype), ", but must be bool, float32 or have q's dtype, ",
           dtype_name(dtype));
  }
  check_broadcasts_to_scores("mask", mask, shape);
  const auto own = [&](int dim) {
    return mask.strides.at(dim) == 0 ? 1 : static_cast<int>(mask.sizes.at(dim));
  };
  check_mask_layout(mask, {own(0), own(1), own(2), own(3)});
  return {own(0), own(1), own(2), own(3), /*additive=*/mask.dtype != DType::kBool};
}

// Reduces the window to its plainest equivalent, since a call that needs no span is faster.
void set_window(Request& request, const AttentionOptions& options) {
  WindowBounds& window = request.window;
  window = {.left = checked_side("left", options.window.left),
            .right = checked_side("right", options.window.right),
            .bottom_right = options.bottom_right};
  if (options.causal) window.right = 0;
  if (request.is_packed()) return;
  Shape& shape = request.shape;
  const std::int64_t diagonal = window.bottom_right ? shape.kv_len - shape.q_len : 0;
  if (window.left >= diagonal + shape.q_len - 1) window.left = kUnbounded;
  shape.causal = window.left == kUnbounded && diagonal + window.right == 0;
  if (shape.causal || diagonal + window.right >= shape.kv_len - 1) window.right = kUnbounded;
}

int checked_segments(const PackedSequences& packed, const Shape& shape) {
  if (shape.batch != 1) refuse("batch (", shape.batch, ") must be 1 for packed sequences");
  const std::int64_t strips = ceil_div(std::max(shape.q_len, shape.kv_len), 16) + 2;
  const std::int64_t most =
      std::max<std::int64_t>((kMaxCount / std::max(shape.heads, 32)) - strips, 0);
  if (packed.count < 0 || packed.count > most) {
    refuse("there are ", packed.count,
           " packed sequences, but at these sizes there must be from 0 to ", most);
  }
  return static_cast<int>(packed.count) + 2;
}

void set_extras(Request& request, const AttentionOptions& options) {
  if (!std::isfinite(options.softcap) || options.softcap < 0) {
    refuse("softcap (", options.softcap, ") must be finite and positive, or 0 for none");
  }
  request.softcap = options.softcap != 0;
  request.sinks = options.sinks != nullptr;
  request.alibi = options.alibi.slopes != nullptr;
  if (options.packed) {
    if (request.mask) refuse("packed sequences take no mask");
    request.segments = checked_segments(*options.packed, request.shape);
  }
  set_window(request, options);
  const int longest = std::max(request.shape.q_len, request.shape.kv_len);
  if (request.has_extras() && longest > kLongestSpan) {
    refuse("length (", longest,
           ") must be at most 2^29 with a window, packed sequences, a soft cap, sinks or ALiBi");
  }
}

template <class Call>
Request checked_inputs(const Call& call) {
  const AttentionOptions& options = call.options;
  const float probability = options.dropout.probability;
  if (std::isnan(probability) || probability < 0 || probability > 1) {
    refuse("dropout probability (", probability, ") must be from 0 to 1");
  }
  Request request{.shape = checked_shape(call),
                  .dtype = call.q.dtype,
                  .mask = std::nullopt,
                  .dropout = probability > 0,
                  .deterministic = options.deterministic};
  if (options.mask) request.mask = checked_mask_shape(*options.mask, request.shape, request.dtype);
  if (options.mask_summary) {
    if (options.mask) refuse("mask_summary takes the place of mask, but both were given");
    request.mask = checked_mask_shape(*options.mask_summary, request.shape);
    request.has_summary = true;
  }
  set_extras(request, options);
  return request;
}

std::int64_t checked_entries(const TensorView& grad_mask, const Request& request) {
  if (!request.mask || !request.mask->additive) refuse("grad_mask needs an additive mask");
  if (request.softcap) refuse("grad_mask cannot be combined with softcap");
  if (grad_mask.dtype != DType::kFloat32) {
    refuse("grad_mask is ", dtype_name(grad_mask.dtype), ", but must be float32");
  }
  check_broadcasts_to_scores("grad_mask", grad_mask, request.shape);
  if (is_empty(grad_mask)) return 0;
  std::int64_t entries = 1;
  for (int dim = 3; dim >= 0; --dim) {
    const std::int64_t size = grad_mask.sizes.at(dim);
    if ((size > 1 && grad_mask.strides.at(dim) != entries) || entries > kMaxEntries / size) {
      refuse("grad_mask has sizes ", text(grad_mask.sizes), " and strides ",
             text(grad_mask.strides), ", but must be contiguous, with at most 2^42 entries");
    }
    entries *= size;
  }
  return entries;
}

// 0 unless the view's elements fill a range of memory, in any order of its dimensions.
std::size_t bytes_if_dense(const TensorView& view) {
  std::array order{0, 1, 2, 3};
  std::ranges::sort(order, {}, [&](int dim) { return view.strides.at(dim); });
  std::int64_t elements = 1;
  for (const int dim : order) {
    if (view.sizes.at(dim) != 1 && view.strides.at(dim) != elements) return 0;
    elements *= view.sizes.at(dim);
  }
  return elements * element_bytes(view.dtype);
}

}  // namespace

Request checked_request(const AttentionForward& call) { return checked_inputs(call); }

Request checked_request(const AttentionBackward& call) {
  Request request = checked_inputs(call);
  request.grad_lse = call.grad_lse != nullptr;
  request.has_lse_parts = call.lse_parts != nullptr && !call.checks_lse_parts;
  if (call.borrows_grad_q && call.grad_q.sizes == call.q.sizes && call.grad_q.dtype == call.q.dtype)
    request.grad_q_bytes = bytes_if_dense(call.grad_q);
  if (call.grad_mask) {
    request.grad_mask_entries = checked_entries(*call.grad_mask, request);
    request.grad_mask_keys = static_cast<int>(call.grad_mask->sizes[3]);
  }
  return request;
}

// A mask of one block along the queries or the keys has the same summary, broadcast or not.
MaskShape checked_mask_shape(const MaskSummary& summary, const Shape& shape) {
  const Sizes scores{shape.batch, shape.heads, shape.q_len, shape.kv_len};
  const Sizes whole = MaskSummary::blocks_of(scores);
  TensorView mask{.dtype = DType::kBool, .sizes = scores, .strides = {1, 1, 1, 1}};
  for (int dim = 0; dim < 4; ++dim) {
    if (summary.blocks.at(dim) == 1) {
      mask.sizes.at(dim) = 1;
    } else if (summary.blocks.at(dim) != whole.at(dim)) {
      refuse("mask_summary has blocks ", text(summary.blocks),
             ", but each count must be 1 or that of the scores, ", text(whole));
    }
  }
  return checked_mask_shape(mask, shape, DType::kBool);
}

int checked_side(const char* name, std::optional<std::int64_t> size) {
  if (size && *size < 0) refuse("window.", name, " (", *size, ") must not be negative");
  return size && *size < kUnbounded ? static_cast<int>(*size) : kUnbounded;
}

void check_summary_of(const TensorView& mask, const MaskSummary& summary) {
  if (mask.dtype != DType::kBool) {
    refuse("mask is ", dtype_name(mask.dtype), ", but only a boolean mask has a summary");
  }
  check_sizes("mask", mask);
  const Sizes blocks = MaskSummary::blocks_of(mask.sizes);
  if (summary.blocks != blocks) {
    refuse("summary has blocks ", text(summary.blocks), ", but must have ", text(blocks));
  }
  if (is_empty(mask)) return;
  check_mask_layout(mask, mask.sizes);
  check_elements("mask", mask);
  check_memory(summary);
}

float checked_scale(const AttentionOptions& options, int head_dim) {
  const float scale = options.scale.value_or(static_cast<float>(1 / std::sqrt(head_dim)));
  if (!std::isfinite(scale)) refuse("scale (", scale, ") must be finite");
  if (options.softcap != 0 && !std::isfinite(scale / options.softcap)) {
    refuse("scale (", scale, ") over softcap (", options.softcap, ") must be finite");
  }
  return scale;
}

}  // namespace tilewave::attention
