#include "tilewave/device.h"

#include <cuda_runtime_api.h>

#include <cstddef>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "runtime/cuda_check.h"
#include "runtime/current_device.h"
#include "runtime/driver.h"

namespace tilewave {
namespace {

struct Device {
  int major = 0;
  int minor = 0;
  int sm_count = 0;
};

std::vector<Device> query_devices() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) {
    cudaGetLastError();
    return {};
  }
  std::vector<Device> found;
  for (int index = 0; index < count; ++index) {
    const auto attribute = [index](cudaDeviceAttr which) {
      int value = 0;
      check_cuda(cudaDeviceGetAttribute(&value, which, index), "cudaDeviceGetAttribute");
      return value;
    };
    found.push_back({.major = attribute(cudaDevAttrComputeCapabilityMajor),
                     .minor = attribute(cudaDevAttrComputeCapabilityMinor),
                     .sm_count = attribute(cudaDevAttrMultiProcessorCount)});
  }
  return found;
}

const std::vector<Device>& devices() {
  static const std::vector<Device> all = query_devices();
  return all;
}

int bind(bool (*is_supported)(int), const char* needed) {
  int index = 0;
  check_cuda(cudaGetDevice(&index), "cudaGetDevice");
  const Device& device = devices().at(index);
  if (!is_supported(index)) {
    throw std::runtime_error("CUDA device " + std::to_string(index) + " has compute capability " +
                             std::to_string(device.major) + "." + std::to_string(device.minor) +
                             ", but the kernels need " + needed);
  }
  // cudaSetDevice binds the primary context, which must not displace the caller's green context.
  static const auto get_context = driver_function<decltype(&cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  check_driver(get_context(&context), "cuCtxGetCurrent");
  if (context == nullptr) check_cuda(cudaSetDevice(index), "cudaSetDevice");
  return device.sm_count;
}

}  // namespace

bool is_supported_device(int device) {
  if (device < 0 || device >= std::ssize(devices())) return false;
  return devices()[device].major == 9 && devices()[device].minor == 0;
}

bool is_layer_device(int device) {
  return device >= 0 && device < std::ssize(devices()) && devices()[device].major >= 8;
}

int bind_current_device() { return bind(is_supported_device, "9.0 (H100, H200)"); }

int bind_layer_device() { return bind(is_layer_device, "8.0 or later"); }

void allow_shared_bytes(const void* kernel, std::size_t bytes) {
  // Unlike its handle, a context's id is never reused.
  static const auto get_id = driver_function<decltype(&cuCtxGetId)>("cuCtxGetId");
  unsigned long long context = 0;
  check_driver(get_id(nullptr, &context), "cuCtxGetId");

  static std::mutex mutex;
  static std::map<std::pair<unsigned long long, const void*>, std::size_t> limits;
  const std::scoped_lock lock(mutex);
  std::size_t& limit = limits[{context, kernel}];
  if (bytes <= limit) return;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  static_cast<int>(bytes)),
             "cudaFuncSetAttribute");
  limit = bytes;
}

}  // namespace tilewave
