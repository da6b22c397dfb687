#include "meter/attention_scope.h"

#include <utility>

#include "meter/labels.h"

namespace tilewave::binding::meter {
namespace {

thread_local AttentionScope* outermost_scope = nullptr;

}  // namespace

AttentionScope* AttentionScope::current() { return outermost_scope; }

AttentionScope::AttentionScope(const AttentionSizes& sizes, bool has_mask)
    : sizes_(sizes), has_mask_(has_mask) {
  if (outermost_scope != nullptr) return;
  outermost_scope = this;
  is_open_ = true;
  first_sequence_nr_ = next_node_id().sequence_nr;
}

void AttentionScope::claim(Entry& entry) {
  const Work model = std::exchange(is_counted_, true) ? Work{} : attention_forward_work(sizes_);
  entry.work.useful = model.useful;
  entry.work.conventional = model.conventional;
  entry.key.op = kAttention;
  entry.key.basis = has_mask_ ? Basis::kUnreadMask : Basis::kExact;
  if (next_node_id().sequence_nr == first_sequence_nr_) return;  // The newest is the caller's.
  Labels::write(last_node_.emplace(newest_node()), [&](Label& label, bool is_new) {
    if (is_new) label.module = entry.key.module;
    label.attention = Work{};
    label.attention_basis = entry.key.basis;
  });
}

void AttentionScope::close() {
  outermost_scope = nullptr;
  if (!last_node_) return;
  const Work backward = attention_backward_work(sizes_);
  Labels::visit(*last_node_, [&](Label& label) { label.attention = backward; });
}

}  // namespace tilewave::binding::meter
