allsum_program(kernels_bench SOURCES kernels_bench.cpp LINKS allsum_reduce)
