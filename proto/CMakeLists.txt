allsum_library(allsum_proto
  SOURCES checksum.cpp chunk.cpp chunk_reader.cpp codec.cpp current_jobs.cpp disagreement.cpp launches.cpp
          ranks.cpp schedule.cpp usage.cpp view.cpp
  LINKS allsum_base)

# xxHash is used as a header, with every function static, so it cannot meet a host program's own copy.
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
target_include_directories(allsum_proto SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_compile_definitions(allsum_proto PRIVATE XXH_INLINE_ALL)
# Every byte passes through the checksum, so it is optimised in every build.
set_source_files_properties(checksum.cpp PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  foreach(instructions avx2 avx512f)
    add_library(allsum_checksum_${instructions} OBJECT checksum_x86.cpp)
    target_include_directories(allsum_checksum_${instructions} SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
    # The longer prefetch is for a worker's input, which comes from memory.
    target_compile_definitions(allsum_checksum_${instructions} PRIVATE XXH_INLINE_ALL XXH_PREFETCH_DIST=2048)
    target_compile_options(allsum_checksum_${instructions} PRIVATE -O3 -m${instructions}
                           # g++ 12 warns about its own AVX-512 header.
                           "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
    target_sources(allsum_proto PRIVATE $<TARGET_OBJECTS:allsum_checksum_${instructions}>)
  endforeach()
endif()
