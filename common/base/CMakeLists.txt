allsum_library(allsum_base SOURCES text.cpp)
target_compile_definitions(allsum_base PUBLIC ALLSUM_VERSION="${PROJECT_VERSION}")
