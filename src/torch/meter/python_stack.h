// Finds the module that runs an operator, on Python's stack.
#pragma once

#include <cstdint>

namespace tilewave::binding::meter {

// Takes the addresses of Python objects that live as long as the process: the code of the frame in
// which a module runs, a dict whose keys are the ids of the modules that meters know, and the
// strings "f_locals" and "self". It is called before the first meter opens.
void describe_module_frames(std::int64_t code, std::int64_t known, std::int64_t f_locals,
                            std::int64_t self);

// The id of the innermost known module on this thread's stack, or 0. It takes the GIL.
std::int64_t running_module();

}  // namespace tilewave::binding::meter
