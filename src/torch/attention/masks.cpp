#include "attention/masks.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include <cstdint>
#include <limits>

#include "attention/launch.h"
#include "common/find_op.h"
#include "tilewave/slots.h"

namespace tilewave::binding {
namespace {

Shape summary_sizes(const at::Tensor& mask) {
  const auto blocks = [&](int dim) {
    return (mask.sym_size(dim) + (MaskSummary::kBlockSide - 1)) / MaskSummary::kBlockSide;
  };
  return {mask.sym_size(0), mask.sym_size(1), blocks(2), blocks(3), MaskSummary::kWordsPerBlock};
}

at::Tensor empty_summary(const at::Tensor& mask) {
  return at::empty_symint(summary_sizes(mask), mask.options().dtype(at::kInt));
}

at::Tensor summarise(const at::Tensor& mask) {
  at::Tensor summary = empty_summary(mask);
  launch_summary(mask, summary);
  return summary;
}

at::Tensor empty_summary_of_sequences(const at::Tensor& ids) {
  constexpr std::int64_t kRowWords = kSlotsPerRowOfSequences * kWordsPerSlot;
  const c10::SymInt side =
      (ids.sym_size(1) + (MaskSummary::kBlockSide - 1)) / MaskSummary::kBlockSide;
  // For no side is this the number of a dense mask's summary.
  const c10::SymInt words = ((side + (kRowWords - 1)) / side) + kSparseWordsPerBlock;
  return at::empty_symint({ids.sym_size(0), 1, side, side, words}, ids.options().dtype(at::kInt));
}

at::Tensor summarise_ids(const at::Tensor& ids) {
  at::Tensor summary = empty_summary_of_sequences(ids);
  launch_sequence_summary(ids, summary);
  return summary;
}

// For the meter: the visible pairs in the summary's own batches and heads.
at::Tensor pairs_in(const at::Tensor& summary, std::int64_t q_len, std::int64_t kv_len,
                    std::optional<std::int64_t> left, std::optional<std::int64_t> right,
                    bool bottom_right) {
  at::Tensor count = summary.new_zeros({}, summary.options().dtype(at::kLong));
  launch_pair_count(summary,
                    {.q_len = q_len, .kv_len = kv_len, .band = {left, right, bottom_right}}, count);
  return count;
}

at::Tensor copy(const at::Tensor& tensor) { return tensor.clone(); }

}  // namespace

at::Tensor additive_mask(const at::Tensor& mask, const at::Tensor& q) {
  if (!mask.defined() || mask.scalar_type() != at::kBool) return mask;
  const at::Tensor zero = at::scalar_tensor(0, q.options().device(mask.device()));
  return at::where(mask, zero, -std::numeric_limits<double>::infinity());
}

std::optional<std::int64_t> slots_of(const at::Tensor& summary) {
  const std::int64_t words = summary.size(4);
  if (words == MaskSummary::kWordsPerBlock) return std::nullopt;
  return c10::multiply_integers(summary.sizes().slice(0, 4)) * (words - kSparseWordsPerBlock) /
         kWordsPerSlot;
}

at::Tensor own_copy(const at::Tensor& tensor) {
  static const auto op = find_op<copy>("tilewave::_copy");
  return is_traced(tensor) && !tensor.requires_grad() ? op.call(tensor) : tensor.clone();
}

at::Tensor mask_copy(const at::Tensor& mask) {
  return own_copy(mask.requires_grad() ? mask : unexpanded(mask, mask.dim()));
}

at::Tensor kept_mask(const at::Tensor& mask) {
  static const auto op = find_op<summarise>("tilewave::_summarise_mask");
  const at::Tensor own = unexpanded(mask, mask.dim());
  if (is_traced(own)) return op.call(own);  // Comparing the sizes would put guards on them.
  const Shape sizes = summary_sizes(own);
  const std::int64_t bytes = 4 * c10::multiply_integers(C10_AS_INTARRAYREF_SLOW(sizes));
  return bytes < own.numel() ? op.call(own) : own.clone();
}

at::Tensor summary_of_sequences(const at::Tensor& ids) {
  static const auto op = find_op<summarise_ids>("tilewave::_summarise_sequences");
  return op.call(ids.to(at::kLong));
}

at::Tensor mask_of_summary(const at::Tensor& summary, std::int64_t q_len, std::int64_t kv_len) {
  // One block may stand for a mask that is broadcast along its side.
  const auto length = [&](int dim, std::int64_t whole) {
    return summary.size(dim) == 1 && whole > MaskSummary::kBlockSide ? 1 : whole;
  };
  at::Tensor mask =
      at::empty({summary.size(0), summary.size(1), length(2, q_len), length(3, kv_len)},
                summary.options().dtype(at::kBool));
  launch_expansion(summary, mask);
  return mask;
}

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def("_copy(Tensor tensor) -> Tensor",
              {at::Tag::pt2_compliant_tag, at::Tag::needs_exact_strides});
  library.impl("_copy", c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(copy));
  library.def("_count_pairs", &pairs_in);
  library.def("_summarise_mask(Tensor mask) -> Tensor", {at::Tag::pt2_compliant_tag});
  library.impl("_summarise_mask", c10::DispatchKey::CUDA, TORCH_FN(summarise));
  library.impl("_summarise_mask", c10::DispatchKey::Meta, TORCH_FN(empty_summary));
  library.def("_summarise_sequences(Tensor ids) -> Tensor", {at::Tag::pt2_compliant_tag});
  library.impl("_summarise_sequences", c10::DispatchKey::CUDA, TORCH_FN(summarise_ids));
  library.impl("_summarise_sequences", c10::DispatchKey::Meta,
               TORCH_FN(empty_summary_of_sequences));
}

}  // namespace tilewave::binding
