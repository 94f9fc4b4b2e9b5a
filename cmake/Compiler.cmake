# Flags for every target. Nothing here may depend on the build host's processor or loosen the arithmetic.
set(ALLSUM_SANITIZE "" CACHE STRING "Sanitizers to build with: address (includes undefined) or thread")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# With these settings ccache accepts precompiled headers, and one checkout's objects serve another.
find_program(CCACHE ccache)
if(CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1 CCACHE_DEPEND=1 CCACHE_INODECACHE=1
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${CCACHE})
endif()

# Programs get -fPIC too, so that they can share the libraries' precompiled headers.
add_compile_options(-fPIC -Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffp-contract=off)
# When it optimises, GCC 12 sees overflows in std::string's own code that cannot happen.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options(-Wno-array-bounds -Wno-restrict -Wno-stringop-overread)
endif()
if(ALLSUM_STRICT_BUILD)
  add_compile_options(-Werror)
endif()

if(ALLSUM_SANITIZE STREQUAL "address")
  # The checks of each use of a pointer double the time to compile. ASan sees a null one, and the kernels check alignment.
  add_compile_options(-fsanitize=address,undefined -fno-sanitize=null,alignment,vptr -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -g1)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
elseif(ALLSUM_SANITIZE STREQUAL "thread")
  add_compile_options(-fsanitize=thread -g1 $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  add_link_options(-fsanitize=thread)
elseif(ALLSUM_SANITIZE)
  message(FATAL_ERROR "ALLSUM_SANITIZE is '${ALLSUM_SANITIZE}'; it takes address or thread")
endif()
