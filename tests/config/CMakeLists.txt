allsum_test(config SOURCES config_test.cpp job_name_test.cpp LINKS allsum_config)
