#include "meter/python_calls.h"

#include <torch/library.h>

#include "common/python_ops.h"

namespace tilewave::binding::meter {

Flops run_user_formula(const c10::OperatorName& op, const Arguments& arguments) {
  static const c10::OperatorHandle formula = python_op("tilewave::_user_formula");
  c10::impl::GenericList values(c10::AnyType::get());
  for (const c10::IValue& value : arguments.values()) values.push_back(value);
  const c10::IValue digits = call_python(formula, {c10::toString(op), values});
  Flops flops = 0;
  for (const char digit : digits.toStringRef()) flops = (10 * flops) + (digit - '0');
  return flops;
}

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  // The count comes back in decimal, since an int of a schema has 64 bits.
  library.def("_user_formula(str op, Any[] arguments) -> str");
}

}  // namespace tilewave::binding::meter
