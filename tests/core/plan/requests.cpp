#include "plan/requests.h"

#include <algorithm>
#include <cstdint>
#include <optional>

#include "attention/check/arguments.h"
#include "runtime/dtype.h"
#include "support/random.h"

namespace tilewave::test {
namespace {

using attention::MaskShape;
using attention::Request;
using attention::Shape;

Shape random_shape(Random& random, int widest) {
  const auto dim = [&] {
    return random.coin()
               ? 8 * random.between(1, random.one_of({16, widest / 8}))
               : random.one_of({64, 128, std::min(widest, 160), std::min(widest, 256), widest});
  };
  const int kv_heads = random.one_of({1, 1, 2, 5, 8, 32});
  const int head_dim = random.between(0, 7) == 0 ? std::min(widest, 192) : dim();
  return {.batch = random.one_of({1, 1, 2, 3, 16, 200}),
          .heads = kv_heads * random.one_of({1, 2, 3, 4, 7, 8, 12, 130}),
          .kv_heads = kv_heads,
          .q_len = random.length(random.one_of({17, 70, 1000, 200000})),
          .kv_len = random.length(random.one_of({40, 1000, 200000})),
          .head_dim = head_dim,
          .value_dim = random.coin() ? head_dim : dim(),
          .causal = random.coin()};
}

MaskShape random_broadcast(Random& random, const Shape& shape) {
  return {.batch = random.one_of({1, shape.batch}),
          .heads = random.one_of({1, shape.heads}),
          .queries = random.one_of({1, shape.q_len}),
          .keys = random.one_of({1, shape.kv_len, shape.kv_len}),
          .additive = random.coin()};
}

void add_extras(Random& random, AttentionOptions& options) {
  const auto side = [&]() -> std::optional<std::int64_t> {
    if (random.coin()) return std::nullopt;
    return random.between(0, random.one_of({2, 300, 30000}));
  };
  options.window = {.left = side(), .right = side()};
  options.bottom_right = random.coin();
  if (random.between(0, 2) == 0) {
    options.packed = PackedSequences{.count = random.between(0, random.one_of({3, 40, 2000}))};
  }
  if (random.between(0, 2) == 0) options.softcap = 30;
  if (random.between(0, 2) == 0) options.sinks = &kSomeSink;
}

// Nothing, if it is too large to count.
std::optional<Request> random_request(Random& random) {
  const DType dtype = random.one_of({DType::kFloat16, DType::kBFloat16, DType::kFloat32});
  Shape shape = random_shape(random, dtype == DType::kFloat32 ? 128 : 512);
  AttentionOptions options{.causal = shape.causal,
                           .dropout = {.probability = random.one_of({0.0F, 0.0F, 0.0F, 0.5F})},
                           .deterministic = random.between(0, 2) == 0};
  if (random.coin()) add_extras(random, options);
  if (options.packed) shape.batch = 1;
  const int strips = ceil_div(larger(shape.q_len, shape.kv_len), 16);
  if (std::int64_t{shape.batch} * shape.heads * strips > 1 << 30) return std::nullopt;

  Request request = request_for(shape, dtype, options);
  if (options.packed || random.coin()) return request;
  const MaskShape mask = request.mask.emplace(random_broadcast(random, shape));
  if (mask.additive && !request.softcap && random.coin()) {
    const MaskShape own = random_broadcast(random, shape);
    request.grad_mask_entries = std::int64_t{own.batch} * own.heads * own.queries * own.keys;
    request.grad_mask_keys = own.keys;
    request.grad_lse = own.batch % 2 == 0;
  }
  if (mask.blocks() > 1 << 30 || request.grad_mask_entries > std::int64_t{1} << 42) {
    return std::nullopt;
  }
  return request;
}

}  // namespace

Request request_for(const Shape& shape, DType dtype, const AttentionOptions& options) {
  const auto view = [&](int heads, int length, int dim) {
    return TensorView{.dtype = dtype, .sizes = {shape.batch, heads, length, dim}};
  };
  return attention::checked_request(
      AttentionForward{.q = view(shape.heads, shape.q_len, shape.head_dim),
                       .k = view(shape.kv_heads, shape.kv_len, shape.head_dim),
                       .v = view(shape.kv_heads, shape.kv_len, shape.value_dim),
                       .options = options});
}

const std::vector<Request>& random_requests() {
  static const std::vector<Request> requests = [] {
    Random random(4);
    std::vector<Request> countable;
    while (countable.size() < 20000) {
      if (const auto request = random_request(random)) countable.push_back(*request);
    }
    return countable;
  }();
  return requests;
}

testing::Message text(const Request& request) {
  const Shape& shape = request.shape;
  testing::Message message;
  message << "batch " << shape.batch << ", heads " << shape.heads << " / " << shape.kv_heads << ", "
          << shape.q_len << " x " << shape.kv_len << ", dims " << shape.head_dim << " / "
          << shape.value_dim << ", " << dtype_name(request.dtype) << ", causal " << shape.causal
          << ", dropout " << request.dropout << ", deterministic " << request.deterministic
          << ", window " << request.window.left << " and " << request.window.right
          << ", bottom right " << request.window.bottom_right << ", segments " << request.segments
          << ", softcap " << request.softcap << ", sinks " << request.sinks;
  if (const auto& mask = request.mask) {
    message << ", mask [" << mask->batch << ", " << mask->heads << ", " << mask->queries << ", "
            << mask->keys << "], additive " << mask->additive << ", grad_mask of "
            << request.grad_mask_entries << " with " << request.grad_mask_keys << " keys";
  }
  return message;
}

}  // namespace tilewave::test
