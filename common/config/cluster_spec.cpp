#include "common/config/cluster_spec.hpp"

#include <openssl/sha.h>

#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <stdexcept>

#include "common/base/text.hpp"
#include "common/config/environment.hpp"
#include "common/config/job_name.hpp"
#include "common/config/values.hpp"

namespace allsum::config {
namespace {

using nlohmann::json;

constexpr uint16_t kVertexPort = 2222;

// Vertex AI's worker pools, by position.
enum WorkerPool : size_t { kPrimary, kWorkers, kReducers, kEvaluators, kPools };

// TF_CONFIG has TensorFlow's names, and CLUSTER_SPEC may have them too.
std::optional<WorkerPool> pool_named(std::string_view name) {
  if (name == "workerpool0" || name == "chief" || name == "master") return kPrimary;
  if (name == "workerpool1" || name == "worker") return kWorkers;
  if (name == "workerpool2" || name == "ps") return kReducers;
  if (name == "workerpool3" || name == "evaluator") return kEvaluators;
  return std::nullopt;
}

// A JSON value with its path, which error messages show.
struct JsonField {
  const json& value;
  std::string variable;
  std::string path;

  std::string name() const { return path.empty() ? variable : cat(path, " in ", variable); }

  void expect(bool holds, std::string_view expected) const {
    if (holds) return;
    const std::string shown = value.is_primitive() ? value.dump() : value.is_array() ? "a list" : "an object";
    throw std::invalid_argument(
        cat(name(), " is ", printable(shown.substr(0, 200)), "; expected ", expected));
  }

