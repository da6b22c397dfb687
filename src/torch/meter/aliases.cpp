#include "meter/aliases.h"

#include <ATen/core/VariableHooksInterface.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_set>
#include <utility>

#include "common/state_lock.h"
#include "meter/metering.h"
#include "meter/shared_counts.h"

namespace tilewave::binding::meter {
namespace {

// test_a_write_through_data_is_noticed
std::size_t holders_of(const c10::VariableVersion& version) {
  // Its only member is private.
  using Counter = c10::intrusive_ptr<c10::intrusive_ptr_target>;
  static_assert(sizeof(version) == sizeof(Counter));
  return reinterpret_cast<const Counter&>(version).use_count();
}

// Once `tensor.data = other` has left views of the tensor behind, one version has holders on two
// storages, and their number proves nothing about either. Never destroyed, as the counts are not.
std::unordered_set<c10::weak_intrusive_ptr<c10::StorageImpl>>& mixed_storages() {
  static auto* const mixed = new std::unordered_set<c10::weak_intrusive_ptr<c10::StorageImpl>>;
  return *mixed;
}

void note_mixed(const at::TensorBase& tensor) {
  static std::size_t most = 64;
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  if (!storage) return;
  const std::scoped_lock lock(state_mutex);
  mixed_storages().insert(storage.getWeakStorageImpl());
  if (mixed_storages().size() < most) return;
  std::erase_if(mixed_storages(), [](const auto& each) { return each.expired(); });
  most = 64 + (2 * mixed_storages().size());
}

// ATen reaches autograd through this interface. All but the first two methods only pass a call on.
class AliasWatcher final : public at::impl::VariableHooksInterface {
  using Base = at::TensorBase;
  using Dtype = std::optional<c10::ScalarType>;
  const VariableHooksInterface* stock_ = at::impl::GetVariableHooks();

 public:
  Base variable_data(const Base& self) const override {
    if (is_metering()) forget_counts_of(self);
    return stock_->variable_data(self);
  }
  void set_data(const Base& self, const Base& other) const override {
    if (is_metering()) {
      forget_counts_of(other);
      if (!self.unsafeGetTensorImpl()->unique_version()) {
        note_mixed(self);
        note_mixed(other);
      }
    }
    stock_->set_data(self, other);
  }

  Base data(const Base& self) const override { return stock_->data(self); }
  Base tensor_data(const Base& self) const override { return stock_->tensor_data(self); }
  auto grad_fn(const Base& self) const -> decltype(self.grad_fn()) override {
    return stock_->grad_fn(self);
  }
  unsigned _register_hook(const Base& self, std::function<Base(const Base&)> hook) const override {
    return stock_->_register_hook(self, std::move(hook));
  }
  void remove_hook(const Base& self, unsigned place) const override {
    stock_->remove_hook(self, place);
  }
  bool is_view(const Base& self) const override { return stock_->is_view(self); }
  const Base& base(const Base& self) const override { return stock_->base(self); }
  const std::string& name(const Base& self) const override { return stock_->name(self); }
  bool is_leaf(const Base& self) const override { return stock_->is_leaf(self); }
  std::int64_t output_nr(const Base& self) const override { return stock_->output_nr(self); }
  std::int64_t _version(const Base& self) const override { return stock_->_version(self); }
  void retain_grad(const Base& self) const override { stock_->retain_grad(self); }
  bool retains_grad(const Base& self) const override { return stock_->retains_grad(self); }
  void _backward(const at::Tensor& self, at::TensorList inputs,
                 const std::optional<at::Tensor>& gradient, std::optional<bool> keeps_graph,
                 bool creates_graph) const override {
    stock_->_backward(self, inputs, gradient, keeps_graph, creates_graph);
  }
  void requires_grad_(const Base& self, bool does) const override {
    stock_->requires_grad_(self, does);
  }
  void basic_autograd_not_implemented_fallback(const c10::OperatorHandle& op,
                                               c10::DispatchKeySet keys,
                                               torch::jit::Stack* stack) const override {
    stock_->basic_autograd_not_implemented_fallback(op, keys, stack);
  }
  Dtype grad_dtype(const Base& self) const override { return stock_->grad_dtype(self); }
  void set_grad_dtype(const Base& self, const Dtype& dtype) const override {
    stock_->set_grad_dtype(self, dtype);
  }
};

}  // namespace

bool may_have_aliases(const at::TensorBase& tensor) {
  const c10::Storage& storage = tensor.storage();
  // A storage's Python object holds it too.
  const bool is_in_python = storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() != nullptr;
  const std::size_t tensors = storage.use_count() - (is_in_python ? 1 : 0);
  if (tensors != holders_of(tensor.unsafeGetTensorImpl()->version_counter())) return true;
  const std::scoped_lock lock(state_mutex);
  return mixed_storages().contains(storage.getWeakStorageImpl());
}

void watch_aliases() {
  // It is never removed, since another thread may be inside it.
  [[maybe_unused]] static const at::impl::VariableHooksRegisterer watching(new AliasWatcher);
}

}  // namespace tilewave::binding::meter
