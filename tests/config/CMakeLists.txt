allsum_test(config SOURCES config_test.cpp LINKS allsum_config)
