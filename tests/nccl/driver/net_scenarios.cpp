#include <netinet/in.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <future>
#include <random>

#include "client/nccl/listener.hpp"
#include "tests/nccl/driver/algorithms.hpp"
#include "tests/nccl/driver/socket_faults.hpp"
#include "tests/support/copy_bytes.hpp"

namespace allsum::driver {
namespace {

constexpr size_t kMiB = 1 << 20;
constexpr std::byte kUntouched{0xee};

std::vector<std::byte> noise(size_t seed, size_t bytes) {
  std::mt19937_64 random(seed);
  std::vector<uint64_t> words(bytes / sizeof(uint64_t) + 1);
  std::ranges::generate(words, random);
  const auto all = std::as_bytes(std::span(words));
  return {all.begin(), all.begin() + static_cast<ptrdiff_t>(bytes)};
}

bool same(std::span<const std::byte> one, std::span<const std::byte> other) {
  return one.size() == other.size() &&
         (one.empty() || std::memcmp(one.data(), other.data(), one.size()) == 0);
}

DRIVER_SCENARIO("devices") {
  FakeNccl fake;
  for (const std::string& line : fake.devices(Table::kNet)) printf("net %s\n", line.c_str());
  for (const std::string& line : fake.devices(Table::kCollNet)) printf("collnet %s\n", line.c_str());
}

// COUNT SIZE...: messages of those sizes in a seeded order, as many in flight as the plugin takes, into
// receives that are larger. A sent buffer is overwritten the moment that it is done.
DRIVER_SCENARIO("messages") {
  constexpr size_t kSlots = abi::kMaxRequests + 1;
  const size_t count = arguments.at(0);
  const std::span sizes = std::span(arguments).subspan(1);
  const size_t room = std::ranges::max(sizes) + 3;
  const size_t previous = (world.rank() + world.size() - 1) % world.size();
  const auto ours = noise(world.rank(), room + count);
  const auto theirs = noise(previous, room + count);
  const std::vector untouched(room, kUntouched);
  const auto message = [&](const std::vector<std::byte>& source, size_t number) {
    const size_t pick = number < sizes.size() ? number : std::mt19937(number)() % sizes.size();
    return std::span(source).subspan(number, sizes[pick]);
  };
  const auto slot = [&](Comm& comm, size_t number) {
    return comm.memory().subspan(number % kSlots * room, room);
  };

  FakeNccl fake;
  Neighbours ring(fake, world, kSlots * room);
  Comm& out = *ring.next;
  Comm& in = *ring.previous;
  copy_bytes(message(ours, 0), slot(out, 0).data());
  std::fill_n(in.memory().data(), in.memory().size(), kUntouched);
  size_t sends = 0, sent = 0, receives = 0, received = 0;
  wait_for("every message", [&] {
    while (sends < count && out.post(slot(out, sends).first(message(ours, sends).size()))) {
      ++sends;
      copy_bytes(message(ours, sends), slot(out, sends).data());
    }
    while (receives < count && in.post(slot(in, receives))) ++receives;
    while (const auto bytes = out.test()) std::memset(slot(out, sent++).data(), 0, *bytes);
    for (; const auto bytes = in.test(); ++received) {
      const auto got = slot(in, received);
      expect(same(got.first(*bytes), message(theirs, received)), "the bytes that were sent");
      expect(same(got.subspan(*bytes), std::span(untouched).subspan(*bytes)),
             "the rest of the buffer untouched");
      copy_bytes(untouched, got.data());
    }
    return sent == count && received == count;
  });
}

// COUNT...: an all-reduce of each, on a communicator of its own, so the library is loaded again each time.
DRIVER_SCENARIO("ring") {
  const auto open_descriptors = [] {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd"));
  };
  const auto before = open_descriptors();
  for (const size_t count : arguments) {
    FakeNccl fake;
    Neighbours neighbours(fake, world, kRingBufferBytes);
    std::vector<float> values = make_values(world.rank(), count);
    ring_allreduce(neighbours, world, values);
    expect_sums(values, world.size());
  }
  expect(open_descriptors() == before, "every descriptor to be closed");
}

void send_to_self(Neighbours& self, size_t seed) {
  const auto message = noise(seed, seed % 2 == 0 ? 100 : self.next->memory().size());
  copy_bytes(message, self.next->memory().data());
  self.next->post(self.next->memory().first(message.size()));
  self.previous->post(self.previous->memory());
  expect(same(self.previous->memory().first(self.previous->wait()), message), "the bytes that were sent");
  self.next->wait();
}

// A receiver has to wait between two small messages.
DRIVER_SCENARIO("idle-receiver") {
  FakeNccl fake;
  Neighbours self(fake, 100);
  send_to_self(self, 0);
  self.previous->post(self.previous->memory());
  expect(!self.previous->test(), "no message yet");
  self.next->post(self.next->memory());
  self.next->wait();
  expect(self.previous->wait() == 100, "the message");
}

// NCCL makes most connections at first use, on its service thread, while its progress thread uses others.
void connect_while_sending(size_t seed) {
  constexpr size_t kBytes = 100'000;
  FakeNccl fake;
  Neighbours steady(fake, kBytes);
  auto connecting = std::async(std::launch::async, [&fake, seed] {
    for (size_t number = seed; number < seed + 10; ++number) {
      Neighbours fresh(fake, kBytes);
      send_to_self(fresh, number);
    }
  });
  do {
    send_to_self(steady, seed++ + 1000);
  } while (connecting.wait_for(std::chrono::seconds(0)) != std::future_status::ready);
  connecting.get();
}

// COUNT: that many communicators at once, as in a process with several GPUs.
DRIVER_SCENARIO("communicators") {
  std::vector<std::future<void>> gpus(arguments.at(0));
  for (size_t i = 0; i < gpus.size(); ++i)
    gpus[i] = std::async(std::launch::async, connect_while_sending, i << 20);
  for (auto& gpu : gpus) gpu.get();
}

// A forked child connects, though its parent had helper threads running at the fork.
DRIVER_SCENARIO("forked-child") {
  FakeNccl fake;
  Neighbours parents(fake, 100'000);
  send_to_self(parents, 1);
  const pid_t child = fork();
  if (child == 0) {
    connect_while_sending(0);
    _exit(0);
  }
  int status = -1;
  expect(waitpid(child, &status, 0) == child && status == 0, "the child to end well");
  send_to_self(parents, 3);
}

// BYTES: rank 0 sends to rank 1 until something fails. With ABORTER, that rank tears down in mid-stream.
DRIVER_SCENARIO("stream") {
  const size_t bytes = arguments.at(0);
  const bool aborts = arguments.size() > 1 && arguments[1] == world.rank();
  FakeNccl fake;
  Neighbours ring(fake, world, 4 * bytes);
  world.barrier();
  Comm& comm = world.rank() == 0 ? *ring.next : *ring.previous;
  for (size_t number = 0; !aborts || number < 20; ++number) {
    if (comm.in_flight() == 4) comm.wait();
    comm.post(comm.memory().subspan(number % 4 * bytes, bytes));
    if (number == 10) puts("streaming");
    idle();
  }
}

// BYTES: rank 0 sends that much to a receive one byte smaller, and then goes on sending.
DRIVER_SCENARIO("too-large") {
  FakeNccl fake;
  Neighbours ring(fake, world, arguments.at(0));
  world.barrier();
  Comm& comm = world.rank() == 0 ? *ring.next : *ring.previous;
  while (true) {
    comm.post(comm.memory().subspan(world.rank()));
    comm.wait();
    expect(world.rank() == 0, "the receive to fail");
  }
}

// BYTES [MILLISECONDS]: rank 1 posts its receive that late or, with no time given, once rank 0 has closed.
DRIVER_SCENARIO("late-receiver") {
  const auto message = noise(7, arguments.at(0));
  FakeNccl fake;
  Neighbours ring(fake, world, message.size());
  world.barrier();
  if (world.rank() == 0) {
    copy_bytes(message, ring.next->memory().data());
    ring.next->post(ring.next->memory());
    ring.next->wait();
    ring.next.reset();
  }
  if (arguments.size() == 1) world.barrier();
  if (world.rank() == 0) return;
  if (arguments.size() > 1) std::this_thread::sleep_for(std::chrono::milliseconds(arguments[1]));
  ring.previous->post(ring.previous->memory());
  expect(same(ring.previous->memory().first(ring.previous->wait()), message), "the bytes that were sent");
}

// BYTES HOOKS: rank 0 sends three messages and exits with no teardown; with HOOKS 0 through _exit, once the
// kernel has them. Rank 1 reads only when the test says that it has ended, and slowly.
DRIVER_SCENARIO("early-exit") {
  constexpr size_t kMessages = 3;
  const size_t bytes = arguments.at(0);
  const auto all = noise(5, kMessages * bytes);
  FakeNccl fake;
  Neighbours ring(fake, world, all.size());
  world.barrier();
  if (world.rank() == 0) {
    copy_bytes(all, ring.next->memory().data());
    for (size_t i = 0; i < kMessages; ++i) ring.next->post(ring.next->memory().subspan(i * bytes, bytes));
    if (arguments.at(1) != 0) std::exit(0);
    wait_for("the kernel to take them", [&] { return !ring.next->test() && bytes_offered > all.size(); });
    _exit(0);
  }
  world.wait_for_file("ended");
  for (size_t i = 0; i < kMessages; ++i) {
    ring.previous->post(ring.previous->memory().subspan(i * bytes, bytes));
    ring.previous->wait();
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  expect(same(ring.previous->memory(), all), "the bytes that were sent");
}

// BYTES: prints how many system calls the calling thread sent one message with.
DRIVER_SCENARIO("count-sends") {
  FakeNccl fake;
  Neighbours self(fake, arguments.at(0));
  self.next->post(self.next->memory());
  const int sends = sends_by_this_thread;
  printf("sends=%d done_at_once=%d\n", sends, self.next->test() ? 1 : 0);
}

DRIVER_SCENARIO("held-notifications") {
  FakeNccl fake;
  Neighbours self(fake, kMiB);
  notifications_held = true;
  self.next->post(self.next->memory());
  self.previous->post(self.previous->memory());
  self.previous->wait();
  for (int i = 0; i < 200; ++i, idle()) expect(!self.next->test(), "a zero-copy send to wait for the kernel");
  notifications_held = false;
  self.previous.reset();  // stands in for the wake-up that came with the notification
  self.next->wait();
}

// COUNT: messages of 1 MiB. The first data socket takes ten times as long over its stripe of each as the
// others did over theirs, so it is the slow one however fast or busy the machine is.
DRIVER_SCENARIO("slow-socket") {
  FakeNccl fake;
  Neighbours self(fake, kMiB);
  for (size_t number = 0; number < arguments.at(0); ++number) {
    const auto start = std::chrono::steady_clock::now();
    bytes_offered = 0;
    first_data_socket_held = true;
    self.previous->post(self.previous->memory());
    self.next->post(self.next->memory());
    // NCCL tests all the while, which is when the receipts are read.
    const auto test_both = [&] { self.previous->test(), self.next->test(); };
    wait_for("the other sockets",
             [&] { return test_both(), self.previous->in_flight() == 0 || bytes_offered >= kMiB; });
    const auto end = start + 10 * (std::chrono::steady_clock::now() - start);
    wait_for("the slow one", [&] { return test_both(), std::chrono::steady_clock::now() > end; });
    first_data_socket_held = false;
    first_data_socket_held.notify_all();
    wait_for("the message",
             [&] { return test_both(), self.previous->in_flight() + self.next->in_flight() == 0; });
  }
}

bool is_closed(const net::Fd& socket) {
  char byte = 0;
  return recv(socket.get(), &byte, 1, 0) == 0 || errno == ECONNRESET || errno == EPIPE;
}

// Calls the listener without the secret in several ways, and waits for it to drop those that have spoken.
Handle call_as_strangers(Listening& listening, std::vector<net::Fd>& silent) {
  nccl::Handle fields;
  std::memcpy(static_cast<void*>(&fields), listening.handle.data(), sizeof fields);
  const net::Address address = net::resolve_numeric({"127.0.0.1", ntohs(fields.port)}).at(0);

  const auto text_of = [](const nccl::Hello& h) {
    return std::string(reinterpret_cast<const char*>(&h), sizeof h);
  };
  nccl::Secret wrong = fields.secret;
  wrong.back() ^= 1;
  std::vector<net::Fd> callers;
  for (const std::string& words :
       {std::string("GET / HTTP/1.1\r\nHost: test\r\n\r\n"), std::string(),
        text_of({fields.secret, 0, 2}).substr(0, 20), text_of({wrong, 0, 2}), text_of({wrong, 1, 2}),
        text_of({fields.secret, 2, 2}), text_of({fields.secret, 0, 1000})}) {
    const net::Fd& caller =
        (words.size() < sizeof(nccl::Hello) ? silent : callers).emplace_back(net::start_connect(address));
    wait_for("a stranger to get through",
             [&] { return send(caller.get(), words.data(), words.size(), MSG_NOSIGNAL) >= 0; });
  }
  wait_for("strangers to be dropped", [&] {
    expect(listening.accept() == nullptr, "no connection from strangers");
    std::erase_if(callers, is_closed);
    return callers.empty();
  });
  return listening.handle;
}

// After the strangers, the peer that has the secret is served.
DRIVER_SCENARIO("strangers") {
  FakeNccl fake;
  std::vector<net::Fd> silent;
  Neighbours self(fake, kMiB, [&](Listening& listening) { return call_as_strangers(listening, silent); });
  send_to_self(self, 1);
}

// Each of these must be an error and not a hang.
DRIVER_SCENARIO("bad-peers") {
  FakeNccl fake;
  const auto error_from = [&](Handle handle) {
    return error_of([&] { wait_for("an error", [&] { return fake.connect(handle) != nullptr; }); });
  };
  std::optional<Listening> listening(std::in_place, fake, Table::kNet);
  const Handle handle = listening->handle;
  sa_family_t family = 0;
  std::memcpy(&family, handle.data(), sizeof family);
  expect(family != AF_INET && family != AF_INET6, "a handle that NCCL's own sockets refuse");

  expect(error_from({std::byte{AF_INET}}) == abi::Result::kInvalidUsage, "a foreign handle to be refused");
  Handle newer = handle;
  newer[offsetof(nccl::Handle, version)] = std::byte{99};
  expect(error_from(newer) == abi::Result::kInvalidUsage, "another version to be refused");
  expect(error_of([&] { wait_for("an error", [&] { return listening->accept() != nullptr; }); }) ==
             abi::Result::kRemoteError,
         "accept to give up");
  listening.reset();
  expect(error_from(handle) == abi::Result::kRemoteError, "connect to notice that the listener has gone");
}

}  // namespace
}  // namespace allsum::driver
