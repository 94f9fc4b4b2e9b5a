"""Completes a group's futures on CPU tensors, one at a time and in order."""

import threading
import time
from collections.abc import Callable

import torch

from allsum._backend.interrupts import interrupts
from allsum._backend.sequencer import Sequencer, Turn, this_thread
from allsum._backend.tasks import TaskQueue

# A callback that neither computes nor waits for a call through these checks is waiting for a later future.
_STALLED_CHECKS, _CHECK_SECONDS = 50, 0.02


class Futures:
    def __init__(self, sequencer: Sequencer, abort: Callable[[str], None]) -> None:
        self._sequencer, self._abort = sequencer, abort
        self._waiter = TaskQueue("futures")
        self._idle: list[TaskQueue] = []  # threads for callbacks
        self._has_stalled = False
        self.outcomes = TaskQueue("outcomes")  # for Work.get_future_result
        interrupts.watch_for_ctrl_c()

    def complete(self, wait: Callable[[], None], finish: Callable[[], object], is_collective: bool) -> None:
        """Calls `wait` and then `finish`, which runs the future's callbacks. Neither may raise."""
        if not is_collective:
            queue = TaskQueue("transfer")  # Gloo's sends and receives end only inside a wait, in any order
        elif self._may_chain():
            queue = self._sequencer.queue
        else:
            queue = self._waiter

        def task() -> None:
            wait()
            del interrupts.unfinished[finish]
            self._run_callbacks(Turn(queue), finish)

        interrupts.unfinished[finish] = self._abort
        queue.submit(task)

    def _may_chain(self) -> bool:
        """A DDP hook such as PowerSGD makes calls from its futures' callbacks, while the backward pass goes
        on to the next bucket. All ranks have one order only if that bucket waits for the callbacks. A rank
        that has joined runs the same hooks outside a backward pass.
        """
        in_backward = torch._C._current_graph_task_id() != -1
        return not self._has_stalled and (in_backward or self._sequencer.callbacks_make_calls)

    def _run_callbacks(self, turn: Turn, finish: Callable[[], object]) -> None:
        """On another thread, so that this one can go on if they block."""
        clock: list[int] = []

        def run() -> None:
            clock.append(time.pthread_getcpuclockid(threading.get_ident()))
            this_thread.turn = turn
            finish()
            this_thread.turn = None
            has_returned.set()
            turn.is_over.set()

        has_returned = threading.Event()
        callbacks = self._take_idle_thread()
        callbacks.submit(run)
        used, idle_checks = -1.0, 0
        while idle_checks < (1 if self._has_stalled else _STALLED_CHECKS):
            if turn.is_over.wait(_CHECK_SECONDS):
                break
            before, used = used, _cpu_seconds(clock)
            idle_checks = idle_checks + 1 if clock and used == before and not turn.waits else 0
        turn.is_over.set()
        if has_returned.is_set():
            self._idle.append(callbacks)
        else:
            self._has_stalled = True

    def _take_idle_thread(self) -> TaskQueue:
        try:
            return self._idle.pop()
        except IndexError:
            return TaskQueue("callbacks")


def _cpu_seconds(clock: list[int]) -> float:
    try:
        return time.clock_gettime(clock[0])
    except (IndexError, OSError):  # the thread has not begun, or has ended
        return -1
