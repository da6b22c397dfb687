# Finds the torch to build for. Sets TILEWAVE_TORCH_DIR, TILEWAVE_TORCH_INCLUDE,
# TILEWAVE_TORCH_VERSION and TILEWAVE_TORCH_CUDA, the major version of its CUDA or else 0.
#
# find_package(Torch) would configure CUDA its own way, so the installed package is asked instead.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -B "${PROJECT_SOURCE_DIR}/tools/locate_torch.py"
  OUTPUT_VARIABLE torch_facts OUTPUT_STRIP_TRAILING_WHITESPACE
  ERROR_VARIABLE torch_problem
  RESULT_VARIABLE torch_status)
if(NOT torch_status EQUAL 0)
  message(FATAL_ERROR "${Python_EXECUTABLE}: ${torch_problem}")
endif()
list(POP_FRONT torch_facts TILEWAVE_TORCH_DIR TILEWAVE_TORCH_VERSION TILEWAVE_TORCH_CUDA)
# conda keeps the headers in the environment's own folder.
find_path(TILEWAVE_TORCH_INCLUDE torch/library.h NO_CACHE NO_DEFAULT_PATH REQUIRED
          PATHS "${TILEWAVE_TORCH_DIR}/include" "${TILEWAVE_TORCH_DIR}/../../../../include")
message(STATUS "Building for torch ${TILEWAVE_TORCH_VERSION} in ${TILEWAVE_TORCH_DIR}")
