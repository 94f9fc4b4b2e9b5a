# Each test_NAME.py is the CTest entry "pytest: NAME". The files of tests/python share the entry "pytest: torch",
# since importing torch is slow. Labels: `lab` needs root, and `torch` installs PyTorch the first time.
set(pytest_options --quiet --build=${PROJECT_BINARY_DIR})
if(ALLSUM_STRICT_BUILD)
  list(APPEND pytest_options --no-skips)
endif()

function(allsum_pytest name environment)
  allsum_command_test("pytest: ${name}" ${PROJECT_SOURCE_DIR}/scripts/python-env ${environment}
                      pytest ${pytest_options} ${ARGN})
endfunction()

# The files in which each sanitizer can find something that the C++ tests cannot.
set(sanitized_address bench cluster input status)
set(sanitized_thread cluster)

file(GLOB_RECURSE files CONFIGURE_DEPENDS test_*.py)
list(FILTER files EXCLUDE REGEX "/tests/(python|torch_suite)/[^/]*$")
if(NOT CMAKE_BUILD_TYPE STREQUAL "Release")
  list(FILTER files EXCLUDE REGEX test_gpu_check)  # other builds are too large to pack
endif()
foreach(file ${files})
  string(REGEX REPLACE ".*/test_(.*)\\.py$" "\\1" name ${file})
  if(ALLSUM_SANITIZE AND NOT name IN_LIST sanitized_${ALLSUM_SANITIZE})
    continue()
  endif()
  allsum_pytest(${name} tools ${file})
  if(name MATCHES "_lab$")
    set_tests_properties("pytest: ${name}" PROPERTIES LABELS lab)
  endif()
endforeach()

if(NOT ALLSUM_SANITIZE)
  set_property(TEST "pytest: slurm_lab" APPEND PROPERTY LABELS torch)
  allsum_pytest(torch torch ${CMAKE_CURRENT_SOURCE_DIR}/python)
  allsum_pytest(torch_suite torch ${CMAKE_CURRENT_SOURCE_DIR}/torch_suite)

  # A quick part of tests/python on the oldest torch that the package serves.
  set(quick test_behaviour.py test_collectives.py test_ddp.py test_fallbacks.py test_lazy_gloo.py test_work.py
            test_error_feedback.py::test_no_sync_unused_parameters_and_join test_sharding.py::test_fsdp2
            test_torchft.py::test_a_failure_or_an_abort_is_told_until_the_next_quorum)
  list(TRANSFORM quick PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/python/)
  # These need a later torch, and say why.
  allsum_pytest(oldest_torch torch ${quick} -k "not (zero_overlapped or tools_see or flight_recorder)")
  set_tests_properties("pytest: oldest_torch" PROPERTIES ENVIRONMENT TORCH_VERSION=2.8.0)

  set_tests_properties("pytest: torch" "pytest: torch_suite" "pytest: oldest_torch"
                       PROPERTIES LABELS torch TIMEOUT 1800 COST 1000)
endif()
