find_package(Catch2 REQUIRED)
include(Catch)

# Exit status 77 means that a test could not run here. In a strict build that is a failure.
set(test_properties TIMEOUT 600)
if(NOT ALLSUM_STRICT_BUILD)
  list(APPEND test_properties SKIP_RETURN_CODE 77)
endif()
set(test_properties ${test_properties} PARENT_SCOPE)

allsum_precompiled_header(pch_catch HEADERS <tests/support/catch.hpp> OPTIONS -O0)
target_link_libraries(pch_catch PRIVATE Catch2::Catch2)
add_subdirectory(support)

# allsum_test(NAME SOURCES ... LINKS ...): a Catch2 program, bin/NAME_test. Each case is a CTest entry, "NAME:CASE".
function(allsum_test name)
  allsum_program(${name}_test UNOPTIMISED ${ARGN} LINKS allsum_test_support)
  catch_discover_tests(${name}_test TEST_PREFIX ${name}: PROPERTIES ${test_properties})
endfunction()

# allsum_command_test(NAME COMMAND...): any other program as one CTest entry.
function(allsum_command_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES ${test_properties})
endfunction()

# A sanitizer's build has only the suites in which it can find something.
set(suites cli client cuda elastic faults hosts nccl server wires)
if(NOT ALLSUM_SANITIZE STREQUAL "thread")
  list(APPEND suites config fuzz proto reduce sim status)
endif()
if(NOT ALLSUM_SANITIZE)
  list(APPEND suites release)
endif()
foreach(suite ${suites} deploy)
  add_subdirectory(${suite})
endforeach()
include(pytest.cmake)
