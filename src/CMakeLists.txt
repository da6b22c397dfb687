# The core: no torch, and nothing but the CUDA runtime to link.

add_library(tilewave_core STATIC meter/flops.cpp runtime/tensor.cpp)
add_library(tilewave::core ALIAS tilewave_core)
target_compile_features(tilewave_core PUBLIC cxx_std_20)
target_include_directories(tilewave_core PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                           PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
set_target_properties(tilewave_core PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_options(tilewave_core PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)

if(NOT TILEWAVE_HAS_KERNELS)
  return()
endif()

find_package(Threads REQUIRED)
option(TILEWAVE_BOUNDED_WAITS "End a kernel that deadlocks with an error (slower)" OFF)
option(TILEWAVE_RACECHECK "Have every lane arrive at barriers, for racecheck (slower)" OFF)

target_sources(
  tilewave_core PRIVATE
  attention/attention.cpp
  attention/backward/narrow.cu
  attention/backward/postprocess.cu
  attention/backward/preprocess.cu
  attention/backward/repair.cu
  attention/backward/wide.cu
  attention/block_mask.cpp
  attention/check/arguments.cpp
  attention/check/memory.cpp
  attention/common/clear.cu
  attention/common/packing.cu
  attention/common/sink_gradient.cu
  attention/decode/kernel.cu
  attention/decode/merge.cu
  attention/float32/passes.cu
  attention/float32/split.cu
  attention/forward/kernel.cu
  attention/mask/count.cu
  attention/mask/gradient.cu
  attention/mask/sequences.cu
  attention/mask/slots.cu
  attention/mask/summary.cu
  attention/plan/choices.cpp
  attention/plan/head_split.cpp
  attention/plan/mask_plan.cpp
  attention/plan/plan.cpp
  attention/plan/work_order.cpp
  attention/small/backward.cu
  attention/small/forward.cu
  experts/arguments.cpp
  experts/gate.cu
  experts/moves.cu
  experts/products.cu
  experts/route.cu
  gemm/arguments.cpp
  gemm/dense.cu
  gemm/plan.cpp
  layers/adamw.cu
  layers/adamw_plan.cpp
  mlp/activated.cu
  mlp/plan.cpp
  mlp/sum.cu
  overlap/bands.cpp
  overlap/communicators.cpp
  overlap/end_call.cu
  overlap/model.cpp
  overlap/nccl.cpp
  overlap/overlap.cpp
  overlap/search.cpp
  overlap/side_stream.cpp
  overlap/transfer.cpp
  runtime/device.cpp
  runtime/ticket_counter.cu
  sm90/tensor_map.cpp)

# These need no Hopper, so they also get code for 8.x, and PTX for every later GPU.
set(portable_kernels
  layers/activation.cu
  layers/cross_entropy.cu
  layers/norm_backward.cu
  layers/norm_forward.cu
  layers/rotary.cu)
target_sources(tilewave_core PRIVATE layers/arguments.cpp ${portable_kernels})
set_source_files_properties(${portable_kernels} PROPERTIES COMPILE_OPTIONS
  "-gencode=arch=compute_80,code=sm_80;-gencode=arch=compute_80,code=compute_80")
# Subnormal floats would cost each exponential and each quotient three instructions more.
set_property(SOURCE experts/gate.cu layers/activation.cu layers/cross_entropy.cu mlp/activated.cu
             APPEND PROPERTY COMPILE_OPTIONS
             --ftz=true)

target_compile_features(tilewave_core PRIVATE cuda_std_20)
target_link_libraries(tilewave_core PUBLIC CUDA::cudart PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(tilewave_core PROPERTIES CUDA_ARCHITECTURES 90a-real
                                               CUDA_RUNTIME_LIBRARY Shared)
target_compile_options(tilewave_core PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills>)
foreach(switch IN ITEMS TILEWAVE_BOUNDED_WAITS TILEWAVE_RACECHECK)
  target_compile_definitions(tilewave_core PRIVATE $<$<BOOL:${${switch}}>:${switch}>)
endforeach()
