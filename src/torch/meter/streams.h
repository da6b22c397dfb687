// What the meter asks about a GPU's streams. It needs no CUDA header or library to be built.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

namespace tilewave::binding::meter {

c10::Stream current_stream(c10::Device device);

// Whether `device` is a GPU whose current stream is capturing a CUDA graph.
bool is_capturing(c10::Device device);

}  // namespace tilewave::binding::meter
