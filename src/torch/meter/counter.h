// The kernel through which the meter sees one operator.
//
// It sits at the BackendSelect key, which nearly all operators leave empty. That lies below
// autograd, autocast and tensor subclasses, and above every device's kernels. So it sees each call
// that really runs, once, on any thread, and replaces nobody's kernel.
#pragma once

#include <torch/library.h>

#include <atomic>
#include <functional>
#include <optional>
#include <string>

#include "common/boxed_arguments.h"
#include "meter/formulas/formulas.h"

namespace tilewave::binding::meter {

inline constexpr c10::DispatchKey kWrapperKey = c10::DispatchKey::BackendSelect;

// Runs a call in place of the kernels below kWrapperKey, which `keys` select.
using Inner =
    std::function<void(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack)>;

// Whether a meter is open, and this thread is in no call that speaks for those inside it.
bool is_to_be_recorded();

// Must never be destroyed: kernels refer to it, and keys to its name.
class Counter {
 public:
  explicit Counter(const c10::OperatorHandle& op);

  // A new kernel, to register at kWrapperKey.
  torch::CppFunction kernel(const c10::OperatorHandle& op) const;

  const std::string& name() const { return name_; }
  bool has_user_formula() const { return has_user_formula_; }
  void use_user_formula() { has_user_formula_ = true; }

  // It must never be destroyed.
  void set_inner(const Inner* inner) { inner_ = inner; }

  // Runs the call, and records it if a meter is open.
  void call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const;

  // Lists a call as uncounted, if a meter is open.
  void record_uncounted(const c10::OperatorHandle& op, c10::Device device) const;

 private:
  void pass_on(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const;
  std::optional<Entry> count(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                             const Arguments& arguments) const;

  std::string name_;
  Formula formula_;
  bool is_collective_;
  bool writes_unseen_;  // It may write to an argument and leave its version as it was.
  std::atomic<bool> has_user_formula_ = false;
  std::atomic<const Inner*> inner_ = nullptr;
};

}  // namespace tilewave::binding::meter
