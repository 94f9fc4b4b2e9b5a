allsum_test(proto SOURCES frames_test.cpp schedule_test.cpp LINKS allsum_proto)
