allsum_test(proto SOURCES chunks_test.cpp messages_test.cpp schedule_test.cpp LINKS allsum_proto)
