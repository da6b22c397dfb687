#include "gemm/gemm_launch.h"

#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <cstdint>
#include <vector>

#include "common/launch.h"
#include "gemm/gemm_op.h"
#include "gemm/matrices.h"
#include "tilewave/device.h"

namespace tilewave::binding {
namespace {

// Whether the core can write a product to this matrix, whose rows do not overlap, or add it.
bool is_writable(const at::Tensor& out, bool adds) {
  if (out.stride(1) != 1) return false;
  if (out.scalar_type() != at::kFloat)
    return !adds || (is_addressable(matrix_of(out)) && out.stride(0) != 1);
  return (out.size(1) | out.stride(0) |
          (reinterpret_cast<std::intptr_t>(out.const_data_ptr()) / 4)) %
             2 ==
         0;
}

// For timings and tests: the product in bands. With `words`, it signals all but the last, as an
// overlapped call does: they hold the flags, which are set to 1, and then the counters.
at::Tensor banded_gemm(const at::Tensor& a, const at::Tensor& b, at::IntArrayRef band_ends,
                       const std::optional<at::Tensor>& words, std::int64_t free_sms) {
  check_product(a, b, std::nullopt, 0);
  std::vector<RowRun> runs;
  std::int64_t begin = 0;
  for (const std::int64_t end : band_ends) {
    runs.push_back({begin, begin, end - begin, static_cast<int>(runs.size())});
    begin = end;
  }
  BandSignals signals;
  if (words) {
    TORCH_CHECK_VALUE(words->device() == a.device() && words->is_contiguous() &&
                          words->nbytes() == sizeof(std::uint32_t) * 2 * kMaxBands,
                      "gemm: words must be 32 dense 32-bit integers on a's device");
    auto* flags = static_cast<std::uint32_t*>(words->mutable_data_ptr());
    signals = {static_cast<int>(runs.size()) - 1, flags, flags + kMaxBands, 1};
  }
  const Launch launch("gemm", a);
  const Factors factors(a, b, std::nullopt, LeftLayout::kAny, padded_dim(b.size(1)));
  const at::Tensor out = at::empty({a.size(0), factors.n()}, a.options());
  const GemmOptions options{static_cast<int>(free_sms), runs, signals, /*workspace=*/{}};
  call_core([&] { gemm(factors.into(out), options, launch.stream()); });
  return unpadded(out, b.size(1));
}

}  // namespace

Problem why_gemm_refuses(const at::Tensor& a) {
  if (a.scalar_type() != at::kHalf && a.scalar_type() != at::kBFloat16) {
    return "dtype " + dtype_name(a);
  }
  if (!is_supported_device(a.device().index())) return "device not Hopper";
  return std::nullopt;
}

void launch_gemm(const at::Tensor& a, const at::Tensor& b, const std::optional<at::Tensor>& bias,
                 const at::Tensor& out, bool adds, int free_sms) {
  Launch launch("gemm", a);
  const bool is_direct = is_writable(out, adds);
  const std::int64_t n = b.size(1);
  const Factors factors(a, b, bias, LeftLayout::kAny, is_direct ? n : n + (n % 2));
  const at::Tensor target = is_direct ? out : at::empty({a.size(0), factors.n()}, out.options());
  target
      .mutable_data_ptr();  // A tensor that is added to may share its storage until it is written.
  Product product = factors.into(target);
  product.adds = adds && is_direct;
  GemmOptions options;
  options.free_sms = free_sms;
  call_core([&] {
    options.workspace = launch.workspace(workspace_bytes(product, options));
    gemm(product, options, launch.stream());
  });
  if (is_direct) return;
  copies_made.add();
  adds ? out.add_(target.narrow(1, 0, n)) : out.copy_(target.narrow(1, 0, n));
}

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def(
      "_banded_gemm(Tensor a, Tensor b, int[] band_ends, Tensor(a!)? words=None, int free_sms=0) "
      "-> Tensor");
  library.impl("_banded_gemm", c10::DispatchKey::CUDA, TORCH_FN(banded_gemm));
}

}  // namespace tilewave::binding
