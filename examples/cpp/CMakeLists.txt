# A project of its own, which finds an installed tilewave:
#
#   cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=PREFIX
#   cmake --build build/example && build/example/tilewave_example
cmake_minimum_required(VERSION 3.25)
project(tilewave_example LANGUAGES CXX)

find_package(tilewave 0.1 REQUIRED)

add_executable(tilewave_example main.cpp)
target_link_libraries(tilewave_example PRIVATE tilewave::core)
