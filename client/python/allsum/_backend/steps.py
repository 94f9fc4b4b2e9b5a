"""Turns one of torch's collectives into calls of the library."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from allsum._backend.errors import BadArgument
from allsum._backend.tensors import (
    Copy,
    check_writable,
    copy_all,
    is_plain,
    overlapping_pairs,
    plain_like,
    span_of,
)
from allsum._backend.wires import wire_of_whole
from allsum._elements import Element
from allsum._native import COLLECTIVES, op_on_wire

# A list of tensors normally takes a call for each rank. Up to this size, one call and a copy cost less.
MAX_JOINED_BYTES = 16 << 10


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
        source = None if self.source is None else self.source.data_ptr()
        target = None if self.target is None else self.target.data_ptr()
        return [source, target, self.count, *[getattr(self, name) for name in COLLECTIVES[self.kind]]]

    def is_in_place(self, rank: int) -> bool:
        """Whether its buffers overlap in the one way that the library allows."""
        if self.source is None or self.target is None:
            return False
        part, whole = sorted((self.source, self.target), key=lambda tensor: tensor.nbytes)
        offset = rank * part.nbytes if self.kind in ("allgather", "reduce_scatter") else 0
        return bool(part.data_ptr() == whole.data_ptr() + offset)


# One collective of a possibly coalesced call: its tensors, and the method of Steps that takes them.
Part = tuple[Sequence[Tensor], Callable[..., None]]


class Steps(list[Step]):
    """The library calls for one torch call. A tensor that is not plain, or is aliased, gets a temporary.

    The effect is that of reading all inputs and then writing the outputs in order. Ranks may differ in layout
    and in aliases, so neither changes the steps that the reducers see. Making them checks the arguments, and
    reads no tensor yet.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        parts: Sequence[Part],
        elements: Sequence[tuple[Element, Any]],
        usual_wire: str,
        named_wire: str | None,
    ) -> None:
        super().__init__()
        self._rank, self._size = rank, size
        self._usual_wire, self._named_wire = usual_wire, named_wire
        self._input_copies: list[Copy] = []
        self._scalings: list[tuple[Tensor, Any]] = []
        self.copies: list[Copy] = []  # due once the steps are done
        self._copy_positions: list[int] = []  # for each step, where a copy-back of its target would go
        for (tensors, fill), element in zip(parts, elements, strict=True):
            self._element, self._factor = element
            fill(self, *tensors)
        for index in sorted(self._steps_with_aliased_targets(), reverse=True):
            step = self[index]
            assert step.target is not None
            self.copies.insert(
                self._copy_positions[index], (step.target, temporary := plain_like(step.target))
            )
            step.target = temporary

    def read_inputs(self) -> None:
        """Due before the steps are posted."""
        copy_all(self._input_copies)
        for temporary, factor in self._scalings:
            with torch.inference_mode():
                temporary.mul_(factor)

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
        self._add("allgather", self._source(part), self._target(whole), part)

    def reduce_scatter(self, part: Tensor, whole: Tensor) -> None:
        self._check_parts("input", whole, part)
        self._add("reduce_scatter", self._source(whole), self._target(part), part)

    def all_gather_list(self, own: Tensor, *parts: Tensor) -> None:
        if self._check_list_and_join("output", parts, own):
            whole = torch.empty((self._size, own.numel()), dtype=own.dtype, device=own.device)
            self.copies += [(part, row.view(part.shape)) for part, row in zip(parts, whole, strict=True)]
            self.all_gather(whole, own)
            return
        for root, part in enumerate(parts):
            source = self._source(own) if root == self._rank else None
            self._add("broadcast", source, self._target(part), part, root)

    def reduce_scatter_list(self, own: Tensor, *parts: Tensor) -> None:
        if self._check_list_and_join("input", parts, own):
            whole = torch.empty((self._size, own.numel()), dtype=own.dtype, device=own.device)
            self._input_copies += [
                (row.view(part.shape), part) for part, row in zip(parts, whole, strict=True)
            ]
            self.reduce_scatter(own, whole)
            return
        wire = wire_of_whole(self._usual_wire, self._element, sum(part.nbytes for part in parts))
        for root, part in enumerate(parts):
            target = self._target(own) if root == self._rank else None
            self._add("reduce", self._source(part), target, part, root, wire)

    def _add(
        self,
        kind: str,
        source: Tensor | None,
        target: Tensor | None,
        counted: Tensor,
        root: int = 0,
        wire: str | None = None,
    ) -> None:
        count = counted.nbytes // self._element.size
        op = op_on_wire(self._element.op, self._named_wire or wire)
        self.append(Step(kind, source, target, count, self._element.dtype, op, root))
        self._copy_positions.append(len(self.copies))

    def _source(self, tensor: Tensor) -> Tensor:
        if self._factor is None and is_plain(tensor):
            return tensor
        temporary = plain_like(tensor)
        self._input_copies.append((temporary, tensor))
        if self._factor is not None:
            self._scalings.append((temporary, self._factor))
        return temporary

    def _target(self, tensor: Tensor) -> Tensor:
        return tensor if is_plain(tensor) else self._copy_back_from(plain_like(tensor), tensor)

    def _in_place(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        source = self._source(tensor)
        return source, (
            tensor if source is tensor or is_plain(tensor) else self._copy_back_from(source, tensor)
        )

    def _copy_back_from(self, temporary: Tensor, tensor: Tensor) -> Tensor:
        check_writable(tensor)
        self.copies.append((tensor, temporary))
        return temporary

    def _steps_with_aliased_targets(self) -> set[int]:
        """Steps overlap in time, so none may write what another reads or writes."""
        if len(self) == 1 and self[0].source is self[0].target:
            return set()
        # (tensor, index of its step, whether the step writes it)
        buffers = [(target, -1, False) for target, _ in self.copies] + [
            (tensor, index, written)
            for index, step in enumerate(self)
            for tensor, written in ((step.source, False), (step.target, True))
            if tensor is not None
        ]
        aliased: set[int] = set()
        for pair in overlapping_pairs([span_of(tensor) for tensor, _, _ in buffers]):
            writers = {buffers[at][1] for at in pair if buffers[at][2]}
            one, other = (buffers[at][1] for at in pair)
            if writers and not (one == other and self[one].is_in_place(self._rank)):
                aliased |= writers
        return aliased

    def _check_root(self, root: int) -> None:
        if not 0 <= root < self._size:
            raise BadArgument(f"root {root} is not one of the group's {self._size} ranks")

    def _check_parts(self, role: str, whole: Tensor, part: Tensor) -> None:
        if whole.numel() != self._size * part.numel():
            raise BadArgument(
                f"the {role} has {whole.numel()} elements, "
                f"but {self._size} ranks with {part.numel()} each make {self._size * part.numel()}"
            )

    def _check_list_and_join(self, role: str, parts: Sequence[Tensor], own: Tensor) -> bool:
        """Checks the list, and returns whether to join its parts into one call."""
        if len(parts) != self._size:
            raise BadArgument(f"the {role} list has {len(parts)} tensors for {self._size} ranks")
        if parts[self._rank].numel() != own.numel():
            raise BadArgument(
                f"this rank's tensor in the {role} list has {parts[self._rank].numel()} elements, "
                f"but its own has {own.numel()}"
            )
        return own.nbytes <= MAX_JOINED_BYTES and all(part.numel() == own.numel() for part in parts)
