allsum_program(troubled-job UNOPTIMISED SOURCES troubled_job.cpp LINKS allsum)
add_dependencies(troubled-job allsum-cli elastic-worker nccl-net-allsum)
