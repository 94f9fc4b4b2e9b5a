#include "client/cuda/bootstrap.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>

#include "client/cuda/failure.hpp"
#include "client/cuda/host_comm.hpp"
#include "common/config/environment.hpp"
#include "common/net/socket.hpp"
#include "proto/checksum.hpp"

namespace allsum::cuda {
namespace {

constexpr const char* kNoPool =
    "ALLSUM_SERVERS is not set, which works only if all ranks are on one machine (`allsum run` starts a "
    "pool)";

class PoolBootstrap : public Bootstrap {
 public:
  explicit PoolBootstrap(const CudaSettings& settings) : Bootstrap(settings.network.world_size) {
    allsum_options options = settings.network;
    options.timeout_seconds = settings.join_timeout.count();
    comm_ = create_host_comm(options);
  }

 private:
  void gather(std::span<const std::byte> mine, std::span<std::byte> all) override {
    const allsum_status status =
        allsum_allgather(comm_.get(), mine.data(), all.data(), mine.size(), ALLSUM_UINT8);
    if (status != ALLSUM_OK) throw Failure(status, "while setting up the GPUs: ", allsum_last_error());
  }

  HostComm comm_;
};

// Every rank connects to rank 0. The socket has an abstract name, which a crash cannot leave behind.
class LocalBootstrap : public Bootstrap {
 public:
  explicit LocalBootstrap(const CudaSettings& settings)
      : Bootstrap(settings.network.world_size),
        rank_(settings.network.rank),
        limit_(settings.join_timeout),
        peers_(static_cast<size_t>(settings.network.world_size)) {
    if (peers_.size() == 1) return;
    for (const char* name : {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"}) {
      const auto here = config::variable(name);
      require(!here || std::atoi(here->c_str()) >= settings.network.world_size, kNoPool);
    }
    require(!settings.job.empty(), "the job has no name: set ALLSUM_JOB, or give one in the options");
    cat("allsum-", geteuid(), "-", proto::digest(settings.job))
        .copy(address_.sun_path + 1, sizeof address_.sun_path - 1);
    if (rank_ == 0) {
      admit_others();
    } else {
      join_rank_zero();
    }
  }

 private:
  struct BootstrapHello {
    size_t rank;
    size_t world_size;
  };

  // Rank 0's keep-alive. Its length tells it from a gathered result, which has a value for each rank.
  static constexpr char kProgress = '+';

  static net::Fd open_socket() {
    net::Fd socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (!socket) throw Failure(ALLSUM_SYSTEM_ERROR, "cannot open a socket: ", net::error_text(errno));
    return socket;
  }

  // An abstract socket has no file permissions, so the peer's user has to be checked.
  static bool is_our_user(const net::Fd& socket) {
    ucred peer{};
    socklen_t size = sizeof peer;
    return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
  }

  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&address_); }

  void check_time(size_t awaited) const {
    if (backoff_.waited() < limit_) return;
    throw Failure(ALLSUM_TIMED_OUT, "rank ", awaited, " did not join within ", format_seconds(limit_), ". ",
                  kNoPool);
  }

  void await_input(const net::Fd& socket, size_t awaited) const {
    for (pollfd entry{socket.get(), POLLIN, 0}; poll(&entry, 1, 100) <= 0;) check_time(awaited);
  }

  static Failure left(size_t rank) {
    return Failure(ALLSUM_PEER_LOST, "rank ", rank, " left while the GPUs were being set up");
  }

  void receive(const net::Fd& socket, size_t from, std::span<std::byte> message) {
    while (true) {
      await_input(socket, from);
      const ssize_t size = recv(socket.get(), message.data(), message.size(), MSG_TRUNC);
      if (size == std::ssize(message)) return;
      if (rank_ == 0 || size != sizeof kProgress) throw left(from);
      backoff_.restart();
    }
  }

  // The join timeout counts time without progress. Only rank 0 sees ranks arrive, so it tells the others.
  void report_progress() {
    backoff_.restart();
    for (const net::Fd& peer : peers_) {
      if (peer) send(peer.get(), &kProgress, sizeof kProgress, MSG_NOSIGNAL);
    }
  }

  void send_to(size_t rank, std::span<const std::byte> message) const {
    if (send(peers_[rank].get(), message.data(), message.size(), MSG_NOSIGNAL) < 0) throw left(rank);
  }

  void admit_others() {
    const net::Fd listener = open_socket();
    if (bind(listener.get(), address(), sizeof address_) != 0 || listen(listener.get(), SOMAXCONN) != 0) {
      throw Failure(ALLSUM_MISMATCH,
                    "cannot be rank 0 of this job on this machine: ", net::error_text(errno));
    }
    for (size_t missing = 1; missing < peers_.size();) {
      await_input(listener, missing);
      net::Fd peer(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      if (!peer || !is_our_user(peer)) {
        check_time(missing);
        continue;
      }
      BootstrapHello hello{};
      receive(peer, missing, std::as_writable_bytes(std::span(&hello, 1)));
      if (hello.world_size != peers_.size() || hello.rank >= peers_.size()) {
        throw Failure(ALLSUM_MISMATCH, "rank ", hello.rank, " has a world size of ", hello.world_size,
                      ", and rank 0 of ", peers_.size());
      }
      if (peers_[hello.rank]) throw Failure(ALLSUM_MISMATCH, "rank ", hello.rank, " joined twice");
      peers_[hello.rank] = std::move(peer);
      report_progress();
      while (missing < peers_.size() && peers_[missing]) ++missing;
    }
  }

  void join_rank_zero() {
    while (true) {
      peers_[0] = open_socket();
      if (connect(peers_[0].get(), address(), sizeof address_) == 0 && is_our_user(peers_[0])) break;
      check_time(0);
      std::this_thread::sleep_for(Seconds(0.005));
    }
    const BootstrapHello hello{static_cast<size_t>(rank_), peers_.size()};
    send_to(0, std::as_bytes(std::span(&hello, 1)));
  }

  void gather(std::span<const std::byte> mine, std::span<std::byte> all) override {
    backoff_.restart();
    if (rank_ != 0) {
      send_to(0, mine);
      receive(peers_[0], 0, all);
      return;
    }
    for (size_t rank = 1; rank < peers_.size(); ++rank) {
      receive(peers_[rank], rank, all.subspan(rank * mine.size(), mine.size()));
      report_progress();
    }
    for (size_t rank = 1; rank < peers_.size(); ++rank) send_to(rank, all);
  }

  int rank_;
  Seconds limit_;
  PollBackoff backoff_;
  sockaddr_un address_{AF_UNIX, {}};
  std::vector<net::Fd> peers_;  // by rank
};

}  // namespace

std::unique_ptr<Bootstrap> open_bootstrap(const CudaSettings& settings) {
  if (settings.has_pool && settings.network.world_size > 1) return std::make_unique<PoolBootstrap>(settings);
  return std::make_unique<LocalBootstrap>(settings);
}

}  // namespace allsum::cuda
