// The sum of two products, as one whose k-steps run through the first's operands and then the
// second's. TMA fills a last step that is not whole with zeros.
#include "gemm/dense.cuh"
#include "mlp/plan.h"

namespace tilewave::mlp {
namespace {

using namespace gemm_kernel;

template <class T, int kColumns>
struct InTurn : Config<T, kColumns, true, false> {
  using One = Config<T, kColumns, true, false>;

  struct Params {
    One::Params terms[2];
    int first_steps;
  };

  static __device__ __forceinline__ void prefetch(const Params& params) {
    for (const auto& term : params.terms) One::prefetch(term);
  }

  static __device__ __forceinline__ void load(const Params& params, const GemmTile& tile, int step,
                                              One::TileA& a, One::TileB& b, sm90::Barrier& filled) {
    const int term = step < params.first_steps ? 0 : 1;
    One::load(params.terms[term], tile, step - (term * params.first_steps), a, b, filled);
  }
};

}  // namespace
}  // namespace tilewave::mlp

void tilewave::gemm(const SumOfProducts& call, Workspace workspace, cudaStream_t stream) {
  using namespace mlp;
  const Tiling tiling = checked_tiling(call, workspace.data != nullptr);
  GemmOptions options;
  options.workspace = workspace;
  with_tile<kTileWidths>(call.a[0].dtype, tiling.columns, [&]<class T, int kColumns>() {
    using C = InTurn<T, kColumns>;
    launch<C, DenseScheduler, ElementwiseEpilogue<C, NoSignal>>(
        {.operands = {{C::params({call.a[0]}, {call.b[0]}), C::params({call.a[1]}, {call.b[1]})},
                      static_cast<int>(ceil_div(call.a[0].columns, kTileK))},
         .epilogue = {{}, Output::of({call.out})},
         .leaves_sms = false,
         .scheduler = schedule_of(tiling, options, stream)},
        tiling.clusters, stream);
  });
}
