// What an entry point needs from the device that it is about to launch on.
#pragma once

namespace tilewave {

// Binds the current device's primary context if this thread has no context yet, and returns the
// device's number of SMs. Throws std::runtime_error if the kernels cannot run on it.
int bind_current_device();

// The same for the kernels of layers.h, which need no Hopper GPU.
int bind_layer_device();

}  // namespace tilewave
