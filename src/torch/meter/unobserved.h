// Keeps the operators that the meter itself calls from autograd, tracers and dispatch modes. A
// selective checkpoint, for one, expects the same operators when it recomputes.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace tilewave::binding::meter {

class Unobserved {
  at::AutoDispatchBelowADInplaceOrView below_autograd_;
  c10::impl::ExcludeDispatchKeyGuard no_modes_{c10::DispatchKeySet(
      {c10::DispatchKey::Python, c10::DispatchKey::PythonTLSSnapshot, c10::DispatchKey::Tracer})};
};

}  // namespace tilewave::binding::meter
