# Enables CUDA with the compiler that choose_kernels.cmake chose, and finds its toolkit.

# PyPI's toolkit has its libraries in lib/, where its nvcc does not look, and no libcudart.so.
get_filename_component(toolkit "${CMAKE_CUDA_COMPILER}/../.." ABSOLUTE)
if(toolkit MATCHES "/nvidia/cu([0-9]+)$")
  set(libraries "${PROJECT_BINARY_DIR}/cuda-libraries")
  file(MAKE_DIRECTORY "${libraries}")
  file(CREATE_LINK "${toolkit}/lib/libcudart.so.${CMAKE_MATCH_1}" "${libraries}/libcudart.so"
       SYMBOLIC)
  list(PREPEND CMAKE_LIBRARY_PATH "${libraries}")
  link_directories("${libraries}" "${toolkit}/lib")
  string(APPEND CMAKE_CUDA_FLAGS " \"-L${libraries}\" \"-L${toolkit}/lib\"")
endif()

# The kernels choose their architecture, sm_90a, themselves: see src/CMakeLists.txt.
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
find_package(CUDAToolkit 12.8 REQUIRED)
