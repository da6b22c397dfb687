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
  attention/arguments.cpp
  attention/attention.cpp
  attention/backward_finish.cu
  attention/backward_narrow.cu
  attention/backward_prepare.cu
  attention/backward_repair.cu
  attention/backward_wide.cu
  attention/choices.cpp
  attention/clear.cu
  attention/decode.cu
  attention/decode_merge.cu
  attention/float32_passes.cu
  attention/float32_split.cu
  attention/forward.cu
  attention/head_split.cpp
  attention/mask_gradient.cu
  attention/mask_plan.cpp
  attention/mask_summary.cu
  attention/memory_checks.cpp
  attention/packing.cu
  attention/plan.cpp
  attention/sink_gradient.cu
  attention/work_order.cpp
  gemm/arguments.cpp
  gemm/gemm.cpp
  gemm/kernel.cu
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

target_compile_features(tilewave_core PRIVATE cuda_std_20)
target_link_libraries(tilewave_core PUBLIC CUDA::cudart PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(tilewave_core PROPERTIES CUDA_ARCHITECTURES 90a-real
                                               CUDA_RUNTIME_LIBRARY Shared)
target_compile_options(tilewave_core PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills>)
foreach(switch IN ITEMS TILEWAVE_BOUNDED_WAITS TILEWAVE_RACECHECK)
  target_compile_definitions(tilewave_core PRIVATE $<$<BOOL:${${switch}}>:${switch}>)
endforeach()
