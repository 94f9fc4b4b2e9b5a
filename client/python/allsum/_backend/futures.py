"""Completes a group's futures on CPU tensors, in order and on a few threads."""

import threading
import time
from collections.abc import Callable

import torch

from allsum._backend.interrupts import interrupts
from allsum._backend.sequencer import Sequencer, Turn, this_thread
from allsum._backend.tasks import TaskQueue

# A callback that does not compute may be waiting for a later future. After so many checks the next goes on.
_CHECK_SECONDS, _FEW_CHECKS, _MANY_CHECKS = 0.02, 1, 50
_FEW_THREADS = 4
_MOST_STALLED_TURNS = 3


class Futures:
    def __init__(self, sequencer: Sequencer, abort: Callable[[str], None], check: Callable[[], None]) -> None:
        """`check` raises once the group has ended."""
        self._sequencer, self._abort, self.check = sequencer, abort, check
        # A callback's own futures take the other queue, since its queue is waiting for it.
        self._waiters = TaskQueue("futures"), TaskQueue("futures")
        self._idle: list[TaskQueue] = []  # threads for callbacks
        self._running: set[TaskQueue] = set()
        self._stalled_turns = 0
        self.outcomes = TaskQueue("outcomes")  # for Work.get_future_result
        interrupts.watch_for_ctrl_c()

    def complete(self, wait: Callable[[], None], finish: Callable[[], object], is_collective: bool) -> None:
        """Calls `wait` and then `finish`, which runs the future's callbacks. Neither may raise."""
        turn, depth = this_thread.turn if is_collective else None, this_thread.depth
        takes_turn = is_collective and depth == 0 and self._may_chain()
        if takes_turn:
            queue, turn = self._sequencer.queue, Turn(self._sequencer.queue)
        elif is_collective:
            queue = self._waiters[depth % 2]
        else:
            queue = TaskQueue(
                "transfer", holds_up_exit=False
            )  # Gloo ends these only inside a wait, in any order

        def task() -> None:
            wait()
            del interrupts.unfinished[finish]
            self._run_callbacks(finish, turn, depth + 1, takes_turn)

        if turn:
            turn.futures.append(None)
        interrupts.unfinished[finish] = self._abort
        queue.submit(task)

    def _may_chain(self) -> bool:
        """A DDP hook such as PowerSGD makes calls from its futures' callbacks, while the backward pass goes
        on to the next bucket. All ranks have one order only if that bucket waits for the callbacks. A rank
        that has joined runs the same hooks outside a backward pass.
        """
        in_backward = torch._C._current_graph_task_id() != -1
        return self._sequencer.callbacks_make_calls or (
            in_backward and self._stalled_turns < _MOST_STALLED_TURNS
        )

    def _run_callbacks(
        self, finish: Callable[[], object], turn: Turn | None, depth: int, owns_turn: bool
    ) -> None:
        """On another thread, so that this one can go on if they block."""
        thread, has_returned, clock = self._take_thread(), threading.Event(), _CpuClock()

        def run() -> None:
            clock.follow_this_thread()
            this_thread.turn, this_thread.depth = turn, depth
            finish()
            this_thread.turn = None
            self._running.discard(thread)
            self._idle.append(thread)
            has_returned.set()
            if turn:
                turn.end_future()

        thread.submit(run)
        if turn and owns_turn:

            def has_calls_of_its_own() -> bool:
                return bool(turn.waits) or len(turn.futures) > 1 or has_returned.is_set()

            if not clock.wait(turn.is_over, _MANY_CHECKS, has_calls_of_its_own):
                self._stalled_turns += 1
                turn.is_over.set()
        else:
            clock.wait(has_returned, _FEW_CHECKS if len(self._running) < _FEW_THREADS else _MANY_CHECKS)

    def _take_thread(self) -> TaskQueue:
        try:
            thread = self._idle.pop()
        except IndexError:
            thread = TaskQueue("callbacks")
        self._running.add(thread)
        return thread


class _CpuClock:
    """The CPU time of the thread that runs a future's callbacks."""

    def __init__(self) -> None:
        self._id: int | None = None

    def follow_this_thread(self) -> None:
        self._id = time.pthread_getcpuclockid(threading.get_ident())

    def wait(self, event: threading.Event, checks: int, is_busy: Callable[[], bool] = lambda: False) -> bool:
        """Gives False if the clock stands still through `checks` checks first."""
        used, still = None, 0
        while not event.wait(_CHECK_SECONDS):
            before, used = used, self._read()
            still = still + 1 if used is not None and used == before and not is_busy() else 0
            if still == checks:
                return False
        return True

    def _read(self) -> float | None:
        try:
            return None if self._id is None else time.clock_gettime(self._id)
        except OSError:  # the thread has ended
            return None
