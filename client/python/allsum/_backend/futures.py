"""Completes a group's futures on CPU tensors, on a few threads."""

import threading
from collections.abc import Callable

from allsum._backend.hooks import this_thread, watch_for_hooks
from allsum._backend.interrupts import interrupts
from allsum._backend.tasks import TaskQueue

# Callbacks that take long may be waiting for a later future, so the next ones start beside them: soon while
# few are running, and otherwise slowly.
_FEW_THREADS, _SOON_SECONDS, _SLOWLY_SECONDS = 4, 0.02, 1.0


class _Nesting(threading.local):
    depth = 0  # 1 in a future's callback, 2 in that of a future which such a callback asked for, and so on


_nesting = _Nesting()


class Futures:
    def __init__(self, abort: Callable[[str], None], check: Callable[[], None]) -> None:
        """`check` raises once the group has ended."""
        self._abort, self.check = abort, check
        # A callback's own futures take the other queue, since its queue is waiting for it.
        self._waiters = TaskQueue("futures"), TaskQueue("futures")
        self._callbacks, self._transfers = _Threads("callbacks", True), _Threads("transfer", False)
        self.outcomes = TaskQueue("outcomes")  # for Work.get_future_result
        interrupts.watch_for_ctrl_c()
        watch_for_hooks()

    def complete(self, wait: Callable[[], None], finish: Callable[[], object], is_collective: bool) -> None:
        """Calls `wait` and then `finish`, which runs the future's callbacks. Neither may raise."""
        hook, depth, has_returned = (
            this_thread.hook if is_collective else None,
            _nesting.depth,
            threading.Event(),
        )

        def run_callbacks() -> None:
            this_thread.hook, _nesting.depth = hook, depth + 1
            finish()
            this_thread.hook = None
            if hook:
                hook.count(-1)

        def task() -> None:
            wait()
            del interrupts.unfinished[finish]
            running = self._callbacks.start(run_callbacks, has_returned.set)
            has_returned.wait(_SOON_SECONDS if running < _FEW_THREADS else _SLOWLY_SECONDS)

        if hook:
            hook.count(1)
        interrupts.unfinished[finish] = self._abort
        if is_collective:
            self._waiters[depth % 2].submit(task)
        else:
            self._transfers.start(task)  # Gloo ends these only inside a wait, and in any order


class _Threads:
    """Starts each task at once, on an idle thread if there is one."""

    def __init__(self, name: str, holds_up_exit: bool) -> None:
        self._name, self._holds_up_exit = name, holds_up_exit
        self._idle: list[TaskQueue] = []
        self._busy: set[TaskQueue] = set()

    def start(self, task: Callable[[], None], once_idle: Callable[[], None] = lambda: None) -> int:
        """Gives the number of tasks that are running."""
        try:
            thread = self._idle.pop()
        except IndexError:
            thread = TaskQueue(self._name, self._holds_up_exit)

        def run() -> None:
            task()
            self._busy.discard(thread)
            self._idle.append(thread)
            once_idle()

        self._busy.add(thread)
        thread.submit(run)
        return len(self._busy)
