add_executable(
  tilewave_tests
  arguments_test.cpp
  bands_test.cpp
  cases.cpp
  cases_test.cpp
  device_call.cpp
  extras_cases.cpp
  flops_test.cpp
  gemm_arguments_test.cpp
  gemm_order_test.cpp
  inputs.cpp
  kernels_test.cpp
  mask_blocks_test.cpp
  mask_summary_test.cpp
  packing_test.cpp
  philox_test.cpp
  plan_test.cpp
  planner_test.cpp
  problem.cpp
  products_test.cpp
  reference.cpp
  requests.cpp
  shape_test.cpp
  span_test.cpp
  tensor_test.cpp
  tile_layout_test.cpp
  tuning_test.cpp
  workspace_test.cpp)
target_include_directories(tilewave_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(tilewave_tests PRIVATE tilewave::core GTest::gtest_main ${CMAKE_DL_LIBS})
find_library(TILEWAVE_NCCL NAMES libnccl.so.2 HINTS "${TILEWAVE_TORCH_DIR}/../nvidia/nccl/lib")
target_compile_definitions(tilewave_tests PRIVATE TILEWAVE_NCCL_LIBRARY="${TILEWAVE_NCCL}")
target_compile_options(tilewave_tests PRIVATE -Wall -Wextra -Wno-missing-field-initializers)

add_test(NAME cpu COMMAND tilewave_tests --gtest_filter=-*Gpu*)
add_test(NAME gpu COMMAND tilewave_tests --gtest_filter=*Gpu*)
set_tests_properties(gpu PROPERTIES LABELS gpu SKIP_REGULAR_EXPRESSION "needs a Hopper GPU")

# Never built: it puts the example among the compile commands, where clang-tidy finds its files.
add_library(tilewave_lint_example OBJECT EXCLUDE_FROM_ALL
            ${PROJECT_SOURCE_DIR}/examples/cpp/main.cpp)
target_link_libraries(tilewave_lint_example PRIVATE tilewave::core)
