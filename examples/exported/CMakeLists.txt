# Builds a program around the kernel that docs/tutorials/tune-a-kernel.md exports:
#
#   cmake -S examples/exported -B build -DMY_GEMM=/path/to/my_gemm && cmake --build build
cmake_minimum_required(VERSION 3.18)
project(call_my_gemm LANGUAGES CXX)
set(MY_GEMM "" CACHE PATH "The folder that Kernel.export wrote")

add_subdirectory(${MY_GEMM} my_gemm)
add_executable(call_my_gemm main.cpp)
target_link_libraries(call_my_gemm PRIVATE my_gemm)
