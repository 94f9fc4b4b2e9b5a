allsum_library(allsum_test_support UNOPTIMISED SOURCES main.cpp process.cpp reducer.cpp LINKS Catch2::Catch2 allsum_net)
allsum_library(allsum_test_reference SOURCES reference.cpp LINKS allsum_proto)
