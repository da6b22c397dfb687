// The product on the GPU, alone and with a collective, through the C++ API. Each matrix has an
// allocation of exactly its size, for compute-sanitizer.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <vector>

#include "attention/device_call.h"
#include "overlap/nccl.h"
#include "support/random.h"
#include "tilewave/device.h"
#include "tilewave/overlap.h"

namespace tilewave::test {
namespace {

// Of -1, 0 and 1, so that products are exact in float16.
class Matrix {
 public:
  Matrix(int rows, int columns, bool by_columns, Random& random)
      : by_columns_(by_columns),
        host_(random_array(by_columns ? Sizes{1, 1, columns, rows} : Sizes{1, 1, rows, columns},
                           random)),
        device_(host_, DType::kFloat16),
        view_{device_.view().data,      DType::kFloat16,      rows, columns,
              by_columns ? 1 : columns, by_columns ? rows : 1} {}

  const MatrixView& view() const { return view_; }
  double at(std::int64_t row, std::int64_t column) const {
    return host_.values[by_columns_ ? (column * view_.rows) + row : (row * view_.columns) + column];
  }
  std::vector<double> download() const { return device_.download().values; }

 private:
  static Array random_array(const Sizes& sizes, Random& random) {
    Array array(sizes);
    for (double& value : array.values) value = random.between(-1, 1);
    return array;
  }

  bool by_columns_;
  Array host_;
  DeviceArray device_;
  MatrixView view_;
};

struct Operands {
  Operands(int m, int n, int k, bool a_by_columns, Random& random)
      : a(m, k, a_by_columns, random),
        b(k, n, random.coin(), random),
        bias(1, n, false, random),
        out(m, n, false, random) {}

  Product product() const { return {a.view(), b.view(), out.view(), bias.view().data}; }

  // What `out` must hold after these runs. Other rows keep what they had.
  std::vector<double> expected(const std::vector<RowRun>& runs) const {
    std::vector<double> values = out.download();
    const std::int64_t n = b.view().columns;
    for (const RowRun& run : runs) {
      for (std::int64_t at = 0; at < run.rows * n; ++at) {
        double sum = bias.at(0, at % n);
        for (int term = 0; term < a.view().columns; ++term) {
          sum += a.at(run.a_row + (at / n), term) * b.at(term, at % n);
        }
        values[(run.out_row * n) + at] = sum;
      }
    }
    return values;
  }

  Matrix a, b, bias, out;
};

class ProductsGpu : public testing::Test {
  void SetUp() override {
    if (!is_supported_device(0)) GTEST_SKIP() << "needs a Hopper GPU";
  }
};

TEST_F(ProductsGpu, RunsLandWhereTheyAreSentAndEachBandIsSignalled) {
  Random random(1);
  int sms = 0;
  check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0));
  for (int trial = 0; trial < 24; ++trial) {
    const int m = 8 * random.between(1, 80);
    const Operands operands(m, 8 * random.between(1, 70), 8 * random.between(1, 40), random.coin(),
                            random);
    std::vector<RowRun> runs;
    for (int row = 0, band = 0; row < m; band = std::min(band + random.between(0, 1), 15)) {
      const int rows = std::min(random.between(1, 200), m - row);
      runs.push_back({8 * random.between(0, (m - rows) / 8), row, rows, band});
      row += rows + random.between(0, 20);
    }
    const std::vector<double> expected = operands.expected(runs);
    const int bands = runs.back().band + 1;
    const DeviceMemory words(sizeof(std::uint32_t) * 2 * bands);
    check(cudaMemset(words.data(), 0, words.bytes()));
    auto* flags = static_cast<std::uint32_t*>(words.data());

    gemm(operands.product(),
         {random.one_of({0, sms - 2, sms - 6}), runs, {bands, flags, flags + bands, 9}}, nullptr);
    ASSERT_TRUE(operands.out.download() == expected) << "trial " << trial;
    std::vector<std::uint32_t> found(2 * bands);
    check(cudaMemcpy(found.data(), flags, words.bytes(), cudaMemcpyDeviceToHost));
    std::vector<std::uint32_t> signalled(bands, 9);
    signalled.resize(found.size(), 0);
    ASSERT_EQ(found, signalled);
  }
}

void* load_nccl() {
  void* nccl = dlopen(TILEWAVE_NCCL_LIBRARY, RTLD_NOW);
  return nccl != nullptr ? nccl : dlopen("libnccl.so.2", RTLD_NOW);
}

// One rank shows only that the calls fit together. The Python tests have several.
TEST_F(ProductsGpu, OverlapTakesTheCallersCommunicator) {
  void* nccl = load_nccl();
  if (nccl == nullptr) GTEST_SKIP() << "needs NCCL";
  const auto init_all =
      reinterpret_cast<int (*)(ncclComm**, int, const int*)>(dlsym(nccl, "ncclCommInitAll"));
  ncclComm* comm = nullptr;
  ASSERT_EQ(init_all(&comm, 1, nullptr), 0);
  Overlap overlap(comm, std::chrono::seconds(60));

  Random random(2);
  for (const Collective collective : {Collective::kAllReduce, Collective::kReduceScatter,
                                      Collective::kAllToAll, Collective::kAllGather}) {
    const Operands operands(600, 136, 136, false, random);
    const std::vector<double> expected = operands.expected({{.rows = 600}});
    const DeviceMemory staging(600 * 136 * 2);
    overlap.run({collective, operands.product(), {staging.data(), staging.bytes()}},
                {4, {100, 356, 600}}, nullptr);
    EXPECT_TRUE(operands.out.download() == expected) << static_cast<int>(collective);
  }
  EXPECT_NO_THROW(overlap.check());

  // The communicator that the others were split from can go, and come back.
  overlap.keep_only(std::vector{4});
  overlap.keep_only(std::vector{0, 2});
  EXPECT_THROW(overlap.keep_only({}), std::invalid_argument);
  overlap.abort();
  EXPECT_THROW(overlap.check(), std::runtime_error);
}

TEST_F(ProductsGpu, OverlapEndsWithoutAbortingACommunicatorThatSharesItsResources) {
  if (load_nccl() == nullptr) GTEST_SKIP() << "needs NCCL";
  nccl::Config config;
  config.split_share = 1;
  ncclComm* comm = nullptr;
  ASSERT_EQ(nccl::library().init_rank(&comm, 1, new_nccl_id(), 0, &config), 0);

  Random random(3);
  for (int life = 0; life < 2; ++life) {  // An aborted communicator cannot be split again.
    Overlap overlap(comm, std::chrono::seconds(10));
    const Operands operands(600, 136, 136, false, random);
    overlap.run({.collective = Collective::kAllReduce, .product = operands.product()},
                {4, {356, 600}}, nullptr);
    EXPECT_TRUE(operands.out.download() == operands.expected({{.rows = 600}})) << life;
  }
  EXPECT_EQ(nccl::library().destroy(comm), 0);
}

}  // namespace
}  // namespace tilewave::test
