allsum_test(status SOURCES job_stats_test.cpp LINKS allsum_server_core)
