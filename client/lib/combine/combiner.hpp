#pragma once

#include <future>
#include <mutex>
#include <thread>
#include <vector>

#include "client/lib/combine/team_council.hpp"
#include "client/lib/combine/watch.hpp"

namespace allsum::client {

// Runs a communicator's calls through the memory of each host, so that a host's link carries them once. Only
// its own thread touches the user's buffers. After the loss of a rank that thread stays, for the council.
class Combiner : public Outcomes {
 public:
  // Returns once every rank has come this far, or `world` has failed.
  Combiner(Communicator& world, Team team);
  ~Combiner();

  bool has_started() const { return has_started_; }
  int hosts() const { return team_.map.hosts(); }
  uint64_t nonce() const { return team_.nonce; }
  std::vector<const Communicator*> rails() const { return rails_.communicators(); }
  Council& council() { return council_; }
  void exclude(const proto::Ranks& ranks) { council_.exclude(ranks); }

  // These are as in CallQueue and Communicator.
  uint64_t post(proto::Call call, const void* in, void* out);
  void abort();
  void close();
  void begin_exit();
  void wait_until_stopped() const { std::shared_future(has_stopped_).wait(); }

 private:
  struct Request {
    proto::Call call;
    const void* in;
    void* out;
  };

  bool meet();
  void request_stop(const proto::Failure& why);
  void run();
  proto::Failure serve();
  void on_loss(const proto::Failure& loss);
  void give_up_stopped_ranks(Time now);
  void fail_calls(const proto::Failure& why);
  void finish(const proto::Failure& why);

  Communicator& world_;
  const CoreSettings& settings_;
  Team team_;
  Rails rails_;
  CallQueue* markers_;  // the world's; null if the job has one host
  PiecePipeline pipeline_{team_, rails_, markers_, settings_};
  TeamWatch watch_{team_, pipeline_, rails_, markers_, settings_};
  TeamCouncil council_{team_, pipeline_, world_};
  std::optional<proto::Failure> loss_;  // once it is set, no piece is staged or carried

  std::mutex mutex_;
  std::vector<Request> requests_;
  std::optional<proto::Failure> stop_request_;  // kOk to close

  bool has_started_ = false;
  std::promise<void> is_alive_;
  std::promise<void> may_serve_;
  std::promise<void> stopped_;
  std::shared_future<void> has_stopped_ = stopped_.get_future();
  std::thread thread_;
};

}  // namespace allsum::client
