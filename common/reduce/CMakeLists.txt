# Debian's CMake package for xsimd links a library, xtl, that does not exist. The headers are all there is.
find_path(XSIMD_INCLUDE_DIR xsimd/xsimd.hpp REQUIRED)

allsum_library(allsum_reduce SOURCES reduce.cpp scalar.cpp self_check.cpp wire_codec.cpp LINKS allsum_proto)
target_include_directories(allsum_reduce SYSTEM PRIVATE ${XSIMD_INCLUDE_DIR})
set_target_properties(allsum_reduce PROPERTIES UNITY_BUILD OFF)  # each set of kernels uses the same names

if(ALLSUM_SANITIZE)
  target_compile_definitions(allsum_reduce PRIVATE ALLSUM_SANITIZED)
  target_compile_options(allsum_reduce PRIVATE $<$<STREQUAL:${ALLSUM_SANITIZE},address>:-fsanitize=alignment>)
  set(optimisation -Og)
else()
  set(optimisation -O2)
endif()

# No function compiled with these flags may share its name with one elsewhere, or the linker could pick it for
# a processor that lacks them. So each file gets its own name for xsimd's namespace, and is optimised even in a
# debug build so that the standard library's helpers are inlined. A test checks the objects' symbols.
function(add_instruction_set name)
  target_sources(allsum_reduce PRIVATE ${name}.cpp)
  set_property(SOURCE ${name}.cpp PROPERTY COMPILE_DEFINITIONS xsimd=xsimd_${name})
  set_property(SOURCE ${name}.cpp PROPERTY SKIP_PRECOMPILE_HEADERS ON)
  set_property(SOURCE ${name}.cpp PROPERTY COMPILE_OPTIONS ${optimisation} ${ARGN})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_instruction_set(sse2)
  add_instruction_set(avx2 -mavx2 -mf16c)
  # g++ 12 warns about its own AVX-512 header.
  add_instruction_set(avx512 -mavx512f -mavx512cd -mavx512dq -mavx512bw -mavx512vl
                      "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized>" "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_instruction_set(neon)
endif()
