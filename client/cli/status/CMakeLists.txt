# A library of its own, so that a fuzz target can link it.
allsum_library(allsum_status_report UNOPTIMISED SOURCES findings.cpp gain.cpp json.cpp summary.cpp text.cpp
               LINKS allsum_net fmt::fmt nlohmann_json::nlohmann_json)
