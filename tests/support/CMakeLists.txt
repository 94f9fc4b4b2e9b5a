allsum_library(allsum_test_support UNOPTIMISED SOURCES main.cpp process.cpp raw_connection.cpp reducer.cpp
               LINKS Catch2::Catch2 allsum_channel)
allsum_library(allsum_test_reference SOURCES reference.cpp LINKS allsum_proto)

# `lab delay` compiles its own copy. This one is for the warnings and the linter.
add_executable(delay_line lab/delay_line.c)
# The reference takes most of many tests' time, and Catch2's runner is slow to compile. Neither is under test.
set_property(SOURCE reference.cpp PROPERTY COMPILE_OPTIONS -O2 -fno-sanitize=all)
set_property(SOURCE main.cpp PROPERTY COMPILE_OPTIONS -fno-sanitize=all)
set_property(SOURCE reference.cpp main.cpp PROPERTY SKIP_PRECOMPILE_HEADERS ON)
