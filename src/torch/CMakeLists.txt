# The PyTorch binding: one shared library that registers operators and uses no Python API.

set(attention_sources
  allocation.cpp
  attend.cpp
  attend_checks.cpp
  autocast.cpp
  autograd.cpp
  compiler.cpp
  composite.cpp
  copies.cpp
  differentiate.cpp
  fallback/fallback.cpp
  fallback/fused.cpp
  fallback/operators.cpp
  fallback/query_blocks.cpp
  fallback/sequences.cpp
  fallback/unfused.cpp
  flash_ops.cpp
  fold.cpp
  fused_ops.cpp
  kept_mask.cpp
  ops.cpp
  overrides.cpp
  pins.cpp
  second_derivative.cpp
  staging.cpp
  stats.cpp
  support.cpp
  switch.cpp
  transforms.cpp
  validity.cpp)
set(meter_sources
  meter/attention_formulas.cpp
  meter/attention_scope.cpp
  meter/attribution.cpp
  meter/bindings.cpp
  meter/bypass.cpp
  meter/convolution_formulas.cpp
  meter/counter.cpp
  meter/coverage.cpp
  meter/device_values.cpp
  meter/formulas.cpp
  meter/labels.cpp
  meter/optimizers.cpp
  meter/product_formulas.cpp
  meter/python_calls.cpp
  meter/recorder.cpp
  meter/recurrent_formulas.cpp
  meter/streams.cpp
  meter/tally.cpp
  meter/wrappers.cpp)
set(product_sources products/gemm_op.cpp)
set(torch_libraries c10 torch_cpu)
if(TILEWAVE_HAS_KERNELS)
  list(APPEND attention_sources dropout.cpp kernel_limits.cpp launch.cpp torch_cuda.cpp)
  list(APPEND product_sources
    products/gemm_launch.cpp
    products/matrices.cpp
    products/overlap_ops.cpp
    products/plan_ops.cpp)
  list(APPEND torch_libraries c10_cuda torch_cuda)
  set(built_for "${TILEWAVE_TORCH_VERSION} ${TILEWAVE_TORCH_CUDA}")
else()
  list(APPEND product_sources no_kernels.cpp)
  set(built_for "${TILEWAVE_TORCH_VERSION}\n${TILEWAVE_OBSTACLE}\n${TILEWAVE_REMEDY}")
endif()

add_library(tilewave_torch MODULE ${attention_sources} ${meter_sources} ${product_sources})
# Nearly all the compile time goes to torch's headers, so they are read once for each group.
set_source_files_properties(${attention_sources} PROPERTIES UNITY_GROUP attention)
set_source_files_properties(${meter_sources} PROPERTIES UNITY_GROUP meter)
set_source_files_properties(${product_sources} PROPERTIES UNITY_GROUP products)
set_target_properties(tilewave_torch PROPERTIES
  UNITY_BUILD ON
  UNITY_BUILD_MODE GROUP
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON)
# With no path of the checkout in its messages, ccache can reuse an object in another folder.
target_compile_options(tilewave_torch PRIVATE -Wall -Wextra
                       "-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=")
target_include_directories(tilewave_torch PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(tilewave_torch SYSTEM PRIVATE "${TILEWAVE_TORCH_INCLUDE}")
# `import torch` has loaded these and the CUDA runtime before this library is, so it has no RPATH.
list(TRANSFORM torch_libraries REPLACE ".+" "${TILEWAVE_TORCH_DIR}/lib/lib\\0.so")
target_link_libraries(tilewave_torch PRIVATE tilewave::core ${torch_libraries} ${CMAKE_DL_LIBS})
target_link_options(tilewave_torch PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)

if(TILEWAVE_HAS_KERNELS AND TILEWAVE_BUILD_TESTS)
  # Never built: it puts the other build's file among the compile commands, for clang-tidy.
  add_library(tilewave_lint_no_kernels OBJECT EXCLUDE_FROM_ALL no_kernels.cpp)
  target_include_directories(tilewave_lint_no_kernels PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_include_directories(tilewave_lint_no_kernels SYSTEM PRIVATE "${TILEWAVE_TORCH_INCLUDE}")
endif()

# Read by python/tilewave/_build.py.
file(CONFIGURE OUTPUT built_for.txt CONTENT "@built_for@\n" @ONLY)
install(TARGETS tilewave_torch DESTINATION tilewave COMPONENT python)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/built_for.txt" DESTINATION tilewave COMPONENT python)
