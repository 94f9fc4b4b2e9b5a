allsum_program(nccl-bench SOURCES bench.cpp LINKS allsum_nccl_driver)
