"""A communicator for a group's calls on CPU tensors."""

from collections.abc import Sequence
from typing import Any

from allsum._backend.steps import Step
from allsum._call import Call
from allsum._communicator import Communicator, make_options
from allsum._counters import CounterSet
from allsum._errors import Error
from allsum._handle import Explain


class HostCommunicator(Communicator):
    """Its failures and its traffic are its group's."""

    explain: Explain | None = None  # set while it belongs to a group

    def __init__(self, explain: Explain, counter_set: CounterSet, **options: Any) -> None:
        self.explain, self._parent_counters = explain, counter_set
        self._connect("comm_create", make_options(**options))

    def post(self, steps: Sequence[Step]) -> Call:
        """Gives the last step's call, which ends after the others and so holds the tensors of all."""
        for step in steps[:-1]:
            self._post(step.kind, *step.arguments())
        return self._post(steps[-1].kind, *steps[-1].arguments(), buffers=steps)

    def shrunk(self) -> "HostCommunicator":
        """Unlike `shrink` it leaves this one ended, so that no late call of its group reaches the next."""
        successor = HostCommunicator.__new__(HostCommunicator)
        successor._parent_counters = self._parent_counters
        with self._posting:
            handle = self._handle.next_generation("comm_shrink", successor._explain)
        assert handle
        successor._start(handle)
        return successor

    def _explain(self, error: Error) -> Exception:
        return self.explain(error) if self.explain else error
