#include "tests/support/reducer.hpp"

#include <poll.h>

#include <array>
#include <csignal>
#include <iostream>
#include <sstream>
#include <stdexcept>

#include "common/base/text.hpp"
#include "common/net/socket.hpp"

namespace allsum::test {

Reducer::Reducer(std::vector<std::string> flags, Environment environment, std::vector<std::string> wrapper)
    : flags_(std::move(flags)), environment_(std::move(environment)), wrapper_(std::move(wrapper)) {
  restart();
}

Reducer::~Reducer() {
  const std::string log = process_->err();
  if (log.find("Sanitizer") == std::string::npos && log.find("runtime error:") == std::string::npos) return;
  std::cerr << log;
  std::abort();
}

void Reducer::kill() {
  process_->signal(SIGKILL);
  process_->wait();
}

void Reducer::restart() {
  std::vector<std::string> command = wrapper_;
  command.insert(command.end(), {built("bin/allsum-server"), "--listen", address_, "--metrics", "127.0.0.1:0",
                                 "--ready-fd", "1"});
  command.insert(command.end(), flags_.begin(), flags_.end());
  process_.emplace(command, environment_);
  wait_until("a reducer to listen", [&] { return process_->out().ends_with('\n') || !process_->running(); });
  if (!(std::istringstream(process_->out()) >> address_ >> metrics_address_)) {
    throw std::runtime_error("a reducer did not start:\n" + process_->err());
  }
}

std::string Reducer::get(const std::string& path) const {
  return send_and_read(metrics_address_, "GET " + path + " HTTP/1.1\r\nHost: test\r\n\r\n");
}

double Reducer::metric(const std::string& name) const {
  const std::string page = get("/metrics");
  const size_t line = page.find("\n" + name + " ");
  if (line == std::string::npos) throw std::runtime_error("no metric " + name + " in:\n" + page);
  return std::stod(page.substr(line + name.size() + 2));
}

void Reducer::wait_for_metric(const std::string& name, int64_t value) const {
  const std::string line = cat("\n", name, " ", value, "\n");
  wait_until("the metric" + line, [&] { return get("/metrics").find(line) != std::string::npos; });
}

Pool::Pool(int size, const std::vector<std::string>& flags, const Environment& environment) {
  for (int i = 0; i < size; ++i) reducers_.emplace_back(flags, environment);
}

std::string Pool::servers() const {
  std::string list;
  for (const Reducer& reducer : reducers_) list += (list.empty() ? "" : ",") + reducer.address();
  return list;
}

double Pool::metric(const std::string& name) const {
  double total = 0;
  for (const Reducer& reducer : reducers_) total += reducer.metric(name);
  return total;
}

std::string send_and_read(const std::string& address, const std::string& request) {
  const net::Fd socket = net::start_connect(net::resolve(config::parse_endpoint("address", address)).front());
  const auto await = [&](short event) {
    pollfd entry{socket.get(), event, 0};
    if (!socket || poll(&entry, 1, 60'000) != 1) throw std::runtime_error("no answer from " + address);
  };
  await(POLLOUT);
  send(socket.get(), request.data(), request.size(), MSG_NOSIGNAL);
  std::string response;
  for (std::array<char, 65536> block{};;) {
    await(POLLIN);
    const ssize_t size = recv(socket.get(), block.data(), block.size(), 0);
    if (size <= 0) return response;
    response.append(block.data(), static_cast<size_t>(size));
  }
}

}  // namespace allsum::test
