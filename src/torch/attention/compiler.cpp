#include "attention/compiler.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/library.h>

#include "common/python_ops.h"

namespace tilewave::binding {
namespace {

using c10::impl::TorchDispatchModeKey;
using c10::impl::TorchDispatchModeTLS;

void note_trace(const char* op) {
  if (is_faking()) call_python(python_op(op), {});
}

}  // namespace

bool is_faking() { return TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::FAKE).has_value(); }

bool has_users_mode() { return TorchDispatchModeTLS::any_modes_set(/*skip_infra_modes=*/true); }

bool is_being_compiled(const Call& call) {
  return call_python(python_op("tilewave::_is_being_compiled"),
                     {call.q, call.k, call.v, if_defined(call.mask)})
      .toBool();
}

void note_own_trace() { note_trace("tilewave::_note_own_trace"); }

void note_switched_trace() { note_trace("tilewave::_note_switched_trace"); }

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def("_is_being_compiled(Tensor q, Tensor k, Tensor v, Tensor? mask) -> bool");
  library.def("_note_own_trace() -> ()");
  library.def("_note_switched_trace() -> ()");
}

}  // namespace tilewave::binding
