allsum_library(allsum_proto SOURCES blocks.cpp chunk.cpp chunk_reader.cpp codec.cpp schedule.cpp snapshot.cpp text.cpp)
target_compile_definitions(allsum_proto PUBLIC ALLSUM_VERSION="${PROJECT_VERSION}")
