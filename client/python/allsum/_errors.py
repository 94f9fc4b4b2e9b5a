"""The exceptions for a communicator that has failed."""

from collections.abc import Iterable


class Error(RuntimeError):
    """The communicator has ended. Its later calls raise the same."""

    def __init__(
        self,
        message: str,
        status: str = "aborted",
        ranks: Iterable[int] = (),
        reducer: str | None = None,
        call: int | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status  # as allsum_status_name gives it, such as "peer lost"
        self.ranks = tuple(ranks)  # those to blame
        self.reducer = reducer  # the address of the one that refused or failed
        self.call = call  # the number of the call that timed out, or that the ranks disagree on


class PeerLost(Error):
    """Another rank died, left or aborted. The others can go on after `Communicator.shrink`."""
