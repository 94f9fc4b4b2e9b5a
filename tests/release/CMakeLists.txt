# What users of a release rely on. Once a release has shipped with a case, that case never changes.
if(ALLSUM_SANITIZE)
  return()
endif()

add_library(released_api OBJECT released_api.c)
target_link_libraries(released_api PRIVATE allsum)

allsum_test(release_messages SOURCES messages_test.cpp LINKS allsum_proto)

foreach(name wire surface docs)
  add_test(NAME release_${name} COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/${name}_test.py ${PROJECT_BINARY_DIR})
  set_tests_properties(release_${name} PROPERTIES TIMEOUT 600 LABELS plain)
endforeach()
