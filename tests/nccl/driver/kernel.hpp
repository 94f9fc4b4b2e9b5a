// Makes the kernel misbehave, by standing between the plugin and libc. DRIVER_KERNEL names the mischief:
//
//   refuse-options    every optional socket option fails
//   refuse-pinning    zero-copy sends fail with ENOBUFS
//   refuse-zero-copy  zero-copy sends fail with EFAULT
//   true-zero-copy    notifications do not say that the kernel copied, as with a real card
//   slow-socket       the first data socket is held to 1 MB/s
//   trickle           sends take a few bytes at a time
#pragma once

namespace allsum::driver {

// While held, the plugin finds no zero-copy notification.
void hold_notifications(bool held);
// The calls of send and sendmsg that this thread has made.
int sends_by_this_thread();

}  // namespace allsum::driver
