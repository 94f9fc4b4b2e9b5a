"""Turns one of torch's collectives into calls of the library."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from allsum._backend.tensors import Element, is_plain, plain_copy, plain_like, span_of
from allsum._native import COLLECTIVES

# A list of tensors takes a call for each rank. For parts this small, one call and a copy cost less.
MOST_JOINED_BYTES = 16 << 10


@dataclass
class Step:
    kind: str  # a key of COLLECTIVES
    source: Tensor | None
    target: Tensor | None
    count: int
    dtype: int
    op: int
    root: int

    def arguments(self) -> list[int | None]:
        buffers = [None if tensor is None else tensor.data_ptr() for tensor in (self.source, self.target)]
        return [*buffers, self.count, *(getattr(self, name) for name in COLLECTIVES[self.kind])]


class Plan:
    """The steps use the caller's own memory wherever it is plain, and a stand-in for the rest."""

    def __init__(self, rank: int, size: int, element: Element) -> None:
        self._rank, self._size, self._element = rank, size, element
        self.steps: list[Step] = []
        self.copies: list[tuple[Tensor, Tensor]] = []  # (to, from), once the steps are done

    def copy_back(self) -> None:
        if self.copies:
            # Any thread may get here, and the tensors may be parameters or made for inference.
            with torch.inference_mode():
                for target, source in self.copies:
                    target.copy_(source)

    def all_reduce(self, tensor: Tensor) -> None:
        self._add("allreduce", *self._in_place(tensor), tensor)

    def reduce(self, tensor: Tensor, root: int) -> None:
        self._check_root(root)
        source, target = self._in_place(tensor) if root == self._rank else (self._source(tensor), None)
        self._add("reduce", source, target, tensor, root)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._check_root(root)
        source = self._source(tensor) if root == self._rank else None
        self._add("broadcast", source, self._target(tensor) if source is None else source, tensor, root)

    def all_gather(self, whole: Tensor, part: Tensor) -> None:
        self._check_parts("output", whole, part)
        source, target = self._source(part), self._target(whole)
        if self._clash(source, target, self._rank * part.nbytes):
            source = plain_copy(source)
        self._add("allgather", source, target, part)

    def reduce_scatter(self, part: Tensor, whole: Tensor) -> None:
        self._check_parts("input", whole, part)
        source, target = self._source(whole), self._target(part)
        if self._clash(target, source, self._rank * part.nbytes):
            source = plain_copy(source)
        self._add("reduce_scatter", source, target, part)

    def all_gather_list(self, parts: Sequence[Tensor], own: Tensor) -> None:
        if self._check_list_and_join("output", parts, own):
            whole = torch.empty((self._size, own.numel()), dtype=own.dtype, device=own.device)
            self.copies += [(part, row.view(part.shape)) for part, row in zip(parts, whole, strict=True)]
            self.all_gather(whole, own)
            return
        source, targets = self._source(own), [self._target(part) for part in parts]
        if self._clash_in_list(source, targets):
            source = plain_copy(source)
        for root, target in enumerate(targets):
            self._add("broadcast", source if root == self._rank else None, target, target, root)

    def reduce_scatter_list(self, own: Tensor, parts: Sequence[Tensor]) -> None:
        if self._check_list_and_join("input", parts, own):
            self.reduce_scatter(own, torch.cat([part.detach().reshape(-1) for part in parts]))
            return
        sources = [self._source(part) for part in parts]
        target = self._target(own, apart=self._clash_in_list(own, sources))
        for root, source in enumerate(sources):
            self._add("reduce", source, target if root == self._rank else None, source, root)

    def _add(
        self, kind: str, source: Tensor | None, target: Tensor | None, counted: Tensor, root: int = 0
    ) -> None:
        count = counted.nbytes // self._element.size
        self.steps.append(Step(kind, source, target, count, self._element.dtype, self._element.op, root))

    def _source(self, tensor: Tensor) -> Tensor:
        if self._element.factor is not None:
            return plain_copy(tensor).mul_(self._element.factor)
        return tensor if is_plain(tensor) else plain_copy(tensor)

    def _target(self, tensor: Tensor, apart: bool = False) -> Tensor:
        if is_plain(tensor) and not apart:
            return tensor
        return self._standing_in(plain_like(tensor), tensor)

    def _in_place(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        source = self._source(tensor)
        return source, (tensor if is_plain(tensor) else self._standing_in(source, tensor))

    def _standing_in(self, stand_in: Tensor, tensor: Tensor) -> Tensor:
        if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
            raise ValueError(
                "allsum: cannot write to an expanded tensor, whose elements share memory; clone it"
            )
        self.copies.append((tensor, stand_in))
        return stand_in

    @staticmethod
    def _clash(part: Tensor, whole: Tensor, offset: int) -> bool:
        """Whether they overlap in another way than the library's form of "in place"."""
        return span_of(part).overlaps(span_of(whole)) and part.data_ptr() != whole.data_ptr() + offset

    def _clash_in_list(self, own: Tensor, parts: Sequence[Tensor]) -> bool:
        span = span_of(own)
        return any(
            span.overlaps(span_of(part)) and (rank != self._rank or span != span_of(part))
            for rank, part in enumerate(parts)
        )

    def _check_root(self, root: int) -> None:
        if not 0 <= root < self._size:
            raise ValueError(f"allsum: root {root} is not one of the group's {self._size} ranks")

    def _check_parts(self, role: str, whole: Tensor, part: Tensor) -> None:
        if whole.numel() != self._size * part.numel():
            raise ValueError(
                f"allsum: the {role} has {whole.numel()} elements, "
                f"but {self._size} ranks with {part.numel()} each make {self._size * part.numel()}"
            )

    def _check_list_and_join(self, role: str, parts: Sequence[Tensor], own: Tensor) -> bool:
        """Gives whether to join the parts into one call."""
        if len(parts) != self._size:
            raise ValueError(f"allsum: the {role} list has {len(parts)} tensors for {self._size} ranks")
        if parts[self._rank].numel() != own.numel():
            raise ValueError(
                f"allsum: this rank's tensor in the {role} list has {parts[self._rank].numel()} elements, "
                f"but its own has {own.numel()}"
            )
        return own.nbytes <= MOST_JOINED_BYTES and all(part.numel() == own.numel() for part in parts)
