#include "meter/coverage.h"

#include <algorithm>
#include <array>

namespace tilewave::binding::meter {
namespace {

// clang-format off

// Of ATen's operators, those whose name contains one of these may hold work,
constexpr auto kSuspectWords = std::to_array<std::string_view>({
    "attention", "cdist", "cholesky", "conv", "fft_c2", "fft_r2", "geqrf", "linalg_", "_linear",
    "lstm", "matmul", "_mm", "ormqr", "pdist", "quantized_gru", "rnn", "solve", "spaddmm", "spmm",
    "_addmm"});

// unless it also contains one of these.
constexpr auto kClearedWords = std::to_array<std::string_view>({
    "_convert_", "check_errors", "conv_tbc", "flatten_weight", "linalg_cross", "powsum", "reorder",
    "thnn_fused", "upsample", "vector_norm"});

// Any other library's operators may, except for PyTorch's own plumbing.
constexpr auto kClearedPrefixes = std::to_array<std::string_view>({
    "_c10d_functional", "_dtensor::", "c10d::", "c10d_functional::", "debugprims::", "export::",
    "fsdp::", "inductor::", "prims::", "profiler::", "rngprims::", "streams::", "torch_attn::"});

// So may ours, except for these, which contract nothing, for _flex, which calls
// tilewave::attention, for _flex_on_pytorch, which counts itself, and for _fused, which runs only inside
// the operators of tilewave.distributed, whose formulas include it.
constexpr auto kClearedOfOurs = std::to_array<std::string_view>({
    "tilewave::_activation", "tilewave::_check_lengths", "tilewave::_check_shard",
    "tilewave::_communicate", "tilewave::_copy", "tilewave::_cross_entropy", "tilewave::_cross_entropy_in_place", "tilewave::_flex",
    "tilewave::_flex_backward", "tilewave::_flex_on_pytorch", "tilewave::_fused", "tilewave::_norm", "tilewave::_rotary",
    "tilewave::_summarise_mask", "tilewave::_summarise_sequences", "tilewave::_upload_starts"});

// clang-format on

}  // namespace

bool is_collective(std::string_view op) {
  return op.starts_with("c10d::") || (op.starts_with("_c10d_functional::") && op.ends_with('_'));
}

bool may_hold_work(std::string_view op) {
  if (op.starts_with("tilewave::")) return std::ranges::count(kClearedOfOurs, op) == 0;
  if (!op.starts_with("aten::")) {
    return std::ranges::none_of(kClearedPrefixes,
                                [&](auto start) { return op.starts_with(start); });
  }
  const auto is_in_name = [&](std::string_view word) {
    return op.find(word) != std::string_view::npos;
  };
  return std::ranges::any_of(kSuspectWords, is_in_name) &&
         std::ranges::none_of(kClearedWords, is_in_name);
}

}  // namespace tilewave::binding::meter
