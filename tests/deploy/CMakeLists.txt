allsum_program(troubled-job SOURCES troubled_job.cpp LINKS allsum)
add_dependencies(troubled-job allsum-cli nccl-net-allsum)

function(deploy_test name script label)
  add_test(NAME ${name} COMMAND ${ARGN} python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/${script})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900 SKIP_RETURN_CODE 77 LABELS "${label}"
                       ENVIRONMENT PROGRAMS=${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endfunction()

deploy_test(cluster cluster_test.py "")
deploy_test(pool_status status_test.py "")
deploy_test(monitoring monitoring_test.py plain ${CMAKE_CURRENT_SOURCE_DIR}/with-tools)
deploy_test(deploy_files files_test.py plain ${CMAKE_CURRENT_SOURCE_DIR}/with-tools)
deploy_test(cluster_lab lab_test.py lab)
