// All that the NCCL plugin reads from another node: handles, hellos, votes, headers, stripes and receipts.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <cstring>
#include <list>
#include <map>

#include "client/nccl/collnet/vote.hpp"
#include "client/nccl/fast_socket/receiver.hpp"
#include "client/nccl/fast_socket/sender.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace {

// The script says when each data socket is served, in place of the helper threads, so that a finding replays.
std::map<int, std::function<void()>> watched;

}  // namespace

namespace allsum::nccl {

SocketWatch::SocketWatch(const net::Fd& socket, size_t /*threads*/, std::function<void()> serve)
    : socket_(socket.get()) {
  watched[socket_] = std::move(serve);
}
SocketWatch::~SocketWatch() { stop(); }
void SocketWatch::wake() const {}
// NOLINTNEXTLINE(readability-make-member-function-const): as the plugin declares it
void SocketWatch::stop() { watched.erase(socket_); }

}  // namespace allsum::nccl

namespace allsum::fuzz {
namespace {

enum Part : size_t { kHandle, kVote, kReceiver, kSender, kParts };
enum Action : size_t { kBytes, kPost, kServe, kTest, kClose, kActions };

constexpr size_t kSockets = 4;
constexpr size_t kBallotBytes = 768;

const nccl::Device& loopback() {
  static const nccl::Device device{.name = "lo", .address = net::resolve_numeric({"127.0.0.1", 0}).at(0)};
  return device;
}

// It ends in a reset, so that closed connections do not use up the ports.
net::Fd call(const net::Address& address) {
  net::Fd caller(socket(AF_INET, SOCK_STREAM, 0));
  const linger at_once{.l_onoff = 1, .l_linger = 0};
  setsockopt(caller.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
  net::set_option(caller, IPPROTO_TCP, TCP_NODELAY, 1);
  require(connect(caller.get(), address.get(), address.size) == 0, "loopback works");
  return caller;
}

void say(const net::Fd& socket, ByteView bytes) {
  if (socket) send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
}

// The address is only printed, never dialled.
void feed_handle(ByteView bytes) {
  std::array<std::byte, sizeof(nccl::Handle)> handle{};
  pour(bytes, handle);
  try {
    require_one_line(net::to_string(nccl::Handle::read(handle.data()).address()));
  } catch (const nccl::NcclError& failure) {
    require_one_line(failure.what());
  }
}

// This node counts two others' votes. A caller's bytes are mixed with the secret, so zeros stand for it.
void feed_vote(Input input) {
  nccl::GroupMember self{loopback()};
  self.handle.handle = self.listener.emplace(loopback(), 2).handle();
  const std::array members{self.handle, self.handle, self.handle};
  const nccl::Secret& secret = self.handle.handle.secret;
  std::array<net::Fd, kSockets> callers;
  size_t knowers = 0;
  for (net::Fd& caller : callers) {
    Bytes bytes(4 * input.number());
    ByteView start = input.piece();
    pour(start, bytes);
    if (bytes.size() >= secret.size()) {
      knowers += std::ranges::equal(std::span(bytes).first(secret.size()), Bytes(secret.size())) ? 1 : 0;
      for (size_t i = 0; i < secret.size(); ++i) bytes[i] ^= std::byte{secret[i]};
    }
    say(caller = call(self.handle.handle.address()), bytes);
  }
  const nccl::Objection verdict = nccl::vote(self, members, {}, {}, {});
  require(verdict || knowers >= 2, "nobody votes without the secret");
  require_one_line(verdict.value_or(""));
}

// One end of a Fast Socket connection. Each buffer is exactly as long as its request, and freed when that is
// done, so AddressSanitizer sees any stray access.
template <class End>
void feed_connection(Input input) {
  static const net::Fd listener = net::listen_on(loopback().address);
  std::array<net::Fd, kSockets> theirs;
  std::vector<net::Fd> ours(kSockets);
  std::array<int, kSockets> numbers{};
  for (size_t index = 0; index < kSockets; ++index) {
    theirs[index] = call(net::local_address(listener));
    pollfd pending{listener.get(), POLLIN, 0};
    require(poll(&pending, 1, 10'000) == 1, "loopback works");
    ours[index] = net::accept_from(listener);
    numbers[index] = ours[index].get();
  }
  const size_t flags = input.number();
  const nccl::NetSettings settings{
      .threads = flags & 1,
      .socket_tuning = {.zero_copy_bytes = flags & 2, .busy_poll_microseconds = 0},
      .direct_bytes = 64,
      .peer_timeout = Seconds(60)};
  std::list<std::pair<Bytes, nccl::NetRequest*>> requests;
  End end(std::move(ours), settings);
  end.open();
  try {
    while (!input.empty()) {
      const size_t action = input.number() % kActions;
      const size_t subject = input.number();
      const ByteView piece = input.piece();
      if (action == kBytes) say(theirs[subject % kSockets], piece);
      if (action == kClose) theirs[subject % kSockets] = {};
      if (action == kServe && settings.threads != 0)
        watched.at(numbers[nccl::kFirstDataSocket + subject % 2])();
      if (action == kPost) {
        auto& [buffer, request] = requests.emplace_back(Bytes(2 * subject), nullptr);
        request = end.post(buffer.data(), buffer.size());
        if (request == nullptr) requests.pop_back();
      }
      if (action != kTest || requests.empty()) continue;
      const auto tested = std::next(requests.begin(), static_cast<ptrdiff_t>(subject % requests.size()));
      if (const std::optional<size_t> bytes = end.test(*tested->second)) {
        require(*bytes <= tested->first.size(), "a message is no longer than its buffer");
        requests.erase(tested);
      }
    }
  } catch (const nccl::NcclError& failure) {
    require_one_line(failure.what());
    require(watched.empty(), "no data socket is served after an error");
  }
  theirs = {};
  end.close();
}

template <class Header>
Bytes with_payload(const Header& header, size_t payload) {
  Bytes bytes(sizeof header + payload, std::byte{0x3c});
  std::memcpy(bytes.data(), &header, sizeof header);
  return bytes;
}

Script votes(size_t objection_bytes) {
  Script script{kVote};
  for (const uint32_t index : {0, 1}) {
    const Bytes start = with_payload(nccl::Hello{{}, index, 2}, objection_bytes);
    script.numbers({(sizeof(nccl::Hello) + kBallotBytes) / 4, start.size()}).raw(start);
  }
  return script;
}

}  // namespace

void run(Input input) {
  const size_t part = input.number() % kParts;
  if (part == kHandle) feed_handle(input.rest());
  if (part == kVote) feed_vote(input);
  if (part == kReceiver) feed_connection<nccl::Receiver>(input);
  if (part == kSender) feed_connection<nccl::Sender>(input);
}

std::vector<Script> seeds() {
  Script receiver{kReceiver, 1};
  receiver.step(kPost, 100)
      .step(kPost, 128)
      .step(kBytes, 2, with_payload(nccl::StripeHeader{1, 128, 72}, 72));
  receiver.step(kServe, 0).step(kBytes, 0, with_payload(nccl::MessageHeader{200, 0}, 200)).step(kTest, 0);
  receiver.step(kBytes, 0, with_payload(nccl::MessageHeader{200, 1}, 0)).step(kTest, 0).step(kServe, 0);
  receiver.step(kBytes, 3, with_payload(nccl::StripeHeader{1, 0, 128}, 128)).step(kServe, 1).step(kTest, 0);
  std::vector<Script> scripts{Script{kHandle}.raw(with_payload(nccl::Handle{.family = AF_INET6}, 0)),
                              votes(0), votes(5), receiver.step(kPost, 9).step(kClose, 0).step(kTest, 0)};
  for (size_t flags = 0; flags < 4; ++flags) {
    Script sender{kSender, flags};
    sender.step(kPost, 10).step(kTest, 0).step(kPost, 200).step(kPost, 255);
    for (const size_t socket : {0, 1})
      sender.step(kServe, socket)
          .step(kBytes, 1, Bytes(1, static_cast<std::byte>(socket)))
          .step(kServe, socket);
    scripts.push_back(sender.step(kTest, 0).step(kTest, 0));
  }
  return scripts;
}

}  // namespace allsum::fuzz
