#include "tests/support/reducer.hpp"

#include <poll.h>

#include <array>
#include <csignal>
#include <iostream>
#include <stdexcept>

#include "common/net/socket.hpp"

namespace allsum::test {

Reducer::Reducer(std::vector<std::string> flags, Environment environment)
    : flags_(std::move(flags)), environment_(std::move(environment)) {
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
  std::vector<std::string> command = {built("bin/allsum-server"), "--listen", address_, "--metrics",
                                      "127.0.0.1:0"};
  command.insert(command.end(), flags_.begin(), flags_.end());
  process_.emplace(command, environment_);
  address_ = address_after("listening on ");
  metrics_address_ = address_after("metrics on ");
}

std::string Reducer::address_after(const std::string& words) {
  process_->wait_for_output(words);
  const std::string log = process_->err();
  const size_t start = log.find(words) + words.size();
  return log.substr(start, log.find_first_of(" \n", start) - start);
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
