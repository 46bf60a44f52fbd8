cmake_minimum_required(VERSION 3.21)
if(SL_ZIG_TARGET)
  include(cmake/zig.cmake)
endif()
project(sparselayers LANGUAGES CXX)

# MSVC has no vector types. GCC for Windows spills AVX registers to places that it fails to align.
if(MSVC OR (WIN32 AND NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang"))
  message(FATAL_ERROR "On Windows the kernels need clang++, got ${CMAKE_CXX_COMPILER}. "
                      "`pip install .` fetches one by itself.")
endif()

option(SL_SELF_TEST "Also build the stand-alone checks of the kernels" OFF)
option(SL_VNNI_AS_AVX512 "Encode the AVX-VNNI kernels so that AVX-512 VNNI can test them" OFF)
set(SL_UNSANITIZED "" CACHE STRING "With SL_SELF_TEST, instruction sets to build without sanitizers")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -ffp-contract=fast -fno-math-errno)
if(SL_VNNI_AS_AVX512)
  add_compile_definitions(SL_VNNI_AS_AVX512)
endif()

# The compiler is asked, since the machine's name misleads under Rosetta and in a 32-bit system.
include(CheckCXXCompilerFlag)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" FOR_X86_64)
check_cxx_symbol_exists(__aarch64__ "" FOR_ARM64)

add_library(drivers OBJECT
  csrc/api.cpp csrc/convolution.cpp csrc/lookup.cpp csrc/machine.cpp csrc/pattern.cpp csrc/plan.cpp
  csrc/bfloat16.cpp csrc/pairing.cpp csrc/rowwise.cpp csrc/stencil.cpp csrc/tiled.cpp
  csrc/caches.cpp csrc/features.cpp csrc/heads/api.cpp
  csrc/int8/api.cpp csrc/int8/product.cpp csrc/int8/quantize.cpp
  csrc/fused/api.cpp csrc/fused/matrix.cpp csrc/fused/program.cpp csrc/fused/schedule.cpp
  csrc/fused/steps.cpp)
target_compile_definitions(drivers PRIVATE SL_EXPORTS)
set(parts drivers)

# A family of kernels is one source, which is built into a table for each instruction set. The
# remaining arguments are compiler flags. csrc/machine.cpp picks among the tables at run time.
set(floats_source csrc/simd/table.cpp)
set(heads_source csrc/heads/table.cpp)
set(int8_source csrc/int8/simd/table.cpp)
set(fused_source csrc/fused/simd/table.cpp)
function(add_kernel_table family instruction_set)
  set(table ${family}_${instruction_set})
  add_library(${table} OBJECT ${${family}_source})
  target_compile_definitions(${table} PRIVATE SL_ISA=${instruction_set})
  target_compile_options(${table} PRIVATE ${ARGN})
  set(parts ${parts} ${table} PARENT_SCOPE)
endfunction()

if(FOR_X86_64)
  # Skylake's microcode runs a loop at half speed if its jump touches a 32-byte boundary.
  check_cxx_compiler_flag(-mbranches-within-32B-boundaries COMPILER_ALIGNS_JUMPS)
  check_cxx_compiler_flag(-Wa,-mbranches-within-32B-boundaries ASSEMBLER_ALIGNS_JUMPS)
  if(COMPILER_ALIGNS_JUMPS)
    add_compile_options(-mbranches-within-32B-boundaries)
  elseif(ASSEMBLER_ALIGNS_JUMPS)
    add_compile_options(-Wa,-mbranches-within-32B-boundaries)
  endif()
  set(with_avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  if(SL_ZIG_TARGET)
    list(APPEND with_avx512 -mevex512)  # zig turns off whatever is not named
  endif()
  set(with_avx2 -mavx2 -mfma -mbmi -mpopcnt)
  set(with_vnni ${with_avx2} ${with_avx512} -mavx512vnni)
  add_kernel_table(floats avx512 ${with_avx512} -mfma)
  add_kernel_table(floats avx2 -mavx2 -mfma)
  add_kernel_table(floats baseline)
  add_kernel_table(heads avx512 ${with_avx512} -mfma)
  add_kernel_table(heads avx2 -mavx2 -mfma)
  add_kernel_table(int8 avx512vbmi2 ${with_vnni} -mavx512vbmi2)
  add_kernel_table(int8 avx512vnni ${with_vnni})
  add_kernel_table(int8 avx2vnni ${with_avx2} -DSL_AVX_VNNI)
  add_kernel_table(int8 avx2 ${with_avx2})
  add_kernel_table(fused avx512vnni ${with_avx512} -mfma -mavx512vnni)
  add_kernel_table(fused avx512 ${with_avx512} -mfma)
  add_kernel_table(fused avx2vnni -mavx2 -mfma -DSL_AVX_VNNI)
  add_kernel_table(fused avx2 -mavx2 -mfma)
elseif(FOR_ARM64)
  if(NOT APPLE)  # every Mac has the dot product, and its compiler knows
    set(with_dot_product -march=armv8.2-a+dotprod)
  endif()
  add_kernel_table(floats neon)
  add_kernel_table(int8 neondot ${with_dot_product})
  add_kernel_table(fused neondot ${with_dot_product})
else()
  add_kernel_table(floats baseline)
endif()
add_kernel_table(heads baseline)
add_kernel_table(int8 baseline)
add_kernel_table(fused baseline)

add_library(sparselayers_kernels SHARED)
target_link_libraries(sparselayers_kernels PRIVATE ${parts})
set_target_properties(sparselayers_kernels PROPERTIES PREFIX "lib")
set(home sparselayers/ops/backends/native)
install(TARGETS sparselayers_kernels LIBRARY DESTINATION ${home} RUNTIME DESTINATION ${home})

# They link the library itself, so they also check what it exports.
if(SL_SELF_TEST)
  find_package(Threads REQUIRED)
  foreach(part ${parts})
    if(SL_UNSANITIZED AND part MATCHES "${SL_UNSANITIZED}")
      target_compile_options(${part} PRIVATE -fno-sanitize=all)
    endif()
  endforeach()
  set(programs self_test int8_test fused_test)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    list(APPEND programs limit_test)
  endif()
  foreach(program ${programs})
    add_executable(${program} tests/ops/native/${program}.cpp)
    target_link_libraries(${program} PRIVATE sparselayers_kernels Threads::Threads)
  endforeach()
  # This one replaces the kernels by counters, so it needs the parts themselves.
  add_executable(sharing_test tests/ops/native/sharing_test.cpp)
  target_compile_definitions(sharing_test PRIVATE SL_EXPORTS)
  target_link_libraries(sharing_test PRIVATE ${parts} Threads::Threads)
endif()
