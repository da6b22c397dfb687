#include "meter/recomputation.h"

#include <algorithm>

namespace tilewave::binding::meter {
namespace {

const c10::StorageImpl* storage_of(const at::Tensor& matrix) {
  const bool has_one = matrix.defined() && matrix.has_storage() && matrix.dim() >= 2;
  return has_one ? matrix.storage().unsafeGetStorageImpl() : nullptr;
}

bool is_by_rows(const at::Tensor& matrix) { return matrix.stride(-1) == 1; }

}  // namespace

bool ForwardProducts::Reads::is_of(const at::Tensor& matrix) const {
  return rows == matrix.size(-2) && columns == matrix.size(-1) && by_rows == is_by_rows(matrix);
}

void ForwardProducts::add(const Entry& product) {
  flops_ += product.work.executed;
  const at::Tensor& matrix = product.right;
  const c10::StorageImpl* storage = storage_of(matrix);
  if (storage == nullptr) return;
  const auto [first, end] = reads_.equal_range(storage);
  auto same = std::find_if(first, end, [&](const auto& each) { return each.second.is_of(matrix); });
  if (same == end) {
    same = reads_.emplace(storage, Reads{matrix.storage().getWeakStorageImpl(), matrix.size(-2),
                                         matrix.size(-1), is_by_rows(matrix)});
  }
  same->second.flops += product.work.executed;
}

void ForwardProducts::begin_backward() {
  gradients_ = 0;
  for (auto& [storage, reads] : reads_) reads.repeated = 0;
}

// A gradient reads a weight transposed. So a product that reads it as the forward did is a repeat,
// unless the forward read it both ways.
bool ForwardProducts::repeats_a_read(const Entry& product) {
  const auto [first, end] = reads_.equal_range(storage_of(product.right));
  Reads* same = nullptr;
  for (auto each = first; each != end; ++each) {
    if (each->second.by_rows != is_by_rows(product.right)) return false;
    if (each->second.is_of(product.right)) same = &each->second;
  }
  if (same == nullptr || same->repeated + product.work.executed > same->flops) return false;
  same->repeated += product.work.executed;
  return true;
}

Flops ForwardProducts::recomputed(const Entry& product) {
  const Flops flops = product.work.executed;
  if (repeats_a_read(product)) return flops;
  // A copy of the weight escapes that test. But gradients cost at most twice what their product
  // did.
  const Flops spent = std::min(flops, (2 * flops_) - gradients_);
  gradients_ += spent;
  return flops - spent;
}

}  // namespace tilewave::binding::meter
