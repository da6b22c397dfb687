#include "attention/compiler.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/library.h>

#include "common/python_ops.h"

namespace tilewave::binding {
namespace {

void note_trace(const char* op) {
  using c10::impl::TorchDispatchModeKey;
  if (c10::impl::TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::FAKE)) {
    call_python(python_op(op), {});
  }
}

}  // namespace

void note_own_trace() { note_trace("tilewave::_note_own_trace"); }

void note_switched_trace() { note_trace("tilewave::_note_switched_trace"); }

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def("_note_own_trace() -> ()");
  library.def("_note_switched_trace() -> ()");
}

}  // namespace tilewave::binding
