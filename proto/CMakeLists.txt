allsum_library(allsum_proto
  SOURCES checksum.cpp chunk.cpp chunk_reader.cpp codec.cpp disagreement.cpp ranks.cpp schedule.cpp view.cpp
  LINKS allsum_base)

# xxHash is used as a header, with every function static, so it cannot meet a host program's own copy.
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
target_include_directories(allsum_proto SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_compile_definitions(allsum_proto PRIVATE XXH_INLINE_ALL)
# Every byte passes through the checksum, so it is optimised in every build.
set_source_files_properties(checksum.cpp PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(allsum_proto PRIVATE checksum_avx2.cpp)
  set_source_files_properties(checksum_avx2.cpp PROPERTIES COMPILE_OPTIONS "-O2;-mavx2" SKIP_PRECOMPILE_HEADERS ON)
endif()
