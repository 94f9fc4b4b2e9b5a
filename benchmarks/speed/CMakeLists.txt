allsum_program(speed_workload SOURCES workload.cpp LINKS allsum_lab_timing allsum)
