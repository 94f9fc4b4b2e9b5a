// The job that Vertex AI describes to each of its replicas. docs/vertex.md is the guide.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/config/endpoint.hpp"

namespace allsum::config {

struct ClusterSpec {
  enum class Role { kWorker, kReducer, kEvaluator };

  std::string source;             // the variable that it came from
  std::vector<Endpoint> workers;  // the primary first
  std::vector<Endpoint> reducers;
  Role role = Role::kWorker;
  size_t index = 0;  // this replica's place among the workers, or among the reducers
};

// Whether CLUSTER_SPEC or TF_CONFIG is set, even to something invalid.
bool cluster_is_described();

// These throw std::invalid_argument, naming the key at fault.
std::optional<ClusterSpec> cluster_from_environment();
// A TF_CONFIG without its `ps` tasks, for which TensorFlow would wait.
std::string without_reducers(std::string_view tf_config);

// "vertex-" and CLOUD_ML_JOB_ID, or without one the primary's name and a digest of the workers' addresses.
std::string job_name(const ClusterSpec& cluster);
// The token of a pool that was given none, a digest of the job's description. Anyone who can read that
// description can compute it too.
std::string derived_token(const ClusterSpec& cluster);

}  // namespace allsum::config
