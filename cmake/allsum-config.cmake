# For find_package(allsum), which gives the target allsum::allsum, and allsum::cuda if that was built.
include(${CMAKE_CURRENT_LIST_DIR}/allsum-targets.cmake)
