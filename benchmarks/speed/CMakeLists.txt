allsum_program(speed_workload SOURCES workload.cpp LINKS allsum_lab_timing allsum allsum_commands)
allsum_program(wire_workload SOURCES wire_workload.cpp LINKS allsum_lab_timing allsum)
