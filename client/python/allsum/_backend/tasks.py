"""Threads that exist only while they have work."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable

_LINGER_SECONDS = 5


class TaskQueue:
    """Runs tasks one at a time, in order. The standard executor would hold up the program's exit for them."""

    def __init__(self, name: str, holds_up_exit: bool = True) -> None:
        self._name, self.holds_up_exit = name, holds_up_exit
        self._changed = threading.Condition()
        self._tasks: deque[Callable[[], object]] = deque()  # the first one is running
        self._has_thread = False

    def is_idle(self) -> bool:
        return not self._tasks

    def submit(self, task: Callable[[], object]) -> None:
        """`task` must not raise."""
        with self._changed:
            if not self._has_thread:
                threading.Thread(target=self._serve, name=f"allsum-{self._name}", daemon=True).start()
                self._has_thread = True
                _served.add(self)
            self._tasks.append(task)
            self._changed.notify()

    def _serve(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._tasks, _LINGER_SECONDS):
                    self._has_thread = False
                    _served.discard(self)
                    return
            self._tasks[0]()
            self._tasks[0] = _nothing  # what the task holds is freed before the queue counts as idle
            self._tasks.popleft()


def _nothing() -> None:
    pass


_served: set[TaskQueue] = set()
os.register_at_fork(after_in_child=_served.clear)


def wait_until_all_are_idle(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (
        not all(queue.is_idle() for queue in list(_served) if queue.holds_up_exit)
        and time.monotonic() < deadline
    ):
        time.sleep(0.001)
