allsum_library(allsum_config SOURCES endpoint.cpp environment.cpp launcher.cpp machine.cpp values.cpp LINKS allsum_proto)
