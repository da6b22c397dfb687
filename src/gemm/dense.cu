// out = a @ b + bias.
#include "gemm/dense.cuh"
#include "gemm/epilogue/bias.cuh"

namespace tilewave {
namespace gemm_kernel {

// A few more bytes of shared memory must not cost a stage unnoticed.
template <int kColumns, class C = Config<__half, kColumns, true, true>>
constexpr int kDenseStages =
    most_stages<C, DenseScheduler, ElementwiseEpilogue<C, BandSignal, Bias>>();
static_assert(kDenseStages<kWideTileColumns> == 4 && kDenseStages<160> == 5 &&
              kDenseStages<128> == 6);

}  // namespace gemm_kernel

void gemm(const Product& product, const GemmOptions& options, cudaStream_t stream) {
  gemm_kernel::launch_dense(product, options, stream, gemm_kernel::Bias{product.bias});
}

}  // namespace tilewave
