cmake_minimum_required(VERSION 3.20)
project(fewbits LANGUAGES CXX)

# GCC 9 does not know AVX-512's bfloat16 instructions, and Clang 15 cannot capture a structured
# binding.
set(oldest_GNU 10)
set(oldest_Clang 16)
set(oldest ${oldest_${CMAKE_CXX_COMPILER_ID}})
set(compiler "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
set(advice "GCC ${oldest_GNU} or later, or Clang ${oldest_Clang} or later: name one in the variable CXX")
if(NOT oldest)
  message(WARNING "${compiler} is untested. If the build fails, use ${advice}.")
elseif(CMAKE_CXX_COMPILER_VERSION VERSION_LESS oldest)
  message(FATAL_ERROR "${compiler} cannot build fewbits. It needs ${advice}.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
option(FEWBITS_PYTHON "Build the Python module" ON)
option(FEWBITS_SANITIZE "Build with AddressSanitizer and UBSan, for .ci/sanitize" OFF)
if(FEWBITS_SANITIZE)
  # In the unrolled kernels, inline checks and those left out here multiply the time to compile.
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1 --param=asan-instrumentation-with-call-threshold=0")
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all
                      -fno-sanitize=null,object-size,pointer-overflow,vptr
                      -fno-sanitize-address-use-after-scope)
  add_link_options(-fsanitize=address,undefined)
endif()

# Every back end must give the same bits, so no multiply and add is fused unless the source says so.
add_compile_options(-ffp-contract=off -fno-math-errno -fno-trapping-math -fwrapv -Wall -Wextra -Wno-psabi)
include_directories(cpp)
find_package(Threads REQUIRED)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS cpp/*.cpp)
set(binding_sources ${core_sources})
list(FILTER binding_sources INCLUDE REGEX "/cpp/bindings/[^/]*$")
foreach(kind isa dot tiles)
  set(${kind}_sources ${core_sources})
  list(FILTER ${kind}_sources INCLUDE REGEX "\\.${kind}\\.cpp$")
endforeach()
list(REMOVE_ITEM core_sources ${binding_sources} ${isa_sources} ${dot_sources} ${tiles_sources})

add_library(fewbits_core STATIC ${core_sources})
target_link_libraries(fewbits_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# Builds SOURCES for one instruction set of cpp/runtime/cpu.h. NEEDS is its flag in /proc/cpuinfo.
function(add_instruction_set name)
  cmake_parse_arguments(set "" NEEDS "SOURCES;OPTIONS" ${ARGN})
  add_library(fewbits_${name} OBJECT ${set_SOURCES})
  target_compile_definitions(fewbits_${name} PRIVATE FEWBITS_ISA=${name})
  target_compile_options(fewbits_${name} PRIVATE ${set_OPTIONS})
  if(FEWBITS_SANITIZE AND set_NEEDS)
    # The check of alignment makes the wide loops seven times as slow to compile, so only the
    # baseline keeps it. What cannot run here needs no checks at all.
    file(STRINGS /proc/cpuinfo runs_here REGEX ${set_NEEDS})
    target_compile_options(fewbits_${name} PRIVATE -fno-sanitize=alignment)
    if(NOT runs_here)
      target_compile_options(fewbits_${name} PRIVATE -fno-sanitize=all)
    endif()
  endif()
  target_sources(fewbits_core PRIVATE $<TARGET_OBJECTS:fewbits_${name}>)
endfunction()

set(vector_sources ${isa_sources} ${dot_sources})
add_instruction_set(baseline SOURCES ${vector_sources})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512bw ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 NEEDS avx2 SOURCES ${vector_sources} OPTIONS ${avx2})
  add_instruction_set(avx512bw NEEDS avx512bw SOURCES ${vector_sources} OPTIONS ${avx512bw})
  add_instruction_set(avx512 NEEDS avx512_vnni SOURCES ${dot_sources}
                      OPTIONS ${avx512bw} -mavx512vnni)
  add_instruction_set(amx_model NEEDS avx2 SOURCES ${dot_sources} ${tiles_sources}
                      OPTIONS ${avx2} -DFEWBITS_AMX_MODEL)
  # GCC 10 knows neither of these sets, and we know how to ask only Linux for the tile registers.
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag("-mavxvnni -mamx-int8" knows_amx)
  if(knows_amx AND CMAKE_SYSTEM_NAME STREQUAL Linux)
    target_compile_definitions(fewbits_core PRIVATE FEWBITS_HAS_AMX)
    add_instruction_set(avxvnni NEEDS avx_vnni SOURCES ${dot_sources} OPTIONS ${avx2} -mavxvnni)
    add_instruction_set(amx NEEDS amx_int8 SOURCES ${tiles_sources}
                        OPTIONS ${avx512bw} -mamx-tile -mamx-int8 -mamx-bf16)
  endif()
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT FEWBITS_SANITIZE)
    # These loops are long chains, and run a tenth faster on Zen 3 once GCC interleaves them.
    set(is_avx2 "$<STREQUAL:$<TARGET_PROPERTY:NAME>,fewbits_avx2>")
    set_source_files_properties(cpp/quant/cpu/stages.isa.cpp PROPERTIES COMPILE_OPTIONS
                                "$<${is_avx2}:-fschedule-insns;-fsched-pressure>")
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon NEEDS asimddp SOURCES ${vector_sources} OPTIONS -march=armv8.2-a+dotprod)
endif()

if(FEWBITS_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_native NO_EXTRAS ${binding_sources})
  target_link_libraries(_native PRIVATE fewbits_core)
  # Binding code is most of the build time and none of the arithmetic.
  target_compile_options(_native PRIVATE -O1)
  target_precompile_headers(_native PRIVATE <pybind11/pybind11.h> <pybind11/stl.h>)
  install(TARGETS _native DESTINATION fewbits)
  # NVRTC compiles the GPU kernels from these at run time.
  install(DIRECTORY cpp/ DESTINATION fewbits/include FILES_MATCHING PATTERN "*.h" PATTERN "*.cuh"
          PATTERN bindings EXCLUDE PATTERN cpu EXCLUDE)
endif()
