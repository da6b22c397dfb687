#include "meter/wrappers.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <pthread.h>
#include <torch/library.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "common/torch_internals.h"
#include "meter/counter.h"
#include "meter/coverage.h"
#include "meter/formulas/formulas.h"
#include "meter/metering.h"

namespace tilewave::binding::meter {
namespace {

// An operator that makes tensors from nothing needs the key for itself.
bool can_wrap(const c10::OperatorHandle& op) {
  const auto holds_tensors = [](const c10::Argument& argument) {
    return argument.type()->str().find("Tensor") != std::string::npos;
  };
  return !op.hasKernelForDispatchKey(kWrapperKey) &&
         std::ranges::any_of(op.schema().arguments(), holds_tensors);
}

// The dispatcher announces a new operator under its lock, when nothing can be registered. So the
// operator waits here, and a profiler callback, which is on only meanwhile, wraps it as the next
// call of any operator begins.
class Registry {
 public:
  static Registry& instance() {
    static auto* const registry = new Registry;
    return *registry;
  }

  void announce(const c10::OperatorName& op) {
    if (find_formula(op.name) == nullptr && !may_hold_work(op.name) && !is_collective(op.name))
      return;
    const std::scoped_lock lock(waiting_mutex_);
    waiting_.push_back(op);
    if (find_formula(op.name) != nullptr) with_formulas_.push_back(op);
    if (!callback_ && is_metering()) {
      callback_ = at::addGlobalCallback(
          at::RecordFunctionCallback(on_call).scopes({at::RecordScope::FUNCTION}));
    }
  }

  // Gives the operators that had no wrapper before.
  std::vector<c10::OperatorName> wrap_waiting() {
    std::vector<c10::OperatorName> ops;
    {
      const std::scoped_lock lock(waiting_mutex_);
      ops.swap(waiting_);
      if (callback_) at::removeCallback(*callback_);
      callback_.reset();
    }
    std::erase_if(ops, [&](const c10::OperatorName& name) {
      const auto op = c10::Dispatcher::singleton().findSchema(name);
      return !op || !can_wrap(*op) ||
             op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) ||
             wrap(*op) == nullptr;
    });
    return ops;
  }

  std::vector<c10::OperatorName> with_formulas() {
    const std::scoped_lock lock(waiting_mutex_);
    return with_formulas_;
  }

  // Null if the operator cannot be wrapped.
  Counter* wrap(const c10::OperatorHandle& op) {
    const c10::OperatorName& name = op.operator_name();
    const std::scoped_lock lock(wrapped_mutex_);
    if (const auto found = wrapped_.find(name); found != wrapped_.end()) {
      return &found->second.counter;
    }
    if (!can_wrap(op)) return nullptr;
    return &wrapped_.try_emplace(name, op).first->second.counter;
  }

 private:
  // A data loader's worker may be forked while another thread opens or closes a meter.
  Registry() {
    const auto unlock = [] {
      instance().waiting_mutex_.unlock();
      instance().wrapped_mutex_.unlock();
    };
    pthread_atfork(
        [] {
          instance().wrapped_mutex_.lock();
          instance().waiting_mutex_.lock();
        },
        unlock, unlock);
  }

  struct Wrapped {
    explicit Wrapped(const c10::OperatorHandle& op)
        : counter(op),
          library(torch::Library::IMPL, std::string(op.operator_name().getNamespace().value_or("")),
                  kWrapperKey, __FILE__, __LINE__) {
      library.impl(c10::toString(op.operator_name()).c_str(), counter.kernel(op));
    }

    Counter counter;
    torch::Library library;
  };

  static std::unique_ptr<at::ObserverContext> on_call(const at::RecordFunction& call);

  std::mutex waiting_mutex_;  // Taken under the dispatcher's lock.
  std::vector<c10::OperatorName> waiting_;
  std::vector<c10::OperatorName> with_formulas_;
  std::optional<at::CallbackHandle> callback_;

  std::mutex wrapped_mutex_;  // The dispatcher's lock is taken under it.
  std::unordered_map<c10::OperatorName, Wrapped> wrapped_;  // Its elements never move.
};

std::unique_ptr<at::ObserverContext> Registry::on_call(const at::RecordFunction& call) {
  const std::vector<c10::OperatorName> wrapped = instance().wrap_waiting();
  const std::optional<c10::OperatorName> name = call.operator_name();
  if (!name || std::ranges::count(wrapped, *name) == 0) return nullptr;
  // This call has chosen its keys already, and will miss its wrapper.
  if (const auto op = c10::Dispatcher::singleton().findSchema(*name)) {
    instance().wrap(*op)->record_uncounted(*op, c10::kCPU);
  }
  return nullptr;
}

struct Listener final : c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle& op) override {
    Registry::instance().announce(op.operator_name());
  }
  void onOperatorDeregistered(const c10::OperatorHandle& /*op*/) override {}
};

}  // namespace

void install_wrappers() {
  // A new listener hears of all existing operators. It is never removed.
  [[maybe_unused]] static const auto* const listening = new c10::RegistrationHandleRAII(
      c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<Listener>()));
  Registry::instance().wrap_waiting();
}

std::vector<std::string> displaced_operators() {
  std::vector<std::string> names;
  for (const c10::OperatorName& name : Registry::instance().with_formulas()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !op->hasKernelForDispatchKey(kWrapperKey)) continue;
    const std::string ours = c10::str(torch_internals::kActiveAtBackendSelect, __FILE__);
    if (op->dumpState().find(ours) == std::string::npos) names.push_back(c10::toString(name));
  }
  return names;
}

void run_inside_wrapper(const c10::OperatorHandle& op, Inner inner) {
  Counter* counter = Registry::instance().wrap(op);
  TORCH_CHECK(counter != nullptr, "tilewave cannot serve ", op.operator_name(),
              ", since another library has registered a kernel for it at ", kWrapperKey);
  counter->set_inner(new Inner(std::move(inner)));
}

void use_user_formula(const std::string& op) {
  const std::size_t dot = op.find('.');
  const std::string overload = dot == std::string::npos ? "" : op.substr(dot + 1);
  Counter* counter = Registry::instance().wrap(
      c10::Dispatcher::singleton().findSchemaOrThrow(op.substr(0, dot).c_str(), overload.c_str()));
  TORCH_CHECK_VALUE(counter != nullptr, "register_flop_formula: ", op,
                    " chooses its own device, and the meter cannot see such an operator");
  counter->use_user_formula();
}

}  // namespace tilewave::binding::meter
