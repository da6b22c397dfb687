#include "meter/bypass.h"

#include "meter/counter.h"

namespace tilewave::binding::meter {
namespace {

const c10::impl::OperatorEntry& entry_of(const c10::OperatorHandle& op);

// A handle does not show its entry, but an explicit instantiation may name a private member.
template <auto kDefinition>
struct EntryAccess {
  friend const c10::impl::OperatorEntry& entry_of(const c10::OperatorHandle& op) {
    return (op.*kDefinition)->op;
  }
};
template struct EntryAccess<&c10::OperatorHandle::operatorDef_>;

}  // namespace

Bypass::Bypass(const c10::OperatorHandle& op)
    : op_(op), wrapper_(&entry_of(op).kernelForDispatchKey(kWrapperKey)) {}

void Bypass::set(bool is_bypassed) const {
  const c10::impl::OperatorEntry& entry = entry_of(op_);
  if (&entry.kernelForDispatchKey(kWrapperKey) != wrapper_) return;
  const_cast<c10::DispatchKeyExtractor&>(entry.dispatchKeyExtractor())
      .setOperatorHasFallthroughForKey(kWrapperKey, is_bypassed);
}

}  // namespace tilewave::binding::meter
