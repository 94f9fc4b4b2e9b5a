allsum_library(allsum_net SOURCES address.cpp fd.cpp socket.cpp thread.cpp LINKS allsum_config Threads::Threads)
