#include "client/lib/combine/team.hpp"

#include <algorithm>
#include <atomic>
#include <map>
#include <system_error>

#include "client/lib/runtime/log.hpp"
#include "common/host/host_id.hpp"

namespace allsum::client {
namespace {

// More would only add connections: this many threads fold faster than any link carries.
constexpr size_t kMostRails = 16;

// What each rank tells the others.
struct Introduction {
  uint64_t host = 0;
  uint64_t place = 0;  // ranks with the same can share memory
  uint64_t mailbox = 0;
};

constinit std::atomic<bool> has_warned_of_sharing = false;

class TeamBuilder {
 public:
  explicit TeamBuilder(Communicator& world) : world_(world), settings_(world.settings()) {}

  std::optional<Team> build() {
    attempt([&] { mailbox_.emplace(settings_.rank_incarnation); });
    if (!introduce()) return std::nullopt;
    std::vector<uint64_t> places(all_.size());
    std::ranges::transform(all_, places.begin(), &Introduction::place);
    host::HostMap map(places);
    warn_of_containers();
    if (map.hosts() == map.world_size()) return std::nullopt;

    const host::HostMap::Position position = map.position_of(settings_.rank);
    const std::vector<int>& ranks = map.ranks_on(position.host);
    const size_t rails = std::min(map.most_ranks_on_a_host(), kMostRails);
    if (position.local_rank == 0) attempt([&] { hand_out_memory(ranks, rails); });
    if (!have_all_succeeded()) return std::nullopt;
    if (position.local_rank != 0)
      attempt([&] { segment_.emplace(mailbox_->take(), ranks.size(), rails, ranks.size() == all_.size()); });
    if (!have_all_succeeded()) return std::nullopt;
    return Team{std::move(map), position, rails, all_[0].mailbox, std::move(*segment_)};
  }

 private:
  void attempt(const auto& step) {
    try {
      if (trouble_.empty()) step();
    } catch (const std::system_error& error) {
      trouble_ = error.what();
    }
  }

  bool reduce(proto::Op op, void* words, size_t count) {
    const proto::Call call{.count = count, .dtype = proto::Dtype::kUint64, .op = op};
    return world_.call_queue().run_setup(call, words, words) == proto::Status::kOk;
  }

  // An all-reduce, since an all-gather would take a chunk for each rank.
  bool introduce() {
    const uint64_t host = settings_.combines ? settings_.host : settings_.rank_incarnation;
    all_.resize(settings_.world_size);
    all_[settings_.rank] = {host, host::place_on(host), settings_.rank_incarnation};
    return reduce(proto::Op::kSum, all_.data(), all_.size() * sizeof(Introduction) / sizeof(uint64_t));
  }

  void hand_out_memory(const std::vector<int>& ranks, size_t rails) {
    const net::Fd memory = host::create_memory(Segment::bytes_for(ranks.size(), rails));
    for (Segment::RankState& state :
         segment_.emplace(memory, ranks.size(), rails, ranks.size() == all_.size()).states())
      state.alive.initialise();
    for (const int rank : std::span(ranks).subspan(1)) mailbox_->send(memory, all_[rank].mailbox);
  }

  bool have_all_succeeded() {
    uint64_t first_failed = trouble_.empty() ? UINT64_MAX : settings_.rank;
    if (!reduce(proto::Op::kMin, &first_failed, 1)) return false;
    if (first_failed == settings_.rank)
      warn_once(cat("it cannot share memory with the ranks of its host (", trouble_,
                    "), so every rank sends its own data"));
    return first_failed == UINT64_MAX;
  }

  // Only the lowest rank that is apart from an earlier one of its host warns.
  void warn_of_containers() const {
    std::map<uint64_t, size_t> first_on_host;
    for (size_t rank = 0; rank < all_.size(); ++rank) {
      const size_t first = first_on_host.try_emplace(all_[rank].host, rank).first->second;
      if (all_[first].place == all_[rank].place) continue;
      if (rank != settings_.rank) return;
      return warn_once(
          cat("it is on the host of rank ", settings_.labels.of(static_cast<uint16_t>(first)),
              " but in another network namespace, so they cannot share memory and each sends its own data"));
    }
  }

  void warn_once(const std::string& line) const {
    if (!has_warned_of_sharing.exchange(true)) log(settings_, LogLevel::kWarning, line);
  }

  Communicator& world_;
  const CoreSettings& settings_;
  std::optional<host::Mailbox> mailbox_;
  std::vector<Introduction> all_;
  std::optional<Segment> segment_;
  std::string trouble_;  // this rank's first
};

}  // namespace

std::optional<Team> form_team(Communicator& world) { return TeamBuilder(world).build(); }

}  // namespace allsum::client
