allsum_library(allsum_lab_timing SOURCES timing.cpp LINKS allsum_config)
allsum_program(star_floor SOURCES star_floor.cpp LINKS allsum_lab_timing allsum_net)
# -O3 vectorises its summing loop, which would otherwise make the baseline too slow.
set_source_files_properties(star_floor.cpp PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)

allsum_program(contender_allsum SOURCES contender_allsum.cpp LINKS allsum_lab_timing allsum)

# compare.py installs these two libraries and builds their contenders. Nothing else needs them.
find_library(GLOO_LIBRARY gloo)
if(GLOO_LIBRARY)
  allsum_program(contender_gloo SOURCES contender_gloo.cpp LINKS allsum_lab_timing ${GLOO_LIBRARY} Threads::Threads)
  set_target_properties(contender_gloo PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

find_package(PkgConfig QUIET)
if(PKG_CONFIG_FOUND)
  pkg_check_modules(OPEN_MPI QUIET IMPORTED_TARGET ompi-c)
endif()
if(OPEN_MPI_FOUND)
  allsum_program(contender_mpi SOURCES contender_mpi.cpp LINKS allsum_lab_timing PkgConfig::OPEN_MPI)
  target_compile_definitions(contender_mpi PRIVATE OMPI_SKIP_MPICXX)
  set_target_properties(contender_mpi PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
