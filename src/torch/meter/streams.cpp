#include "meter/streams.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>

namespace tilewave::binding::meter {
namespace {

// cudaStreamIsCapturing. Success and "not capturing" are both 0.
using CaptureQuery = int (*)(void* stream, int* status);

CaptureQuery find_capture_query() {
  // A library's handle also finds the symbols of the CUDA runtime that it was linked with.
  void* const library = dlopen("libc10_cuda.so", RTLD_NOW | RTLD_NOLOAD);
  void* const query = library != nullptr ? dlsym(library, "cudaStreamIsCapturing") : nullptr;
  TORCH_CHECK(query != nullptr, "FlopMeter: this torch has not loaded cudaStreamIsCapturing");
  return reinterpret_cast<CaptureQuery>(query);
}

// A template, since the streams of torch 2.11 cannot be asked.
template <typename Stream>
bool captures(const Stream& stream) {
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  } else {
    static const CaptureQuery query = find_capture_query();
    int status = 0;
    const int error = query(stream.native_handle(), &status);
    TORCH_CHECK(error == 0, "FlopMeter: cudaStreamIsCapturing failed with error ", error);
    return status != 0;
  }
}

}  // namespace

c10::Stream current_stream(c10::Device device) {
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
}

bool is_capturing(c10::Device device) {
  if (!device.is_cuda()) return false;
  const c10::DeviceGuard guard(device);
  return captures(current_stream(device));
}

}  // namespace tilewave::binding::meter
