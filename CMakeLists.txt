cmake_minimum_required(VERSION 3.18)
project(sparselayers LANGUAGES CXX)

option(SL_SELF_TEST "Also build the stand-alone checks of the kernels" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -ffp-contract=fast)

add_library(drivers OBJECT
  csrc/api.cpp csrc/convolution.cpp csrc/lookup.cpp csrc/machine.cpp csrc/pattern.cpp csrc/plan.cpp
  csrc/bfloat16.cpp csrc/pairing.cpp csrc/rowwise.cpp csrc/stencil.cpp csrc/tiled.cpp)
set(parts drivers)

# One source, built for each instruction set. csrc/machine.cpp picks among them at run time.
function(add_instruction_set name)
  add_library(${name} OBJECT csrc/simd/table.cpp)
  target_compile_definitions(${name} PRIVATE SL_ISA=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  set(parts ${parts} ${name} PARENT_SCOPE)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  # Skylake's microcode runs a loop at half speed if its jump touches a 32-byte boundary.
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mbranches-within-32B-boundaries COMPILER_ALIGNS_JUMPS)
  check_cxx_compiler_flag(-Wa,-mbranches-within-32B-boundaries ASSEMBLER_ALIGNS_JUMPS)
  if(COMPILER_ALIGNS_JUMPS)
    add_compile_options(-mbranches-within-32B-boundaries)
  elseif(ASSEMBLER_ALIGNS_JUMPS)
    add_compile_options(-Wa,-mbranches-within-32B-boundaries)
  endif()
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(baseline)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_instruction_set(neon)
else()
  add_instruction_set(baseline)
endif()

include(csrc/int8/build.cmake)

add_library(sparselayers_kernels MODULE)
target_link_libraries(sparselayers_kernels PRIVATE ${parts})
set_target_properties(sparselayers_kernels PROPERTIES PREFIX "lib" SUFFIX ".so")
install(TARGETS sparselayers_kernels LIBRARY DESTINATION sparselayers/ops/backends/native)

if(SL_SELF_TEST)
  find_package(Threads REQUIRED)
  add_executable(self_test tests/ops/native/self_test.cpp)
  target_link_libraries(self_test PRIVATE ${parts} Threads::Threads)
  add_executable(int8_test tests/ops/native/int8_test.cpp)
  target_link_libraries(int8_test PRIVATE ${parts} Threads::Threads)
  add_executable(limit_test tests/ops/native/limit_test.cpp)
  target_link_libraries(limit_test PRIVATE ${parts})
endif()
