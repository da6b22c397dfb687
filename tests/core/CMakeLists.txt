add_executable(
  tilewave_tests
  attention/arguments_test.cpp
  attention/block_mask_test.cpp
  attention/cases.cpp
  attention/cases_test.cpp
  attention/device_call.cpp
  attention/extras_cases.cpp
  attention/inputs.cpp
  attention/kernels_test.cpp
  attention/mask_summary_test.cpp
  attention/philox_test.cpp
  attention/problem.cpp
  attention/reference.cpp
  experts_test.cpp
  flops_test.cpp
  gemm/arguments_test.cpp
  gemm/bands_test.cpp
  gemm/order_test.cpp
  gemm/planner_test.cpp
  gemm/products_test.cpp
  layers/activation_test.cpp
  layers/adamw_test.cpp
  layers/arguments_test.cpp
  layers/buffers.cpp
  layers/cross_entropy_test.cpp
  layers/norm_test.cpp
  layers/rotary_test.cpp
  layers/rows_test.cpp
  plan/mask_blocks_test.cpp
  plan/packing_test.cpp
  plan/plan_test.cpp
  plan/requests.cpp
  plan/sequence_blocks_test.cpp
  plan/shape_test.cpp
  plan/span_test.cpp
  plan/tuning_test.cpp
  plan/workspace_test.cpp
  tensor_test.cpp
  tile_layout_test.cpp)
target_include_directories(tilewave_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}
                           ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(tilewave_tests PRIVATE tilewave::core GTest::gtest_main ${CMAKE_DL_LIBS})
find_library(TILEWAVE_NCCL NAMES libnccl.so.2 HINTS "${TILEWAVE_TORCH_DIR}/../nvidia/nccl/lib")
target_compile_definitions(tilewave_tests PRIVATE TILEWAVE_NCCL_LIBRARY="${TILEWAVE_NCCL}")
target_compile_options(tilewave_tests PRIVATE -Wall -Wextra -Wno-missing-field-initializers)

add_test(NAME cpu COMMAND tilewave_tests --gtest_filter=-*Gpu*)
add_test(NAME gpu COMMAND tilewave_tests --gtest_filter=*Gpu*)
set_tests_properties(gpu PROPERTIES LABELS gpu SKIP_REGULAR_EXPRESSION "needs a Hopper GPU")
# The layers' kernels as GPUs after Hopper get them: from the PTX, which is also the source of 8.x's.
add_test(NAME gpu_from_ptx COMMAND tilewave_tests
         --gtest_filter=ActivationGpu.*:CrossEntropyGpu.*:NormGpu.*:RotaryGpu.*)
set_tests_properties(gpu_from_ptx PROPERTIES LABELS gpu ENVIRONMENT CUDA_FORCE_PTX_JIT=1
                                             SKIP_REGULAR_EXPRESSION "needs a GPU")

# Never built: it puts the example among the compile commands, where clang-tidy finds its files.
add_library(tilewave_lint_example OBJECT EXCLUDE_FROM_ALL
            ${PROJECT_SOURCE_DIR}/examples/cpp/main.cpp)
target_link_libraries(tilewave_lint_example PRIVATE tilewave::core)
