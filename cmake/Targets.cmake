# The build tree has the same bin/ and lib/ as an install, so programs find each other the same way in both.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
file(RELATIVE_PATH lib_from_bin ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set(CMAKE_INSTALL_RPATH "$ORIGIN;$ORIGIN/${lib_from_bin}")

# The source root is on nobody's include path. Each layer is reached through a folder that holds a link
# to it alone, so a file can include only the layers that its target links.
foreach(layer proto common server client tests benchmarks)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/layers/${layer}-root)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${layer} ${PROJECT_BINARY_DIR}/layers/${layer}-root/${layer} SYMBOLIC)
endforeach()

# Lets TARGET include from the layer whose folder defines it.
function(allsum_use_own_layer target scope)
  file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
  string(REGEX MATCH "^[^/]+" layer ${folder})
  target_include_directories(${target} ${scope} ${PROJECT_BINARY_DIR}/layers/${layer}-root)
endfunction()

# allsum_library(NAME SOURCES ... [LINKS ...]): an internal static library.
function(allsum_library name)
  cmake_parse_arguments(arg "" "" "SOURCES;LINKS" ${ARGN})
  add_library(${name} STATIC ${arg_SOURCES})
  target_link_libraries(${name} PUBLIC ${arg_LINKS})
  allsum_use_own_layer(${name} PUBLIC)
endfunction()

# allsum_program(NAME SOURCES ... [LINKS ...])
function(allsum_program name)
  cmake_parse_arguments(arg "" "" "SOURCES;LINKS" ${ARGN})
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LINKS})
  allsum_use_own_layer(${name} PRIVATE)
endfunction()

# allsum_guest_library(NAME EXPORTS pattern... SOURCES ... [LINKS ...]): a shared library for other people's
# processes. It exports only what the patterns name, and stays loaded because its threads and hooks outlive dlclose.
function(allsum_guest_library name)
  cmake_parse_arguments(arg "" "" "EXPORTS;SOURCES;LINKS" ${ARGN})
  add_library(${name} SHARED ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LINKS})
  allsum_use_own_layer(${name} PRIVATE)
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${name}.map)
  file(CONFIGURE OUTPUT ${script} CONTENT "{ global: ${arg_EXPORTS}; local: *; };\n")
  target_link_options(${name} PRIVATE LINKER:--version-script=${script} LINKER:-z,nodelete LINKER:--no-undefined)
  set_property(TARGET ${name} APPEND PROPERTY LINK_DEPENDS ${script})
endfunction()
