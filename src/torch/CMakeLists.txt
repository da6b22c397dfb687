# The PyTorch binding: one shared library that registers operators and is built without Python.

# It loads the core as a library of its own, which bindings for several releases of torch can share.
add_library(tilewave_shared_core SHARED $<TARGET_OBJECTS:tilewave_core>)
set_target_properties(tilewave_shared_core PROPERTIES OUTPUT_NAME tilewave_core)
target_include_directories(tilewave_shared_core INTERFACE "${PROJECT_SOURCE_DIR}/include")
target_link_options(tilewave_shared_core PRIVATE LINKER:-Bsymbolic)
if(TILEWAVE_HAS_KERNELS)
  find_package(Threads REQUIRED)
  target_link_libraries(tilewave_shared_core PUBLIC CUDA::cudart
                        PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
endif()

set(attention_sources
  attention/allocation.cpp
  attention/attend.cpp
  attention/autograd/nodes.cpp
  attention/autograd/second_derivative.cpp
  attention/check.cpp
  attention/compiler.cpp
  attention/fallback/fallback.cpp
  attention/fallback/fused.cpp
  attention/fallback/operators.cpp
  attention/fallback/query_blocks.cpp
  attention/fallback/sequences.cpp
  attention/fallback/unfused.cpp
  attention/flex.cpp
  attention/fold.cpp
  attention/lengths.cpp
  attention/masks.cpp
  attention/ops.cpp
  attention/sdpa.cpp
  attention/staging.cpp
  attention/transforms.cpp
  common/autocast.cpp
  common/differentiate.cpp
  common/stats.cpp
  override/adamw.cpp
  override/backend_restriction.cpp
  override/fused_ops.cpp
  override/lse_room.cpp
  override/overrides.cpp
  override/switch.cpp
  override/varlen_ops.cpp)
set(meter_sources
  meter/attention_scope.cpp
  meter/attribution.cpp
  meter/bindings.cpp
  meter/counter.cpp
  meter/coverage.cpp
  meter/device_values.cpp
  meter/foreign.cpp
  meter/formulas/attention.cpp
  meter/formulas/convolution.cpp
  meter/formulas/formulas.cpp
  meter/formulas/products.cpp
  meter/formulas/recurrent.cpp
  meter/labels.cpp
  meter/named_masks.cpp
  meter/optimizers.cpp
  meter/pairs.cpp
  meter/python_calls.cpp
  meter/python_stack.cpp
  meter/recomputation.cpp
  meter/recorder.cpp
  meter/shared_counts.cpp
  meter/streams.cpp
  meter/tally.cpp
  meter/wrappers.cpp)
set(product_sources gemm/gemm_op.cpp)
set(torch_libraries c10 torch_cpu)
if(TILEWAVE_HAS_KERNELS)
  list(APPEND attention_sources attention/dropout.cpp attention/launch.cpp override/torch_cuda.cpp)
  list(APPEND product_sources
    override/adamw_launch.cpp
    gemm/gemm_launch.cpp
    gemm/matrices.cpp
    gemm/overlap_ops.cpp
    gemm/plan_ops.cpp)
  set(layer_sources
    layers/activation.cpp
    layers/cross_entropy.cpp
    layers/experts.cpp
    layers/experts_launch.cpp
    layers/head.cpp
    layers/lora.cpp
    layers/mlp.cpp
    layers/mlp_products.cpp
    layers/norm.cpp
    layers/projection.cpp
    layers/rotary.cpp
    layers/shared_gradient.cpp)
  set_source_files_properties(${layer_sources} PROPERTIES UNITY_GROUP layers)
  list(APPEND torch_libraries c10_cuda torch_cuda)
  set(built_for "${TILEWAVE_TORCH_VERSION} ${TILEWAVE_TORCH_CUDA}")
else()
  list(APPEND product_sources no_kernels.cpp)
  set(built_for "${TILEWAVE_TORCH_VERSION}\n${TILEWAVE_OBSTACLE}\n${TILEWAVE_REMEDY}")
endif()

add_library(tilewave_torch MODULE ${attention_sources} ${meter_sources} ${product_sources}
            ${layer_sources})
# Nearly all the compile time goes to torch's headers, so they are read once for each group.
set_source_files_properties(${attention_sources} PROPERTIES UNITY_GROUP attention)
set_source_files_properties(${meter_sources} PROPERTIES UNITY_GROUP meter)
set_source_files_properties(${product_sources} PROPERTIES UNITY_GROUP products)
set_target_properties(tilewave_torch PROPERTIES
  UNITY_BUILD ON
  UNITY_BUILD_MODE GROUP
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
  INSTALL_RPATH $ORIGIN/..)
# With no path of the checkout in its messages, ccache can reuse an object in another folder.
target_compile_options(tilewave_torch PRIVATE -Wall -Wextra
                       "-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=")
target_include_directories(tilewave_torch PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(tilewave_torch SYSTEM PRIVATE "${TILEWAVE_TORCH_INCLUDE}")
# `import torch` has loaded these and the CUDA runtime before this library is, so they need no RPATH.
list(TRANSFORM torch_libraries REPLACE ".+" "${TILEWAVE_TORCH_DIR}/lib/lib\\0.so")
target_link_libraries(tilewave_torch PRIVATE tilewave_shared_core ${torch_libraries}
                      ${CMAKE_DL_LIBS})
foreach(library IN ITEMS tilewave_shared_core tilewave_torch)
  target_link_options(${library} PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
endforeach()

if(TILEWAVE_HAS_KERNELS AND TILEWAVE_BUILD_TESTS)
  # Never built: it puts the other build's file among the compile commands, for clang-tidy.
  add_library(tilewave_lint_no_kernels OBJECT EXCLUDE_FROM_ALL no_kernels.cpp)
  target_include_directories(tilewave_lint_no_kernels PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}
                             "${PROJECT_SOURCE_DIR}/include")
  target_include_directories(tilewave_lint_no_kernels SYSTEM PRIVATE "${TILEWAVE_TORCH_INCLUDE}")
endif()

# Read by python/tilewave/_build.py.
file(CONFIGURE OUTPUT built_for.txt CONTENT "@built_for@\n" @ONLY)
string(REGEX MATCH "^[0-9]+\\.[0-9]+" release "${TILEWAVE_TORCH_VERSION}")
set(folder "tilewave/lib/torch-${release}")
install(TARGETS tilewave_shared_core DESTINATION tilewave/lib COMPONENT python)
install(TARGETS tilewave_torch DESTINATION "${folder}" COMPONENT python)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/built_for.txt" DESTINATION "${folder}" COMPONENT python)
