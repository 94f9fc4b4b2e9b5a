"""The exception that the backend raises."""

from collections.abc import Iterable

from torch.distributed import DistBackendError


def backend_error(
    text: str, ranks: Iterable[int] = (), reducer: str | None = None, call: int = 0
) -> Exception:
    """`ranks` are global ones. Raise a copy of a stored error, or its traceback would keep tensors alive."""
    error: Exception = DistBackendError(f"allsum: {text}")
    vars(error).update(ranks=tuple(sorted(ranks)), reducer=reducer, call=call or None)
    return error
