"""A checkpoint as an index: name → dtype, shape, and where the bytes lie."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from shardflow.dtypes import DType
from shardflow.storage.folder import File

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]
"""A start and a stop on every axis."""
Path = tuple[str, ...]
"""An entry's keys through nested containers."""


def whole(shape: Shape) -> Box:
    return tuple((0, length) for length in shape)


def extent(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def with_axis(box: Box, axis: int, start: int, stop: int) -> Box:
    return (*box[:axis], (start, stop), *box[axis + 1 :])


def slices_in(box: Box, outer: Box) -> tuple[slice, ...]:
    """Picks `box` out of a block that holds `outer`."""
    return tuple(slice(start - at, stop - at) for (start, stop), (at, _) in zip(box, outer, strict=True))


def row_major(shape: Shape) -> Shape:
    strides, stride = [], 1
    for length in reversed(shape):
        strides.append(stride)
        stride *= max(length, 1)
    return tuple(reversed(strides))


@dataclass(frozen=True, slots=True)
class Storage:
    """The record of a file that one or more tensors are views of."""

    offset: int
    size: int
    crc: int | None


@dataclass(frozen=True, slots=True)
class Stored:
    """A strided tensor in a file. `offset` counts bytes, `strides` elements."""

    file: File
    offset: int
    dtype: DType
    shape: Shape
    strides: Shape
    storage: Storage | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    @property
    def contiguous(self) -> bool:
        expected = row_major(self.shape)
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, expected, strict=True))

    def view(self, box: Box) -> Stored:
        skipped = sum(start * stride for (start, _), stride in zip(box, self.strides, strict=True))
        return Stored(
            self.file, self.offset + skipped * self.dtype.size, self.dtype, extent(box), self.strides
        )


@dataclass(frozen=True, slots=True)
class Value:
    """An entry that holds no tensor. Only plain numbers and strings keep their content."""

    kind: str
    content: bool | int | float | str | None = None
    unfold: Callable[[], dict[Path, Value]] | None = field(default=None, compare=False)
    """What is inside, by relative path. Only a comparison asks, so nothing is read or walked before."""

    @property
    def plain(self) -> bool:
        return self.content is not None or self.kind == "NoneType"


@dataclass(frozen=True, slots=True)
class Unreadable:
    """An entry that holds weights in a form that we cannot carry. It must be dropped by name."""

    reason: str


Entry = Stored | Value | Unreadable
Index = dict[Path, Entry]
Rank = dict[str, Stored]
"""One rank's tensors by key."""
