"""Ctrl-C during a wait for a future."""

import os
import signal
import threading
import time
from collections.abc import Callable

# How long after Ctrl-C a future may still finish by itself.
_GRACE_SECONDS = 1.0


class Interrupts:
    def __init__(self) -> None:
        self.unfinished: dict[object, Callable[[str], None]] = {}  # each future, and how to make it fail
        self._wakeup: int | None = None

    def watch_for_ctrl_c(self) -> None:
        """Makes Ctrl-C fail the unfinished futures, which alone ends a wait in C++ such as DDP's.

        Python's wakeup descriptor reports the signal without a handler of ours. If the program already uses
        that descriptor, this does nothing.
        """
        if self._wakeup is not None or threading.current_thread() is not threading.main_thread():
            return
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        if (theirs := signal.set_wakeup_fd(writer, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(theirs)
            os.close(reader)
            os.close(writer)
            return
        self._wakeup = writer
        threading.Thread(target=self._listen, args=[reader], name="allsum-ctrl-c", daemon=True).start()

    def reset_after_fork(self) -> None:
        """A forked child has no listener, and its signals must not reach the parent's."""
        if self._wakeup is not None and (current := signal.set_wakeup_fd(-1)) != self._wakeup:
            signal.set_wakeup_fd(current)
        Interrupts.__init__(self)

    def _listen(self, reader: int) -> None:
        while numbers := os.read(reader, 64):
            # A program with a handler of its own may mean to finish the step first.
            if (
                signal.SIGINT not in numbers
                or signal.getsignal(signal.SIGINT) is not signal.default_int_handler
            ):
                continue
            waiting = self.unfinished.copy()
            time.sleep(_GRACE_SECONDS)
            for future, abort in waiting.items():
                if future in self.unfinished:
                    abort("interrupted by Ctrl-C")


interrupts = Interrupts()
os.register_at_fork(after_in_child=interrupts.reset_after_fork)
