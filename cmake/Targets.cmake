# The build tree has the same bin/ and lib/ as an install, so programs find each other the same way in both.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
file(RELATIVE_PATH lib_from_bin ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set(CMAKE_INSTALL_RPATH "$ORIGIN;$ORIGIN/${lib_from_bin}")

# Includes start at the source root. tests/release checks which folder may include which.
include_directories(${PROJECT_SOURCE_DIR})

# Parsing the standard library's headers takes longer than compiling most of our files, so it is done once.
# A precompiled header serves only files with its own flags, so each optimisation level has one.
set(standard_headers
  <algorithm> <array> <atomic> <chrono> <cmath> <condition_variable> <cstring> <deque> <filesystem> <fstream>
  <functional> <future> <map> <memory> <mutex> <optional> <span> <sstream> <string> <thread> <variant> <vector>)
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/empty.cpp CONTENT "")
function(allsum_precompiled_header name)
  cmake_parse_arguments(arg "" "" "HEADERS;OPTIONS" ${ARGN})
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/empty.cpp)
  target_precompile_headers(${name} PRIVATE ${standard_headers} ${arg_HEADERS})
  target_compile_options(${name} PRIVATE ${arg_OPTIONS})
endfunction()
allsum_precompiled_header(pch_optimised)
allsum_precompiled_header(pch_unoptimised OPTIONS -O0)

# The options that every kind of target below takes: SOURCES, LINKS, and UNOPTIMISED for code that runs once, or
# only in tests, where optimising would take longer than running it.
macro(allsum_target_options name link_scope)
  cmake_parse_arguments(arg "UNOPTIMISED" "" "SOURCES;LINKS;EXPORTS" ${ARGN})
  target_sources(${name} PRIVATE ${arg_SOURCES})
  target_link_libraries(${name} ${link_scope} ${arg_LINKS})
  if(arg_UNOPTIMISED)
    target_compile_options(${name} PRIVATE -O0)
  endif()
  if(allsum_test_support IN_LIST arg_LINKS)
    target_precompile_headers(${name} REUSE_FROM pch_catch)
  elseif(arg_UNOPTIMISED)
    target_precompile_headers(${name} REUSE_FROM pch_unoptimised)
  else()
    target_precompile_headers(${name} REUSE_FROM pch_optimised)
  endif()
endmacro()

# An internal static library.
function(allsum_library name)
  add_library(${name} STATIC)
  allsum_target_options(${name} PUBLIC ${ARGN})
endfunction()

function(allsum_program name)
  add_executable(${name})
  allsum_target_options(${name} PRIVATE ${ARGN})
endfunction()

# A shared library for other people's processes. It exports only what the patterns after EXPORTS name, and stays
# loaded because its threads and hooks outlive dlclose.
function(allsum_shared_library name)
  add_library(${name} SHARED)
  allsum_target_options(${name} PRIVATE ${ARGN})
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${name}.map)
  file(CONFIGURE OUTPUT ${script} CONTENT "{ global: ${arg_EXPORTS}; local: *; };\n")
  target_link_options(${name} PRIVATE LINKER:--version-script=${script} LINKER:-z,nodelete LINKER:--no-undefined)
  set_property(TARGET ${name} APPEND PROPERTY LINK_DEPENDS ${script})
endfunction()
