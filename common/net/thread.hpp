#pragma once

#include <functional>
#include <thread>

namespace allsum::net {

// A thread that takes none of the host process's signals and none of its floating-point modes.
// `name` is a literal of at most 15 characters.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace allsum::net
