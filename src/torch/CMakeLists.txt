# The PyTorch binding: one shared library that registers operators and uses no Python API.

# find_package(Torch) would configure CUDA its own way, so the installed package is asked instead.
# pip's build isolation hides that package through the environment, which -E ignores.
foreach(flag IN ITEMS -B -E)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" ${flag} "${PROJECT_SOURCE_DIR}/tools/locate_torch.py"
    OUTPUT_VARIABLE torch_facts OUTPUT_STRIP_TRAILING_WHITESPACE
    ERROR_VARIABLE torch_problem
    RESULT_VARIABLE torch_status)
  if(torch_status EQUAL 0)
    break()
  endif()
endforeach()
if(NOT torch_status EQUAL 0)
  message(FATAL_ERROR "${Python_EXECUTABLE}: ${torch_problem}")
endif()
list(POP_FRONT torch_facts torch_dir torch_version torch_cuda_major)
if(NOT torch_cuda_major EQUAL CUDAToolkit_VERSION_MAJOR)
  message(FATAL_ERROR "torch ${torch_version} uses CUDA ${torch_cuda_major}, but nvcc is from CUDA "
                      "${CUDAToolkit_VERSION}. Their major versions must be the same.")
endif()
message(STATUS "Building for torch ${torch_version} in ${torch_dir}")
set(TILEWAVE_TORCH_DIR "${torch_dir}" PARENT_SCOPE)

add_library(tilewave_torch MODULE
  allocation.cpp
  attend.cpp
  attend_checks.cpp
  autocast.cpp
  autograd.cpp
  composite.cpp
  copies.cpp
  dropout.cpp
  flash_ops.cpp
  fold.cpp
  fused_ops.cpp
  launch.cpp
  ops.cpp
  overrides.cpp
  pins.cpp
  second_derivative.cpp
  staging.cpp
  stats.cpp
  support.cpp
  switch.cpp
  unfused.cpp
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
  meter/tally.cpp
  meter/wrappers.cpp)
set(product_sources
  products/gemm_op.cpp
  products/matrices.cpp
  products/overlap_ops.cpp
  products/plan_ops.cpp)
# Nearly all the compile time goes to torch's headers, so they are read once for each group.
get_target_property(attention_sources tilewave_torch SOURCES)
target_sources(tilewave_torch PRIVATE ${meter_sources} ${product_sources})
set_source_files_properties(${attention_sources} PROPERTIES UNITY_GROUP attention)
set_source_files_properties(${meter_sources} PROPERTIES UNITY_GROUP meter)
set_source_files_properties(${product_sources} PROPERTIES UNITY_GROUP products)
set_target_properties(tilewave_torch PROPERTIES
  UNITY_BUILD ON
  UNITY_BUILD_MODE GROUP
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON)
target_compile_options(tilewave_torch PRIVATE -Wall -Wextra)
target_include_directories(tilewave_torch PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(tilewave_torch SYSTEM PRIVATE "${torch_dir}/include")
# `import torch` has loaded these and the CUDA runtime before this library is, so it has no RPATH.
target_link_libraries(tilewave_torch PRIVATE
  tilewave::core
  "${torch_dir}/lib/libc10.so"
  "${torch_dir}/lib/libc10_cuda.so"
  "${torch_dir}/lib/libtorch_cpu.so"
  "${torch_dir}/lib/libtorch_cuda.so")
target_link_options(tilewave_torch PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)

file(CONFIGURE OUTPUT built_for.txt CONTENT "${torch_version} ${torch_cuda_major}\n")
install(TARGETS tilewave_torch DESTINATION tilewave COMPONENT python)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/built_for.txt" DESTINATION tilewave COMPONENT python)
