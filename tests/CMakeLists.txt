find_package(Catch2 REQUIRED)

allsum_library(allsum_test_support SOURCES support/main.cpp support/process.cpp support/reducer.cpp LINKS Catch2::Catch2 allsum_net)
target_compile_options(allsum_test_support PRIVATE -O0)
allsum_library(allsum_test_reference SOURCES support/reference.cpp LINKS allsum_proto)

# allsum_test(NAME SOURCES ... [LINKS ...] [LABELS ...]): a Catch2 program, bin/NAME_test, that CTest runs whole.
# Labels: `lab` needs root; `plain` is left out of the sanitizer runs. Exit status 77 means skipped.
function(allsum_test name)
  cmake_parse_arguments(arg "" "" "SOURCES;LINKS;LABELS" ${ARGN})
  allsum_program(${name}_test SOURCES ${arg_SOURCES} LINKS allsum_test_support ${arg_LINKS})
  # Optimising Catch2's macros costs more than these programs take to run.
  target_compile_options(${name}_test PRIVATE -O0)
  add_test(NAME ${name} COMMAND ${name}_test)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77 LABELS "${arg_LABELS}")
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite ${suites})
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
