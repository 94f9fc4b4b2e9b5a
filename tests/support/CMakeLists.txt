allsum_library(allsum_test_support UNOPTIMISED SOURCES main.cpp process.cpp raw_connection.cpp reducer.cpp
               LINKS Catch2::Catch2 allsum_channel)
allsum_library(allsum_test_reference SOURCES reference.cpp LINKS allsum_proto)

# `lab delay` compiles its own copy. This one is for the warnings and the linter.
add_executable(delay_line lab/delay_line.c)
# Most of many tests' time goes here, so it is optimised in every build.
set_source_files_properties(reference.cpp PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
