if(ALLSUM_SANITIZE)
  return()
endif()

add_test(NAME python COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run ${PROJECT_BINARY_DIR})
# The first run installs torch.
set_tests_properties(python PROPERTIES TIMEOUT 1800 LABELS plain)