  JsonField operator[](const std::string& key) const {
    expect(value.is_object(), "an object");
    const std::string inner = path.empty() ? key : cat(path, ".", key);
    if (!value.contains(key)) throw std::invalid_argument(cat(variable, " has no key ", inner));
    return {value.at(key), variable, inner};
  }
};

json parse(const std::string& variable, std::string_view text) {
  // The depth is limited because json::dump recurses, and could overflow the stack.
  const auto limit_depth = [&variable](int depth, json::parse_event_t, const json&) {
    if (depth > 100) throw std::invalid_argument(variable + " is nested more than 100 deep");
    return true;
  };
  try {
    return json::parse(text, limit_depth);
  } catch (const json::exception& error) {
    const std::string_view what = error.what();  // starts with the library's own code in brackets
    throw std::invalid_argument(
        cat(variable, " is not JSON: ", printable(what.substr(what.find(' ') + 1, 300))));
  }
}

void read_hosts(const JsonField& list, std::vector<Endpoint>& hosts) {
  list.expect(list.value.is_array() || list.value.is_null(), "a list of HOST:PORT");
  for (size_t i = 0; i < list.value.size(); ++i) {
    const JsonField entry{list.value[i], list.variable, cat(list.path, "[", i, "]")};
    entry.expect(entry.value.is_string(), "HOST:PORT");
    hosts.push_back(parse_endpoint(entry.name(), entry.value.get_ref<const std::string&>(), kVertexPort));
    entry.expect(hosts.back().port != 0, "a port from 1 to 65535");
  }
}

std::array<std::vector<Endpoint>, kPools> read_pools(const JsonField& cluster) {
  cluster.expect(cluster.value.is_object(), "an object");
  std::array<std::vector<Endpoint>, kPools> pools;
  for (const auto& item : cluster.value.items()) {
    const auto pool = pool_named(item.key());
    if (!pool) continue;
    const JsonField list = cluster[item.key()];
    if (!pools[*pool].empty() && !list.value.empty())
      throw std::invalid_argument(cat(list.name(), " is a second list for worker pool ", size_t{*pool}));
    read_hosts(list, pools[*pool]);
    const std::vector<Endpoint>& hosts = pools[*pool];
    if (std::set(hosts.begin(), hosts.end()).size() < hosts.size())
      throw std::invalid_argument(cat(list.name(), " lists a replica twice"));
    if (*pool == kReducers && hosts.size() > proto::kMaxReducers)
      throw std::invalid_argument(cat(list.name(), " has more than ", proto::kMaxReducers, " reducers"));
  }
  if (pools[kPrimary].empty() && pools[kWorkers].empty())
    throw std::invalid_argument(cat(cluster.name(), " has no worker under workerpool0, chief or worker"));
  return pools;
}

ClusterSpec read_cluster(const JsonField& spec) {
  const auto pools = read_pools(spec["cluster"]);
  ClusterSpec cluster{.source = spec.variable, .workers = pools[kPrimary], .reducers = pools[kReducers]};
  cluster.workers.insert(cluster.workers.end(), pools[kWorkers].begin(), pools[kWorkers].end());

  const JsonField type = spec["task"]["type"];
  const auto pool =
      type.value.is_string() ? pool_named(type.value.get_ref<const std::string&>()) : std::nullopt;
  type.expect(pool.has_value(), "workerpool0 to workerpool3, chief, master, worker, ps or evaluator");
  if (*pool == kEvaluators) {  // TF_CONFIG does not list evaluators under `cluster`
    cluster.role = ClusterSpec::Role::kEvaluator;
    return cluster;
  }
  type.expect(!pools[*pool].empty(), "a pool that has replicas under cluster");

  const JsonField index = spec["task"]["index"];
  index.expect(index.value.is_number() || index.value.is_string(), "a whole number");
  cluster.index = parse_integer(index.name(),
                                index.value.is_string() ? index.value.get<std::string>() : index.value.dump(),
                                0, static_cast<int64_t>(pools[*pool].size()) - 1);
  if (*pool == kWorkers) cluster.index += pools[kPrimary].size();
  if (*pool == kReducers) cluster.role = ClusterSpec::Role::kReducer;
  return cluster;
}

}  // namespace

bool cluster_is_described() { return variable("CLUSTER_SPEC") || variable("TF_CONFIG"); }

std::optional<ClusterSpec> cluster_from_environment() {
  if (const auto text = variable("CLUSTER_SPEC"))
    return read_cluster({parse("CLUSTER_SPEC", *text), "CLUSTER_SPEC"});
  const json spec = parse("TF_CONFIG", variable("TF_CONFIG").value_or("{}"));
  if (spec.is_object() && spec.empty()) return std::nullopt;  // TensorFlow's way to say that there is none
  return read_cluster({spec, "TF_CONFIG"});
}

std::string without_reducers(std::string_view tf_config) {
  json spec = parse("TF_CONFIG", tf_config);
  if (spec.contains("cluster") && spec["cluster"].is_object()) spec["cluster"].erase("ps");
  return spec.dump();
}

std::string job_name(const ClusterSpec& cluster) {
  const auto id = variable("CLOUD_ML_JOB_ID");
  const std::string& primary = cluster.workers.front().host;
  JobName name("vertex-" + id.value_or(primary));
  name.add_variable("CLOUD_ML_TRIAL_ID");  // the trials of a tuning job may share its id
  if (!id) {
    for (const Endpoint& worker : cluster.workers) name.add("worker", to_string(worker));
    name.add_scope_of(primary);
    if (cluster.workers.size() == 1) name.add_this_host();
  }
  return name.text();
}

std::string derived_token(const ClusterSpec& cluster) {
  std::string facts = cat("allsum token 1\n", variable("CLOUD_ML_JOB_ID").value_or(""), "\n");
  for (const auto* hosts : {&cluster.workers, &cluster.reducers}) {
    for (const Endpoint& host : *hosts) facts += to_string(host) + "\n";
  }
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  if (SHA256(reinterpret_cast<const unsigned char*>(facts.data()), facts.size(), digest.data()) == nullptr)
    throw std::runtime_error("OpenSSL cannot compute SHA-256");
  return to_hex(digest);
}

}  // namespace allsum::config
