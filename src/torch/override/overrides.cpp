#include "override/overrides.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/Exception.h>

#include <string>

#include "common/torch_internals.h"

namespace tilewave::binding {
namespace {

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

// Never destroyed: autograd's threads may still be dispatching when the process exits.
torch::Library& new_library() {
  return *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
}

// The dispatcher warns of any override.
void quietly(void (*install)(torch::Library&), torch::Library& aten) {
  IgnoreWarnings handler;
  const c10::WarningUtils::WarningHandlerGuard quiet(&handler);
  install(aten);
}

// It is called once.
void install_overrides() {
  torch::Library& aten = new_library();
  quietly(override_composite, aten);
  quietly(override_adamw, aten);
  override_fused_ops();
  override_varlen_ops();
}

// That override alone, through which the meter and the compiler's guards see calls with or without
// enable(). It does nothing if another library has overridden the operator already.
void install_composite_override() {
  // A kernel that another one hides is listed as inactive, and nothing else tells of it.
  const std::string kernels = c10::Dispatcher::singleton()
                                  .findSchemaOrThrow("aten::scaled_dot_product_attention", "")
                                  .dumpState();
  if (kernels.find(torch_internals::kHiddenComposite) == std::string::npos) {
    quietly(override_composite, new_library());
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def("_install_overrides", &install_overrides);
  library.def("_install_composite_override", &install_composite_override);
}

}  // namespace tilewave::binding
