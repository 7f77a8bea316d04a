cmake_minimum_required(VERSION 3.20)
project(fewbits_checks LANGUAGES CXX)

set(FEWBITS_PYTHON OFF CACHE BOOL "")
add_subdirectory(../.. fewbits)

foreach(check check_gemm check_quant)
  add_executable(${check} ${check}.cpp)
  target_compile_features(${check} PRIVATE cxx_std_17)
  target_compile_options(${check} PRIVATE -O1 -ffp-contract=off -fwrapv -Wall -Wextra -Wno-psabi)
  target_include_directories(${check} PRIVATE ../../cpp)
  target_link_libraries(${check} PRIVATE fewbits_core)
endforeach()
