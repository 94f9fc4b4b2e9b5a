#pragma once

#include <functional>
#include <thread>

namespace allsum::net {

// Starts a thread with signals blocked and the default floating-point environment, whatever the calling
// application has set. `name` is a literal of at most 15 characters.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace allsum::net
