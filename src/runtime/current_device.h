// What an entry point needs from the device that it is about to launch on.
#pragma once

#include <cstddef>

namespace tilewave {

// Binds the current device's primary context if this thread has no context yet, and returns the
// device's number of SMs. Throws std::runtime_error if the kernels cannot run on it.
int bind_current_device();

// The same for the kernels of layers.h, which need no Hopper GPU.
int bind_layer_device();

// Lets `kernel` be launched in the current context with so much dynamic shared memory. Asking CUDA
// takes most of a microsecond, so that happens only when the limit has to rise.
void allow_shared_bytes(const void* kernel, std::size_t bytes);

}  // namespace tilewave
