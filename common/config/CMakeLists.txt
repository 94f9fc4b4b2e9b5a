allsum_library(allsum_config SOURCES endpoint.cpp environment.cpp job_name.cpp launcher.cpp machine.cpp
               own_reducer.cpp per_process.cpp settings.cpp values.cpp LINKS allsum_proto Threads::Threads)

# A library of its own, so that the libraries loaded into users' processes need no JSON.
find_package(nlohmann_json 3 REQUIRED)
allsum_library(allsum_cluster UNOPTIMISED SOURCES cluster_spec.cpp json_log.cpp LINKS allsum_config)
target_link_libraries(allsum_cluster PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto)
