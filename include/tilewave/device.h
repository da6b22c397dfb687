// Which GPUs the kernels run on.
#pragma once

namespace tilewave {

// Whether the CUDA device with this index has compute capability 9.0 (H100, H200). False when
// there is no such device or no driver. Only the first call asks the driver.
bool is_supported_device(int device);

// The same for the kernels of layers.h, which need 8.0 or later.
bool is_layer_device(int device);

}  // namespace tilewave
