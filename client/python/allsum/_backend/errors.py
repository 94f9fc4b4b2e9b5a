"""The exceptions that the backend raises."""

from collections.abc import Iterable

from torch.distributed import DistBackendError


def backend_error(
    text: str, ranks: Iterable[int] = (), reducer: str | None = None, call: int | None = None
) -> Exception:
    """`ranks` are global ones. Raise a copy of a stored error, or its traceback would keep tensors alive."""
    error: Exception = DistBackendError(f"allsum: {text}")
    vars(error).update(ranks=tuple(sorted(ranks)), reducer=reducer, call=call)
    return error


class BadArgument(ValueError, RuntimeError):
    """NCCL's backend raises the first of these and Gloo's mostly the second, so programs catch either."""

    def __init__(self, text: str) -> None:
        # `copy` makes an exception anew from its message, which has the prefix by then.
        super().__init__(text if text.startswith("allsum: ") else f"allsum: {text}")


class BadType(BadArgument, TypeError):
    """For tensors of the wrong type, NCCL's backend raises a TypeError."""
