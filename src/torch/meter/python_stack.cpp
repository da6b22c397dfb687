#include "meter/python_stack.h"

#include <c10/util/Exception.h>
#include <dlfcn.h>

#include <bit>
#include <memory>

namespace tilewave::binding::meter {
namespace {

template <typename Function>
Function* from_python(const char* name) {
  void* const function = dlsym(RTLD_DEFAULT, name);
  TORCH_CHECK(function != nullptr, "FlopMeter: this Python has no ", name);
  return reinterpret_cast<Function*>(function);
}

// These are looked up by name, so that one build serves every version of Python. To call Python
// code for the same walk would cost each forward operator three times as much.
struct Interpreter {
  void *module_code, *known, *f_locals, *self;
  int (*take_gil)() = from_python<int()>("PyGILState_Ensure");
  void (*release_gil)(int) = from_python<void(int)>("PyGILState_Release");
  void* (*top_frame)() = from_python<void*()>("PyEval_GetFrame");
  void* (*caller_of)(void*) = from_python<void*(void*)>("PyFrame_GetBack");
  void* (*code_of)(void*) = from_python<void*(void*)>("PyFrame_GetCode");
  void* (*attribute)(void*, void*) = from_python<void*(void*, void*)>("PyObject_GetAttr");
  void* (*item)(void*, void*) = from_python<void*(void*, void*)>("PyObject_GetItem");
  void* (*id_of)(void*) = from_python<void*(void*)>("PyLong_FromVoidPtr");
  int (*contains)(void*, void*) = from_python<int(void*, void*)>("PyDict_Contains");
  void (*drop)(void*) = from_python<void(void*)>("Py_DecRef");
  void (*clear_error)() = from_python<void()>("PyErr_Clear");
};

const Interpreter* python = nullptr;

using Reference = std::unique_ptr<void, decltype([](void* object) { python->drop(object); })>;

// 0 unless the frame is that of a known module.
std::int64_t module_of(void* frame) {
  if (Reference(python->code_of(frame)).get() != python->module_code) return 0;
  const Reference locals(python->attribute(frame, python->f_locals));
  const Reference module(locals ? python->item(locals.get(), python->self) : nullptr);
  const Reference id(module ? python->id_of(module.get()) : nullptr);
  if (!id) python->clear_error();
  return id && python->contains(python->known, id.get()) == 1
             ? std::bit_cast<std::int64_t>(module.get())
             : 0;
}

}  // namespace

void describe_module_frames(std::int64_t code, std::int64_t known, std::int64_t f_locals,
                            std::int64_t self) {
  const auto at = [](std::int64_t address) { return std::bit_cast<void*>(address); };
  python = new Interpreter{at(code), at(known), at(f_locals), at(self)};
}

std::int64_t running_module() {
  const int gil_state = python->take_gil();
  std::int64_t module = 0;
  {
    Reference caller;  // The top frame is only borrowed.
    for (void* frame = python->top_frame(); frame != nullptr; frame = caller.get()) {
      module = module_of(frame);
      if (module != 0) break;
      caller.reset(python->caller_of(frame));
    }
  }
  python->release_gil(gil_state);
  return module;
}

}  // namespace tilewave::binding::meter
