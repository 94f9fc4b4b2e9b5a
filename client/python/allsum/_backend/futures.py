"""Threads that complete torch's futures, and Ctrl-C during a wait for a future."""

import os
import queue
import signal
import threading
import time
from collections.abc import Callable

# How long after Ctrl-C a future may still finish by itself.
_GRACE_SECONDS = 1.0


class FutureThreads:
    """A thread for each unfinished future, since one's callback may wait for another. Threads are reused."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._unfinished: dict[Callable[[], object], Callable[[str], None]] = {}
        self._threads = 0
        self._wakeup: int | None = None

    def submit(self, task: Callable[[], object], abort: Callable[[str], None]) -> None:
        """`abort` must make the task end."""
        with self._changed:
            self._unfinished[task] = abort
            if self._threads < len(self._unfinished):
                threading.Thread(target=self._serve, name="allsum-future", daemon=True).start()
                self._threads += 1
        self._tasks.put(task)

    def wait_until_idle(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._unfinished, seconds)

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
        """A forked child has none of the threads, and its signals must not reach the parent's listener."""
        if self._wakeup is not None and (current := signal.set_wakeup_fd(-1)) != self._wakeup:
            signal.set_wakeup_fd(current)
        FutureThreads.__init__(self)

    def _serve(self) -> None:
        while True:
            task = self._tasks.get()
            try:
                task()
            finally:
                with self._changed:
                    del self._unfinished[task], task
                    self._changed.notify_all()

    def _listen(self, reader: int) -> None:
        while numbers := os.read(reader, 64):
            # A program with a handler of its own may mean to finish the step first.
            if (
                signal.SIGINT not in numbers
                or signal.getsignal(signal.SIGINT) is not signal.default_int_handler
            ):
                continue
            with self._changed:
                waiting = dict(self._unfinished)
            time.sleep(_GRACE_SECONDS)
            for task, abort in waiting.items():
                if task in self._unfinished:
                    abort("interrupted by Ctrl-C")


future_threads = FutureThreads()
os.register_at_fork(after_in_child=future_threads.reset_after_fork)
