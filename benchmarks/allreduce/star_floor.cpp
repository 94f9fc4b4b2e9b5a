// The bare star: an all-reduce through summing servers with no headers, checks or fault handling, for float32
// only. Its time is the best that the lab allows, so the difference from it is allsum's overhead. Servers and
// workers get RANK and WORLD_SIZE, each within their own kind, and the same arguments.
#include <poll.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <stdexcept>
#include <thread>

#include "benchmarks/allreduce/timing.hpp"
#include "common/config/launcher.hpp"
#include "common/config/values.hpp"
#include "common/net/socket.hpp"

namespace allsum::lab {
namespace {

constexpr uint16_t kPort = 7700;
constexpr int kPatienceMs = 120'000;
constexpr size_t kLeastShardCount = 256;  // a smaller call goes to fewer servers

struct Star {
  std::vector<Step> steps;
  size_t workers;
  size_t chunk;
  size_t window;  // in bytes
  std::vector<net::Address> servers;

  // Where a server's shard of a call starts, in bytes. The next server's start is its end.
  size_t shard_start(size_t count, size_t server) const {
    const size_t used = std::clamp<size_t>(count / kLeastShardCount, 1, servers.size());
    return count * std::min(server, used) / used * sizeof(float);
  }
};

void await(std::span<pollfd> sockets) {
  if (poll(sockets.data(), sockets.size(), kPatienceMs) <= 0) throw std::runtime_error("no progress");
}

void await(const net::Fd& socket, short events) {
  pollfd one = {socket.get(), events, 0};
  await({&one, 1});
}

void want(pollfd& socket, const net::Fd& fd, bool in, bool out) {
  socket = {in || out ? fd.get() : -1, static_cast<short>((in ? POLLIN : 0) | (out ? POLLOUT : 0)), 0};
}

size_t send_some(const net::Fd& socket, const void* base, size_t from, size_t to) {
  if (from >= to) return 0;
  const ssize_t size = send(socket.get(), static_cast<const char*>(base) + from, to - from, MSG_NOSIGNAL);
  if (size < 0 && errno != EAGAIN) throw std::runtime_error("lost a connection");
  return static_cast<size_t>(std::max<ssize_t>(size, 0));
}

size_t receive_some(const pollfd& socket, void* base, size_t from, size_t to) {
  if (from >= to || (socket.revents & ~POLLOUT) == 0) return 0;
  const ssize_t size = recv(socket.fd, static_cast<char*>(base) + from, to - from, 0);
  if (size <= 0) throw std::runtime_error("lost a connection");
  return static_cast<size_t>(size);
}

class Server {
 public:
  Server(const Star& star, const net::Address& address)
      : star_(star),
        polled_(star.workers),
        inputs_(star.workers, std::vector<float>(star.chunk / sizeof(float))),
        sums_(star.window / sizeof(float)) {
    const net::Fd listener = net::listen_on(address);
    while (workers_.size() < star.workers) {
      await(listener, POLLIN);
      if (net::Fd worker = net::accept_from(listener)) workers_.push_back(std::move(worker));
    }
  }

  // `sums_` is a ring buffer as long as the window, so every worker has read a sum before it is overwritten.
  void serve(size_t shard) {
    std::vector<size_t> got(star_.workers);
    std::vector<size_t> sent(star_.workers);
    for (size_t summed = 0; std::ranges::min(sent) < shard;) {
      const size_t chunk = std::min(star_.chunk, shard - summed);
      for (size_t w = 0; w < got.size(); ++w) want(polled_[w], workers_[w], got[w] < chunk, sent[w] < summed);
      await(polled_);
      for (size_t w = 0; w < got.size(); ++w)
        got[w] += receive_some(polled_[w], inputs_[w].data(), got[w], chunk);
      if (std::ranges::min(got) == chunk) {
        sum_into(&sums_[summed % star_.window / sizeof(float)], chunk / sizeof(float));
        summed += chunk;
        std::ranges::fill(got, 0);
      }
      for (size_t w = 0; w < got.size(); ++w) {
        const size_t at = sent[w] % star_.window;
        sent[w] += send_some(workers_[w], sums_.data(), at, std::min(at + summed - sent[w], star_.window));
      }
    }
  }

 private:
  void sum_into(float* __restrict sum, size_t count) const {
    std::memcpy(sum, inputs_[0].data(), count * sizeof(float));
    for (size_t w = 1; w < inputs_.size(); ++w) {
      for (size_t i = 0; i < count; ++i) sum[i] += inputs_[w][i];
    }
  }

  const Star& star_;
  std::vector<net::Fd> workers_;
  std::vector<pollfd> polled_;
  std::vector<std::vector<float>> inputs_;
  std::vector<float> sums_;
};

net::Fd connect_to(const net::Address& address) {
  for (int waited_ms = 0; waited_ms < kPatienceMs; waited_ms += 20) {
    if (net::Fd socket = net::start_connect(address)) {
      await(socket, POLLOUT);
      if (net::connect_error(socket) == 0) return socket;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  throw std::runtime_error("cannot reach " + net::to_string(address));
}

void allreduce(const Star& star, const std::vector<net::Fd>& servers, std::span<float> data) {
  std::vector<size_t> got(servers.size());
  std::vector<size_t> ends(servers.size());
  for (size_t s = 0; s < servers.size(); ++s) {
    got[s] = star.shard_start(data.size(), s);
    ends[s] = star.shard_start(data.size(), s + 1);
  }
  std::vector<size_t> sent = got;
  std::vector<pollfd> polled(servers.size());
  while (got != ends) {
    for (size_t s = 0; s < servers.size(); ++s) {
      const size_t limit = std::min(ends[s], got[s] + star.window);
      sent[s] += send_some(servers[s], data.data(), sent[s], limit);
      want(polled[s], servers[s], got[s] < ends[s], sent[s] < limit);
    }
    await(polled);
    for (size_t s = 0; s < servers.size(); ++s)
      got[s] += receive_some(polled[s], data.data(), got[s], ends[s]);
  }
}

}  // namespace

const std::string_view kUsage = "server|worker STEPS WORKERS CHUNK_BYTES WINDOW_CHUNKS SERVER_ADDRESS...";

void run(const std::vector<std::string>& arguments) {
  const auto number = [&](const char* name, size_t index) {
    return static_cast<size_t>(config::parse_integer(name, arguments[index], 1, 1 << 30));
  };
  const size_t chunk = (number("CHUNK_BYTES", 3) + 3) / 4 * 4;
  Star star{parse_steps(arguments[1]), number("WORKERS", 2), chunk, chunk * number("WINDOW_CHUNKS", 4)};
  for (const std::string& host : std::span(arguments).subspan(5)) {
    star.servers.push_back(net::resolve(config::parse_endpoint("SERVER_ADDRESS", host, kPort)).at(0));
  }
  const config::Placement place = config::placement_from_environment().value();

  if (arguments[0] == "server") {
    const auto index = static_cast<size_t>(place.rank);
    Server server(star, star.servers.at(index));
    for (const Step& step : star.steps) {
      const size_t shard = star.shard_start(step.count, index + 1) - star.shard_start(step.count, index);
      for (int call = 0; call <= step.timed_calls; ++call) server.serve(shard);
    }
    return;
  }
  std::vector<net::Fd> servers(star.servers.size());
  std::ranges::transform(star.servers, servers.begin(), connect_to);
  run_steps(star.steps, place.rank, place.world_size,
            [&](std::span<float> data) { return [&, data] { allreduce(star, servers, data); }; });
}

}  // namespace allsum::lab
