#include "attention/plan/mask_plan.h"

namespace tilewave::attention {

MaskPlan plan_mask(const Request& request, Orientations orientations, Divider& workspace) {
  if (!request.mask || request.has_summary) return {};
  // For DenseMask::apply_to_rows(), which any pass may call.
  orientations.by_query |= !request.mask->additive;
  const std::int64_t blocks = request.mask->blocks();
  const std::int64_t words = blocks * (kBlockSide * kBlockSide / 32);
  return {.blocks = workspace.take<Block>(blocks),
          .anchors = workspace.take<BlockAnchors>(request.mask->additive ? blocks : 0),
          .words_by_query =
              workspace.take<std::uint32_t>(orientations.by_query ? words : 0, kCacheLineBytes),
          .words_by_key =
              workspace.take<std::uint32_t>(orientations.by_key ? words : 0, kCacheLineBytes)};
}

MaskGradientPlan plan_mask_gradient(const Request& request, Divider& workspace) {
  // Adding one number to all of a row's logits changes only its lse.
  const bool cancels = request.grad_mask_keys == 1 && !request.sinks && !request.grad_lse;
  if (request.grad_mask_entries == 0 || cancels) return {};
  const Shape& shape = request.shape;
  MaskGradientPlan plan;
  plan.kind = MaskSums::kFloat;
  plan.terms_per_entry = 1.0 * shape.batch * shape.heads * shape.q_len * shape.kv_len /
                         static_cast<double>(request.grad_mask_entries);
  // Two terms have the same sum in either order.
  if (request.deterministic && plan.terms_per_entry > 2) {
    plan.kind = MaskSums::kInteger;
  } else if (plan.terms_per_entry > (request.dtype == DType::kFloat32 ? 32 : 4096)) {
    plan.kind = MaskSums::kDouble;
  }
  if (plan.kind != MaskSums::kFloat) {
    plan.wide_sums = workspace.take<double>(request.grad_mask_entries);
  }
  return plan;
}

}  // namespace tilewave::attention
