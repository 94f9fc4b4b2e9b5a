#include "client/lib/combine/rails.hpp"

#include <algorithm>

namespace allsum::client {
namespace {

RuntimeSettings settings_of_rail(RuntimeSettings settings, const Team& team, size_t index) {
  std::vector<int> labels = team.map.rail(index);
  for (int& label : labels) label = settings.labels.of(static_cast<uint16_t>(label));
  settings.labels = {labels};
  // The nonce makes the name unique. The other parts help whoever reads the reducers' logs.
  settings.job = cat(settings.job.substr(0, 200), "/", team.nonce, "/rail-", index);
  settings.rank = static_cast<uint16_t>(team.position.host);
  settings.world_size = static_cast<uint16_t>(team.map.hosts());
  settings.combines = false;
  settings.settles = false;  // the world does, since a host outlives the carrier of a rail
  settings.open_as.clear();
  settings.rail = {index, &team.segment.capacity()};
  return settings;
}

}  // namespace

Rails::Rails(const Team& team, const RuntimeSettings& world) : team_(team) {
  for (size_t index = 0; index < team.rails && team.map.hosts() > 1; ++index) {
    if (team.carrier_of(index) != team.local_rank()) continue;
    rails_.try_emplace(index, settings_of_rail(world, team, index))
        .first->second.communicator.set_bell(team.mine().bell);
  }
}

std::optional<proto::Failure> Rails::wait_until_started(const Outcomes& world) {
  for (auto& [index, rail] : rails_) {
    while (rail.communicator.is_starting(std::chrono::milliseconds(50))) {
      if (world.has_failed()) return world.failure();
    }
    if (!rail.communicator.wait_until_started()) return failure_of(index);
  }
  return std::nullopt;
}

void Rails::post(uint64_t piece, const proto::Call& call, std::byte* values) {
  Rail& rail = rails_.at(piece % team_.rails);
  rail.pieces.push_back(piece);
  rail.communicator.call_queue().post(call, values, values);
}

std::optional<uint64_t> Rails::take_returned() {
  for (auto& [index, rail] : rails_) {
    if (rail.returned == rail.communicator.call_queue().finished_calls()) continue;
    const uint64_t piece = rail.pieces.front();
    rail.pieces.pop_front();
    ++rail.returned;
    return piece;
  }
  return std::nullopt;
}

std::optional<proto::Failure> Rails::failure_before(uint64_t end) const {
  for (const auto& [index, rail] : rails_) {
    if (!rail.pieces.empty() && rail.pieces.front() < end &&
        is_fatal(rail.communicator.call_queue().test(rail.returned + 1)))
      return failure_of(index);
  }
  return std::nullopt;
}

// With the job's ranks in place of the hosts.
proto::Failure Rails::failure_of(size_t index) const {
  proto::Failure failure = rails_.at(index).communicator.call_queue().failure();
  const std::vector<int> carriers = team_.map.rail(index);
  std::erase_if(failure.ranks, [&](uint16_t host) { return host >= carriers.size(); });
  for (uint16_t& rank : failure.ranks) rank = static_cast<uint16_t>(carriers[rank]);
  std::ranges::sort(failure.ranks);
  failure.text = cat("on rail ", index, ": ", failure.text);
  failure.call = 0;
  return failure;
}

void Rails::begin_stopping(const proto::Failure& why) {
  if (std::exchange(is_stopping_, true)) return;
  for (auto& [index, rail] : rails_) {
    const Outcomes& calls = rail.communicator.call_queue();
    const bool closes =
        why.is_close && !rail.communicator.is_starting({}) && calls.finished_calls() == calls.posted_calls();
    closes ? rail.communicator.begin_close()
           : rail.communicator.begin_failing({proto::Status::kPeerLost, why.text});
  }
}

void Rails::wait_until_stopped() const {
  for (const auto& [index, rail] : rails_) rail.communicator.wait_until_stopped();
}

void Rails::abort() {
  for (auto& [index, rail] : rails_) rail.communicator.abort();
}

std::vector<const Communicator*> Rails::communicators() const {
  std::vector<const Communicator*> all;
  all.reserve(rails_.size());
  for (const auto& [index, rail] : rails_) all.push_back(&rail.communicator);
  return all;
}

}  // namespace allsum::client
