#include "meter/optimizers.h"

#include <ATen/record_function.h>

#include <memory>
#include <optional>
#include <string_view>

#include "common/torch_internals.h"

namespace tilewave::binding::meter {
namespace {

thread_local int open_optimizer_steps = 0;

std::unique_ptr<at::ObserverContext> range_begins(const at::RecordFunction& range) {
  if (!std::string_view(range.name()).starts_with(torch_internals::kOptimizerStepPrefix))
    return nullptr;
  struct Step final : at::ObserverContext {};
  ++open_optimizer_steps;
  return std::make_unique<Step>();
}

void range_ends(const at::RecordFunction& /*range*/, at::ObserverContext* step) {
  if (step != nullptr) --open_optimizer_steps;
}

}  // namespace

void watch_optimizers(bool watches) {
  static std::optional<at::CallbackHandle> callback;
  if (callback) at::removeCallback(*callback);
  callback.reset();
  if (!watches) return;
  // Operators have another scope, and pay nothing for this.
  callback = at::addGlobalCallback(
      at::RecordFunctionCallback(range_begins, range_ends).scopes({at::RecordScope::USER_SCOPE}));
}

bool is_in_optimizer_step() { return open_optimizer_steps > 0; }

}  // namespace tilewave::binding::meter
