#include "client/cuda/bootstrap.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>

#include "client/cuda/failure.hpp"
#include "common/config/environment.hpp"
#include "common/net/socket.hpp"
#include "proto/checksum.hpp"

namespace allsum::cuda {
namespace {

constexpr const char* kNoPool =
    "ALLSUM_SERVERS is not set, which works only if all ranks are on one machine (`allsum run` starts a "
    "pool)";

// Every rank connects to rank 0. The socket has an abstract name, which a crash cannot leave behind.
class LocalBootstrap : public Bootstrap {
 public:
  explicit LocalBootstrap(const CudaSettings& settings)
      : world_size_(settings.network.world_size),
        rank_(settings.network.rank),
        limit_(settings.join_timeout),
        peers_(world_size_) {
    if (world_size_ == 1) return;
    for (const char* name : {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"}) {
      const auto here = config::variable(name);
      require(!here || std::atoi(here->c_str()) >= world_size_, kNoPool);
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

  int world_size() const override { return world_size_; }

 private:
  struct BootstrapHello {
    int rank;
    int world_size;
  };

  // Rank 0's keep-alive. Its length tells it from a gathered result, which has a value for each rank.
  static constexpr char kProgress = '+';

  static net::Fd open_socket() {
    net::Fd socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (!socket) throw GpuFailure(ALLSUM_SYSTEM_ERROR, "cannot open a socket: ", net::error_text(errno));
    return socket;
  }

  // An abstract socket has no file permissions, so the peer's user has to be checked.
  static bool is_our_user(const net::Fd& socket) {
    ucred peer{};
    socklen_t size = sizeof peer;
    return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
  }

  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&address_); }

  void check_time(int awaited) const {
    if (backoff_.waited() < limit_) return;
    throw GpuFailure(ALLSUM_TIMED_OUT, "rank ", awaited, " did not join within ", format_seconds(limit_),
                     ". ", kNoPool)
        .blaming({awaited});
  }

  void await_input(const net::Fd& socket, int awaited) const {
    for (pollfd entry{socket.get(), POLLIN, 0}; poll(&entry, 1, 100) <= 0;) check_time(awaited);
  }

  static GpuFailure left(int rank) {
    return GpuFailure(ALLSUM_PEER_LOST, "rank ", rank, " left while the GPUs were being set up")
        .blaming({rank});
  }

  void receive(const net::Fd& socket, int from, std::span<std::byte> message) {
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

  void send_to(int rank, std::span<const std::byte> message) const {
    if (send(peers_[rank].get(), message.data(), message.size(), MSG_NOSIGNAL) < 0) throw left(rank);
  }

  void admit_others() {
    const net::Fd listener = open_socket();
    if (bind(listener.get(), address(), sizeof address_) != 0 || listen(listener.get(), SOMAXCONN) != 0) {
      throw GpuFailure(ALLSUM_MISMATCH,
                       "cannot be rank 0 of this job on this machine: ", net::error_text(errno))
          .blaming({0});
    }
    for (int missing = 1; missing < world_size_;) {
      await_input(listener, missing);
      net::Fd peer(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      if (!peer || !is_our_user(peer)) {
        check_time(missing);
        continue;
      }
      BootstrapHello hello{};
      receive(peer, missing, std::as_writable_bytes(std::span(&hello, 1)));
      if (hello.world_size != world_size_ || hello.rank < 0 || hello.rank >= world_size_) {
        const bool is_of_our_world = hello.rank >= 0 && hello.rank < world_size_;
        throw GpuFailure(ALLSUM_MISMATCH, "rank ", hello.rank, " has a world size of ", hello.world_size,
                         ", and rank 0 of ", world_size_)
            .blaming({0, is_of_our_world ? hello.rank : 0});
      }
      if (peers_[hello.rank])
        throw GpuFailure(ALLSUM_MISMATCH, "rank ", hello.rank, " joined twice").blaming({hello.rank});
      peers_[hello.rank] = std::move(peer);
      report_progress();
      while (missing < world_size_ && peers_[missing]) ++missing;
    }
  }

  void join_rank_zero() {
    while (true) {
      peers_[0] = open_socket();
      if (connect(peers_[0].get(), address(), sizeof address_) == 0 && is_our_user(peers_[0])) break;
      check_time(0);
      std::this_thread::sleep_for(Seconds(0.005));
    }
    const BootstrapHello hello{rank_, world_size_};
    send_to(0, std::as_bytes(std::span(&hello, 1)));
  }

  void gather(std::span<const std::byte> mine, std::span<std::byte> all) override {
    backoff_.restart();
    if (rank_ != 0) {
      send_to(0, mine);
      receive(peers_[0], 0, all);
      return;
    }
    for (int rank = 1; rank < world_size_; ++rank) {
      receive(peers_[rank], rank, all.subspan(rank * mine.size(), mine.size()));
      report_progress();
    }
    for (int rank = 1; rank < world_size_; ++rank) send_to(rank, all);
  }

  int world_size_;
  int rank_;
  Seconds limit_;
  PollBackoff backoff_;
  sockaddr_un address_{AF_UNIX, {}};
  std::vector<net::Fd> peers_;  // by rank
};

}  // namespace

std::unique_ptr<Bootstrap> open_local_bootstrap(const CudaSettings& settings) {
  return std::make_unique<LocalBootstrap>(settings);
}

}  // namespace allsum::cuda
