# Enables CUDA with the compiler that choose_kernels.cmake chose, and finds its toolkit.

# PyPI's toolkit has its libraries in lib/, where its nvcc does not look, and no libcudart.so.
set(nvcc "${CMAKE_CUDA_COMPILER}")
if(NOT nvcc)
  get_filename_component(nvcc "$ENV{CUDACXX}" PROGRAM)
endif()
get_filename_component(toolkit "${nvcc}/../.." ABSOLUTE)
if(toolkit MATCHES "/nvidia/cu([0-9]+)$")
  set(libraries "${PROJECT_BINARY_DIR}/cuda-libraries")
  file(MAKE_DIRECTORY "${libraries}")
  file(CREATE_LINK "${toolkit}/lib/libcudart.so.${CMAKE_MATCH_1}" "${libraries}/libcudart.so"
       SYMBOLIC)
  list(PREPEND CMAKE_LIBRARY_PATH "${libraries}")
  link_directories("${libraries}" "${toolkit}/lib")
  # For CMake's trial programs. A flag would need quotes, which CMake before 3.27 passes on to nvcc.
  string(JOIN ":" search_path "${libraries}" "${toolkit}/lib" $ENV{LIBRARY_PATH})
  set(ENV{LIBRARY_PATH} "${search_path}")
endif()

# nvcc would take the GCC on PATH, which may be too old where CXX names another. It accepts only a
# program's path, so not CXX="ccache g++". A compiler that the user gave nvcc stays.
find_program(usual_gcc g++ NO_CACHE)
get_filename_component(usual_gcc "${usual_gcc}" REALPATH)
get_filename_component(named_gcc "${CMAKE_CXX_COMPILER}" REALPATH)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT named_gcc STREQUAL usual_gcc
   AND NOT CMAKE_CXX_COMPILER_ARG1 AND NOT CMAKE_CUDA_HOST_COMPILER AND NOT DEFINED ENV{NVCC_CCBIN}
   AND NOT "$ENV{NVCC_PREPEND_FLAGS} $ENV{NVCC_APPEND_FLAGS} $ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}"
           MATCHES "-ccbin|--compiler-bindir")
  set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
endif()

# The kernels choose their architecture, sm_90a, themselves: see src/CMakeLists.txt.
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
find_package(CUDAToolkit 12.8 REQUIRED)
