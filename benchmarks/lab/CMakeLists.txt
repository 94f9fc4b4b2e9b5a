allsum_library(allsum_lab_timing SOURCES timing.cpp LINKS allsum_config)
allsum_program(star_floor SOURCES star_floor.cpp LINKS allsum_lab_timing allsum_net)
# The floor must not lose time to a scalar loop.
set_source_files_properties(star_floor.cpp PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)

# `lab delay` compiles its own copy. This one is for the warnings and the linter.
add_executable(delay_line delay_line.c)
