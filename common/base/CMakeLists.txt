find_package(fmt REQUIRED)
find_path(UTFCPP_INCLUDE_DIR utf8.h PATH_SUFFIXES utf8cpp REQUIRED)

allsum_library(allsum_base SOURCES text.cpp)
target_compile_definitions(allsum_base PUBLIC ALLSUM_VERSION="${PROJECT_VERSION}")
# Header-only, since this code is loaded into other people's processes, which may have another libfmt.
target_link_libraries(allsum_base PRIVATE fmt::fmt-header-only)
target_include_directories(allsum_base SYSTEM PRIVATE ${UTFCPP_INCLUDE_DIR})
