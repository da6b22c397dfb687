# Decides whether the kernels are built, and sets TILEWAVE_HAS_KERNELS. If they are, it has chosen
# CMAKE_CUDA_COMPILER. If not, TILEWAVE_OBSTACLE says why, and TILEWAVE_REMEDY what to do.
#
# Only a request or a torch without CUDA leaves them out. A missing toolkit is an error.

set(TILEWAVE_KERNELS auto CACHE STRING "Build the kernels: 1, 0, or auto (if torch has CUDA)")

function(tilewave_choose_nvcc)
  if(NOT TILEWAVE_BUILD_TORCH)
    # The core alone needs no Python, and takes any toolkit that is new enough.
    if("$ENV{CUDACXX}" STREQUAL "")
      find_program(CMAKE_CUDA_COMPILER nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda
                   PATH_SUFFIXES bin REQUIRED)
    endif()
    return()
  endif()
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -B "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../tools/locate_nvcc.py"
            ${TILEWAVE_TORCH_CUDA} ${CMAKE_CUDA_COMPILER}
    OUTPUT_VARIABLE nvcc OUTPUT_STRIP_TRAILING_WHITESPACE
    ERROR_VARIABLE problem ERROR_STRIP_TRAILING_WHITESPACE
    RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "The kernels cannot be built: ${problem} For the meter alone, set "
                        "TILEWAVE_KERNELS=0.")
  endif()
  set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "The CUDA compiler")
endfunction()

function(tilewave_choose_kernels)
  string(TOLOWER "${TILEWAVE_KERNELS}" wish)
  if(NOT wish MATCHES "^(auto|1|on|0|off|)$")
    message(FATAL_ERROR "TILEWAVE_KERNELS must be auto, 1 or 0, got '${TILEWAVE_KERNELS}'")
  endif()
  if(wish MATCHES "^(0|off)$")
    set(obstacle "TILEWAVE_KERNELS was ${TILEWAVE_KERNELS}")
    set(remedy "Unset TILEWAVE_KERNELS")
  elseif(TILEWAVE_BUILD_TORCH AND TILEWAVE_TORCH_CUDA EQUAL 0)
    set(obstacle "torch ${TILEWAVE_TORCH_VERSION} has no CUDA")
    set(remedy "Install a torch for CUDA")
  endif()

  if(NOT DEFINED obstacle)
    tilewave_choose_nvcc()
    set(TILEWAVE_HAS_KERNELS ON PARENT_SCOPE)
  elseif(NOT TILEWAVE_BUILD_TORCH)
    message(FATAL_ERROR "The kernels cannot be built: ${obstacle}. ${remedy}.")
  elseif(wish MATCHES "^(1|on)$")
    message(FATAL_ERROR "The kernels cannot be built: ${obstacle}. ${remedy}, or set "
                        "TILEWAVE_KERNELS=0 to build the meter alone.")
  else()
    message(WARNING "Building the meter alone, without the kernels: ${obstacle}.")
    set(TILEWAVE_HAS_KERNELS OFF PARENT_SCOPE)
    set(TILEWAVE_OBSTACLE "${obstacle}" PARENT_SCOPE)
    set(TILEWAVE_REMEDY "${remedy}" PARENT_SCOPE)
  endif()
endfunction()

tilewave_choose_kernels()
