allsum_library(allsum_host SOURCES alive_flag.cpp bell.cpp host_id.cpp host_map.cpp run_socket.cpp shared_memory.cpp
               LINKS allsum_net)
