"""A collective that has been posted to the library, and its outcome."""

import math
import time
from copy import copy

from allsum._handle import Handle, slice_before


class Call:
    """A collective that has been posted. Its buffers are the library's until it has ended."""

    def __init__(self, handle: Handle, buffers: object, is_small: bool) -> None:
        self._handle, self._buffers, self._is_small = handle, buffers, is_small
        self._ticket = 0
        self._is_good = False
        self._failure: Exception | None = None

    @property
    def number(self) -> int:
        """Its place among the calls of its generation, from 1."""
        return self._ticket

    def done(self) -> bool:
        """Whether the result is there. Raises Error if the call has failed."""
        return self._poll(0)

    def wait(self, timeout: float | None = None) -> None:
        """Raises Error if the call fails. After a TimeoutError it is still in flight."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self._poll(slice_before(deadline)):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"allsum: the call is still in flight after {timeout:g} s")

    def _poll(self, seconds: float) -> bool:
        if not self._is_good and not self._failure:
            try:
                if self._is_small and seconds:
                    self._is_small = False
                    self._handle.spin(self._ticket)
                if not self._handle.wait(self._ticket, seconds):
                    return False
                self._is_good = True
            except RuntimeError as error:
                # Another thread may have stored the outcome and then closed the communicator.
                self._failure = self._failure or copy(error)
            self._buffers = None
        if self._failure and not self._is_good:
            raise copy(self._failure)
        return True

    def _has_ended(self) -> bool:
        try:
            return self._is_good or self._poll(0)
        except RuntimeError:
            return True
