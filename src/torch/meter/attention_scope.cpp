#include "meter/attention_scope.h"

#include "meter/labels.h"

namespace tilewave::binding::meter {
namespace {

thread_local AttentionScope* outermost_scope = nullptr;

// The sizes of a shard, a jagged batch or a vmap level are not those that the operators get.
bool hides_its_sizes(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers({c10::DispatchKey::Python,
                                           c10::DispatchKey::FuncTorchGradWrapper,
                                           c10::DispatchKey::FuncTorchBatched});
  return tensor.key_set().has_any(kWrappers) || tensor.is_nested();
}

AttentionSizes sizes_of(const Call& call, Band band) {
  if (call.is_causal) band.right = 0;
  std::int64_t heads = 1;
  for (const c10::SymInt& size : leading_sizes(call)) heads *= size.expect_int();
  return {.heads = heads,
          .q_len = call.query.size(-2),
          .kv_len = call.key.size(-2),
          .head_dim = call.query.size(-1),
          .value_dim = call.value.size(-1),
          .band = band};
}

}  // namespace

AttentionScope* AttentionScope::current() { return outermost_scope; }

void AttentionScope::open() {
  if (outermost_scope != nullptr || call_.any_tensor(hides_its_sizes) || why_invalid(call_)) return;
  outermost_scope = this;
  is_open_ = true;
  first_sequence_nr_ = next_node_id().sequence_nr;
}

void AttentionScope::claim(Entry& entry) {
  Work model;
  if (!sizes_) model = attention_forward_work(sizes_.emplace(sizes_of(call_, band_)));
  entry.work.useful = model.useful;
  entry.work.conventional = model.conventional;
  entry.key.op = kAttention;
  entry.key.basis = call_.mask() != nullptr ? Basis::kUnreadMask : Basis::kExact;
  if (next_node_id().sequence_nr == first_sequence_nr_) return;  // The newest is the caller's.
  Labels::write(last_node_.emplace(newest_node()), [&](Label& label, bool is_new) {
    if (is_new) label.module = entry.key.module;
    label.attention = Work{};
    label.attention_basis = entry.key.basis;
  });
}

void AttentionScope::close() {
  outermost_scope = nullptr;
  if (!last_node_ || !sizes_) return;
  const Work backward = attention_backward_work(*sizes_);
  Labels::visit(*last_node_, [&](Label& label) { label.attention = backward; });
}

}  // namespace tilewave::binding::meter
