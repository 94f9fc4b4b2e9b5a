allsum_library(allsum_reduce SOURCES reduce.cpp scalar.cpp LINKS allsum_proto)
