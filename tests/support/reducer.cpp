#include "tests/support/reducer.hpp"

#include <csignal>
#include <filesystem>
#include <iostream>
#include <sstream>
#include <stdexcept>

#include "common/base/text.hpp"
#include "common/net/socket.hpp"
#include "tests/support/raw_connection.hpp"

namespace allsum::test {
namespace {

// Bound and not listening, so the port refuses connections while its reducer is down, and the kernel gives it
// to no test that runs beside this one.
net::Fd reserve_port() {
  const net::Address any_port = net::resolve_numeric({"127.0.0.1", 0}).at(0);
  net::Fd holder(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!net::set_option(holder, SOL_SOCKET, SO_REUSEADDR, 1) ||
      bind(holder.get(), any_port.get(), any_port.size) != 0)
    throw std::runtime_error("cannot reserve a port for a reducer");
  return holder;
}

}  // namespace

Reducer::Reducer(std::vector<std::string> flags, Environment environment, std::vector<std::string> wrapper)
    : flags_(std::move(flags)),
      environment_(std::move(environment)),
      wrapper_(std::move(wrapper)),
      reserved_port_(reserve_port()),
      address_(net::to_string(net::local_address(reserved_port_))) {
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
  RawConnection connection(metrics_address_);
  connection.send_bytes("GET " + path + " HTTP/1.1\r\nHost: test\r\n\r\n");
  return connection.await_close();
}

std::string Reducer::thread_file(const std::string& thread, const std::string& name) const {
  std::string text;
  for (const auto& task : std::filesystem::directory_iterator(cat("/proc/", process_->pid(), "/task"))) {
    if (read_file(task.path() / "comm").starts_with(thread)) text += read_file(task.path() / name);
  }
  return text;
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

}  // namespace allsum::test
