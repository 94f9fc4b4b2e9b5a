// Injects faults by intercepting the plugin's socket calls to libc. DRIVER_KERNEL names the fault:
//
//   refuse-options    every optional socket option fails
//   refuse-pinning    zero-copy sends fail with ENOBUFS
//   refuse-zero-copy  zero-copy sends fail with EFAULT
//   true-zero-copy    notifications do not say that the kernel copied, as with a real card
//   trickle           sends take a few bytes at a time
#pragma once

#include <atomic>
#include <cstddef>

namespace allsum::driver {

// While set, the plugin finds no zero-copy notification.
inline std::atomic<bool> notifications_held;
// While set, a send on the first data socket blocks. Notify after clearing it.
inline std::atomic<bool> first_data_socket_held;
// The bytes that sendmsg has taken or is blocked on.
inline std::atomic<size_t> bytes_offered;
// Calls of send and sendmsg.
inline thread_local int sends_by_this_thread = 0;

}  // namespace allsum::driver
