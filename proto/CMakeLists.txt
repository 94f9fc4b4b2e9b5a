allsum_library(allsum_proto SOURCES text.cpp)
target_compile_definitions(allsum_proto PUBLIC ALLSUM_VERSION="${PROJECT_VERSION}")
