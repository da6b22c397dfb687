// The fused attention operators of PyTorch, of FlashAttention's packages, and ours.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "meter/formulas/formulas.h"
#include "meter/pairs.h"

namespace tilewave::binding::meter {
namespace {

// What the operators do not say in their arguments.
struct Convention {
  bool tokens_first = false;  // [batch, tokens, heads, dim], not [batch, heads, tokens, dim].
  bool bottom_right = false;
  bool is_ours = false;       // PyTorch's operators put tokens first whenever they are packed.
  bool skips_hidden = false;  // Whether it skips the pairs that a mask hides.
};

Band band_of(const Arguments& arguments, Convention convention) {
  constexpr std::int64_t kFromBottomRight = 2;
  const auto window = [&](std::string_view name, std::int64_t least) {
    const std::optional<std::int64_t> size = arguments.integer(name);
    return size >= least ? std::optional(*size - least) : std::nullopt;
  };
  const std::int64_t mask_type = arguments.integer("custom_mask_type").value_or(0);
  Band band{.left = window("window_size_left", 0),
            .right = window("window_size_right", 0),
            .bottom_right = convention.bottom_right || arguments.flag("bottom_right") ||
                            mask_type == kFromBottomRight};
  // The efficient operator's window includes the diagonal.
  if (!band.left) band.left = window("window_size", 1);
  if (arguments.flag("is_causal") || arguments.flag("causal") || mask_type != 0) band.right = 0;
  return band;
}

// The values are where the sequences' queries start, where their keys start and, if given, how many
// of those keys are used.
Work packed_work(PassWork pass_work, AttentionSizes sizes, const Integers& values) {
  const auto length = [](const std::vector<std::int64_t>& starts, std::size_t index) {
    return index + 1 < starts.size() ? starts[index + 1] - starts[index] : 0;
  };
  Work work;
  for (std::size_t index = 0; index + 1 < values[0].size(); ++index) {
    const std::int64_t keys =
        index < values[2].size() ? values[2][index] : length(values[1], index);
    sizes.q_len = std::max<std::int64_t>(length(values[0], index), 0);
    sizes.kv_len = std::max<std::int64_t>(keys, 0);
    work += pass_work(sizes);
  }
  return work;
}

void count_packed(Entry& entry, const Arguments& arguments, PassWork pass_work,
                  const AttentionSizes& sizes, const at::Tensor& starts) {
  const auto longest = [&](std::string_view name, std::string_view other, std::int64_t tokens) {
    return std::clamp<std::int64_t>(
        arguments.integer(name).value_or(arguments.integer(other).value_or(tokens)), 0, tokens);
  };
  AttentionSizes bound = sizes;
  bound.heads *= std::max<std::int64_t>(starts.numel() - 1, 0);
  bound.q_len = longest("max_q", "max_seqlen_q", sizes.q_len);
  bound.kv_len = longest("max_k", "max_seqlen_k", sizes.kv_len);
  entry.work = pass_work(bound);
  const at::Tensor used_keys = arguments.any_tensor({"seqused_k", "seqlen_k"});
  // Sequences that share no keys have, at each distance from the diagonal, no more pairs than one
  // sequence of all the tokens.
  if (!used_keys.defined()) {
    const Work whole = pass_work(sizes);
    entry.work = {.useful = std::min(entry.work.useful, whole.useful),
                  .conventional = std::min(entry.work.conventional, whole.conventional),
                  .executed = std::min(entry.work.executed, whole.executed)};
  }
  entry.dependence =
      dependence_on({starts, arguments.any_tensor({"cum_seq_k", "cu_seqlens_k"}), used_keys},
                    [=](const Integers& values) { return packed_work(pass_work, sizes, values); });
}

template <PassWork kPassWork, Convention kConvention>
Entry attention(const Arguments& arguments) {
  const at::Tensor q = arguments.any_tensor({"query", "q"});
  const at::Tensor k = arguments.any_tensor({"key", "k"});
  const at::Tensor starts = arguments.any_tensor({"cum_seq_q", "cu_seqlens_q"});
  const bool is_packed = starts.defined() && starts.numel() > 1;
  const bool tokens_first = kConvention.tokens_first || (is_packed && !kConvention.is_ours);
  const std::int64_t token_dim = tokens_first ? -3 : -2;
  const AttentionSizes sizes{.heads = q.size(tokens_first ? -2 : -3) * (is_packed ? 1 : q.size(-4)),
                             .q_len = q.size(token_dim),
                             .kv_len = k.size(token_dim),
                             .head_dim = q.size(-1),
                             .value_dim = arguments.any_tensor({"value", "v"}).size(-1),
                             .band = band_of(arguments, kConvention)};

  Entry entry{.key = key_of(q, at::Float32Op::MATMUL),
              .work = kPassWork(sizes),
              .is_forward_op = kPassWork == attention_forward_work};
  entry.key.op = kAttention;
  // Fused float32 attention runs on tensor cores, and can pass the peak of float32 itself.
  if (q.is_cuda() && q.scalar_type() == at::kFloat) entry.key.dtype = "tf32";
  const at::Tensor mask = arguments.any_tensor({"attn_bias", "attn_mask", "bias", "mask"});
  if (is_packed) {
    if (mask.defined()) entry.key.basis = Basis::kUnreadMask;
    count_packed(entry, arguments, kPassWork, sizes, starts);
  } else if (mask.defined()) {
    const Work per_pair = work_per_pair(kPassWork, sizes);
    if (kConvention.skips_hidden) entry.executed_per_pair = per_pair.executed;
    const bool is_forward = entry.is_forward_op;
    depend_on_pairs(entry, per_pair.useful,
                    [=] { return count_for_operator(mask, q, sizes, is_forward); });
  }
  return entry;
}

// It has no formula for a KV cache, for chunks, or for lengths that are given row by row.
template <PassWork kPassWork>
Entry flash_package(const Arguments& arguments) {
  const bool is_packed = arguments.tensor("cu_seqlens_q").defined();
  if (arguments
          .any_tensor({"block_table", "page_table", "kv_batch_idx", "leftpad_k", "k_new", "qv",
                       "q_v", "seqused_q", "sequed_q", "sequed_k"})
          .defined() ||
      arguments.integer("attention_chunk").value_or(0) != 0 ||
      is_packed != arguments.tensor("cu_seqlens_k").defined() ||
      (!is_packed && arguments.tensor("seqused_k").defined())) {
    throw std::invalid_argument("no formula");
  }
  return attention<kPassWork, Convention{.tokens_first = true, .bottom_right = true}>(arguments);
}

// The inference path of nn.MultiheadAttention, which pads nested inputs and then masks them.
Entry multi_head_attention(const Arguments& arguments) {
  const at::Tensor q = arguments.tensor("query");
  Entry entry{.key = key_of(q, at::Float32Op::MATMUL), .work = {}, .is_container = true};
  if (arguments.tensor("mask").defined() || q.is_nested()) entry.key.basis = Basis::kUnreadMask;
  return entry;
}

template <Convention kConvention = {}>
constexpr Formula kAttentionForward = attention<attention_forward_work, kConvention>;

template <Convention kConvention = {}>
constexpr Formula kAttentionBackward = attention<attention_backward_work, kConvention>;

constexpr Convention kOurs{.is_ours = true, .skips_hidden = true};
constexpr Convention kOurFallback{.is_ours = true};
constexpr Convention kFlash{.bottom_right = true};
constexpr Convention kInnerFlash{.tokens_first = true, .bottom_right = true};
constexpr Convention kInnerEfficient{.tokens_first = true};

constexpr auto kAttentionFormulas = std::to_array<NamedFormula>({
    {"tilewave::attention", kAttentionForward<kOurs>},
    {"tilewave::attention_backward", kAttentionBackward<kOurs>},
    {"tilewave::_fallback", kAttentionForward<kOurFallback>},
    {"tilewave::_fallback_backward", kAttentionBackward<kOurFallback>},
    {"aten::_scaled_dot_product_cudnn_attention", kAttentionForward<>},
    {"aten::_scaled_dot_product_cudnn_attention_backward", kAttentionBackward<>},
    {"aten::_scaled_dot_product_efficient_attention", kAttentionForward<>},
    {"aten::_scaled_dot_product_efficient_attention_backward", kAttentionBackward<>},
    {"aten::_scaled_dot_product_flash_attention", kAttentionForward<kFlash>},
    {"aten::_scaled_dot_product_flash_attention_backward", kAttentionBackward<kFlash>},
    {"aten::_scaled_dot_product_flash_attention_for_cpu", kAttentionForward<>},
    {"aten::_scaled_dot_product_flash_attention_for_cpu_backward", kAttentionBackward<>},
    {"aten::_scaled_dot_product_fused_attention_overrideable", kAttentionForward<>},
    {"aten::_scaled_dot_product_fused_attention_overrideable_backward", kAttentionBackward<>},
    {"aten::_native_multi_head_attention", multi_head_attention},
    {"aten::_cudnn_attention_forward", kAttentionForward<>},
    {"aten::_cudnn_attention_backward", kAttentionBackward<>},
    {"aten::_efficient_attention_forward", kAttentionForward<kInnerEfficient>},
    {"aten::_efficient_attention_backward", kAttentionBackward<kInnerEfficient>},
    {"aten::_flash_attention_forward", kAttentionForward<kInnerFlash>},
    {"aten::_flash_attention_backward", kAttentionBackward<kInnerFlash>},
});

}  // namespace

std::span<const NamedFormula> attention_formulas() { return kAttentionFormulas; }

Formula flash_package_formula(std::string_view op) {
  const std::size_t end = op.find("::");
  if (end == std::string_view::npos ||
      op.substr(0, end).find("flash_attn") == std::string_view::npos) {
    return nullptr;
  }
  const auto is_one_of = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::count(names, op.substr(end + 2)) != 0;
  };
  if (is_one_of({"_flash_attn_forward", "_flash_attn_varlen_forward", "fwd", "varlen_fwd"})) {
    return flash_package<attention_forward_work>;
  }
  if (is_one_of({"_flash_attn_backward", "_flash_attn_varlen_backward", "bwd", "varlen_bwd"})) {
    return flash_package<attention_backward_work>;
  }
  return nullptr;
}

}  // namespace tilewave::binding::meter
