allsum_test(config SOURCES config_test.cpp job_name_test.cpp settings_test.cpp LINKS allsum_config)
target_compile_definitions(config_test PRIVATE SETTINGS_PAGE="${PROJECT_SOURCE_DIR}/docs/settings.md")
