cmake_minimum_required(VERSION 3.18)
project(jaxspec_cpu LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32 OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|aarch64|arm64")
  message(WARNING "No C++ compiler for x86-64 or AArch64 on Linux or macOS: jaxspec will use its slower portable ops.")
  return()
endif()
enable_language(CXX)
include(CheckCXXCompilerFlag)
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# A multiply-add that the compiler fuses in one loop and not in another would break width invariance.
add_compile_options(-Wall -Wno-psabi -ffp-contract=off -fno-math-errno)

# The ops, with every instruction set and without XLA.
add_library(ops STATIC src/codebooks.cc src/kernels.cc src/packing.cc src/thread_pool.cc src/isa/portable.cc
            src/ops/attention.cc src/ops/delta_rule.cc src/ops/experts.cc src/ops/linear.cc src/ops/sample.cc
            src/ops/sample_steps.cc)
target_link_libraries(ops PUBLIC Threads::Threads)

function(add_instruction_set name source)
  add_library(${name} OBJECT src/isa/${source}.cc)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_compile_definitions(${name} PRIVATE JAXSPEC_ISA=${name})
  target_sources(ops PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  set(AVX2 -mavx2 -mfma -mf16c -mtune=skylake)
  # GCC 12 warns about its own AVX-512 headers.
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -Wno-uninitialized
      $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  add_instruction_set(avx2 x86 ${AVX2})
  add_instruction_set(avx512 x86 ${AVX512})
  add_instruction_set(avx512_vnni x86 ${AVX512} -mavx512vnni)
  check_cxx_compiler_flag(-mavxvnni HAS_AVX_VNNI)
  if(HAS_AVX_VNNI)
    add_instruction_set(avx_vnni x86 ${AVX2} -mavxvnni)
    target_compile_definitions(ops PRIVATE JAXSPEC_HAS_AVX_VNNI)
  endif()
else()
  add_instruction_set(neon neon -march=armv8.2-a+dotprod)
  check_cxx_compiler_flag(-march=armv8.2-a+dotprod+i8mm HAS_I8MM)
  if(HAS_I8MM)
    add_instruction_set(neon_i8mm neon -march=armv8.2-a+dotprod+i8mm)
    target_compile_definitions(ops PRIVATE JAXSPEC_HAS_I8MM)
  endif()
endif()

# A program that drives the ops directly, for checking another processor's kernels under an emulator.
if(JAXSPEC_CHECK_SOURCE)
  add_executable(check ${JAXSPEC_CHECK_SOURCE})
  target_include_directories(check PRIVATE src)
  target_link_libraries(check PRIVATE ops)
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT JAXLIB)
  message(WARNING "jaxlib's FFI headers are not available here: jaxspec will use its slower portable ops.")
  return()
endif()

add_library(jaxspec_cpu MODULE src/exports.cc src/profile.cc src/ffi/cache.cc src/ffi/delta_rule.cc src/ffi/experts.cc
            src/ffi/rowwise.cc src/ffi/short_conv.cc src/ffi/weights.cc)
target_include_directories(jaxspec_cpu SYSTEM PRIVATE ${JAXLIB}/include)
target_link_libraries(jaxspec_cpu PRIVATE ops)
# Outside the package, so that a checkout finds the library that was installed from it.
install(TARGETS jaxspec_cpu LIBRARY DESTINATION jaxspec_native)
