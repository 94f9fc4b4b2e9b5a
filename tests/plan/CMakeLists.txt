# Debian's packages, such as python3-yaml, are for its own Python.
find_program(ALLSUM_SYSTEM_PYTHON python3 HINTS /usr/bin REQUIRED)
foreach(name plan input load load_lab command_surface)
  add_test(NAME ${name} COMMAND ${ALLSUM_SYSTEM_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/${name}_test.py)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77
                       ENVIRONMENT TESTED_PROGRAMS=${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endforeach()
set_tests_properties(load_lab PROPERTIES LABELS lab)
set_tests_properties(plan command_surface PROPERTIES LABELS plain)
