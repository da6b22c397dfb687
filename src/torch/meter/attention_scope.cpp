#include "meter/attention_scope.h"

#include <utility>

#include "meter/labels.h"

namespace tilewave::binding::meter {
namespace {

thread_local AttentionScope* outermost_scope = nullptr;

}  // namespace

void ModelAttention::give_to(Entry& entry) const {
  entry.work.useful = work.useful;
  entry.work.conventional = work.conventional;
  entry.key.op = kAttention;
  entry.key.basis = Basis::kExact;
  entry.dependence = {};
  if (!visible_pairs) return;
  depend_on_pairs(entry, useful_per_pair, [pairs = *visible_pairs] { return pairs; });
}

AttentionScope* AttentionScope::current() { return outermost_scope; }

AttentionScope::AttentionScope(const AttentionSizes& sizes, at::Tensor mask)
    : sizes_(sizes), mask_(std::move(mask)) {
  if (outermost_scope != nullptr) return;
  outermost_scope = this;
  is_open_ = true;
  first_sequence_nr_ = next_node_id().sequence_nr;
}

void AttentionScope::claim(Entry& entry) {
  const bool is_first = !std::exchange(is_counted_, true);
  if (is_first && mask_.defined()) visible_pairs_ = count_visible(mask_, sizes_);
  (is_first ? work_of(attention_forward_work) : ModelAttention{}).give_to(entry);
  if (next_node_id().sequence_nr == first_sequence_nr_) return;  // The newest is the caller's.
  Labels::write(last_node_.emplace(newest_node()), [&](Label& label, bool is_new) {
    if (is_new) label.module = entry.key.module;
    label.attention.emplace();
  });
}

void AttentionScope::close() {
  outermost_scope = nullptr;
  if (!last_node_) return;
  Labels::visit(*last_node_,
                [&](Label& label) { label.attention = work_of(attention_backward_work); });
}

ModelAttention AttentionScope::work_of(PassWork pass_work) const {
  if (!mask_.defined()) return {pass_work(sizes_)};
  return {pass_work(sizes_), work_per_pair(pass_work, sizes_).useful, visible_pairs_};
}

}  // namespace tilewave::binding::meter
