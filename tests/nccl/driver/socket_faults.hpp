// Injects faults by intercepting the plugin's socket calls to libc. DRIVER_KERNEL names the fault:
//
//   refuse-options    every optional socket option fails
//   refuse-pinning    zero-copy sends fail with ENOBUFS
//   refuse-zero-copy  zero-copy sends fail with EFAULT
//   true-zero-copy    notifications do not say that the kernel copied, as with a real card
//   trickle           sends take a few bytes at a time
#pragma once

#include <cstddef>

namespace allsum::driver {

// While held, the plugin finds no zero-copy notification.
void hold_notifications(bool held);
// While held, a send on the first data socket blocks.
void hold_first_data_socket(bool held);
// The bytes that sendmsg has taken or is blocked on, since hold_first_data_socket was last called.
size_t bytes_offered();
// The calls of send and sendmsg that this thread has made.
int sends_by_this_thread();

}  // namespace allsum::driver
