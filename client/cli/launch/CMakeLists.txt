allsum_library(allsum_launch UNOPTIMISED
  SOURCES children.cpp colocate.cpp launch.cpp nccl.cpp replica.cpp run.cpp supervisor.cpp job_outcome.cpp
  LINKS allsum allsum_channel allsum_cluster allsum_commands allsum_host allsum_status_report ${CMAKE_DL_LIBS})
