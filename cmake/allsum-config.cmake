# For find_package(allsum), which gives the target allsum::allsum.
include(${CMAKE_CURRENT_LIST_DIR}/allsum-targets.cmake)
