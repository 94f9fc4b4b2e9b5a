allsum_test(status SOURCES current_jobs_test.cpp gain_test.cpp job_stats_test.cpp launches_test.cpp
            LINKS allsum_client_core allsum_server_core allsum_status_report)
