"""From an index of a stored tensor to the bytes of a file that hold it.

Of a tensor, only the fields that a container's reader filled in are used.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy

from shardflow.index.chunks import Chunked
from shardflow.index.dtypes import DType
from shardflow.index.stored import Stored
from shardflow.index.tensors import Tensor
from shardflow.storage.folder import File

Indices = tuple[int, ...]
"""One number for each axis."""
Box = tuple[tuple[int, int], ...]
"""A start and a stop on each axis."""


def box_at(corner: Sequence[int], shape: Sequence[int]) -> Box:
    return tuple(zip(corner, map(operator.add, corner, shape), strict=True))


def full_box(shape: Indices) -> Box:
    return box_at([0] * len(shape), shape)


def element_count(box: Box) -> int:
    return math.prod(len(range(*ends)) for ends in box)


def boxes_between(shape: Indices, first: int, stop: int) -> Iterator[Box]:
    """The elements from the `first` to the `stop` in row-major order, as boxes that each lie in one piece."""
    if not shape and first < stop:
        yield ()
    strides = row_major_strides(shape)
    while shape and first < stop:
        index = [first // stride % length for stride, length in zip(strides, shape, strict=True)]
        axis = next(
            axis for axis, stride in enumerate(strides) if first % stride == 0 and stride <= stop - first
        )
        steps = min((stop - first) // strides[axis], shape[axis] - index[axis])
        yield box_at(index, [*[1] * axis, steps, *shape[axis + 1 :]])
        first += steps * strides[axis]


def row_major_strides(shape: Indices) -> Indices:
    """One step along each axis passes over exactly the elements of the axes after it."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def shape_of(box: Box) -> Indices:
    return tuple(stop - start for start, stop in box)


def byte_count(tensor: Tensor | StoredBlock) -> int:
    return math.prod(tensor.shape, start=tensor.dtype.size)


def is_row_major(stored: Stored) -> bool:
    axes = zip(stored.shape, stored.strides, row_major_strides(stored.shape), strict=True)
    return 0 in stored.shape or all(length == 1 or found == wanted for length, found, wanted in axes)


@dataclass(frozen=True, slots=True)
class Patch:
    """The elements of a block that lie in one chunk. A tensor in one piece is its own chunk."""

    stored: Stored
    """The whole chunk."""
    first_index: Indices
    """In the chunk."""
    shape: Indices
    corner: Indices
    """In the block."""

    def byte_range(self) -> range:
        """From its first byte in the file to its last, with whatever else lies in between."""
        last_index = [first + length - 1 for first, length in zip(self.first_index, self.shape, strict=True)]
        return range(self._address(self.first_index), self._address(last_index) + self.stored.dtype.size)

    def _address(self, index: Sequence[int]) -> int:
        element = sum(map(operator.mul, index, self.stored.strides))
        return self.stored.offset + element * self.stored.dtype.size


@dataclass(frozen=True, slots=True)
class StoredBlock:
    """A box of a stored tensor, which is never empty. Its patches cover it exactly once."""

    dtype: DType
    shape: Indices
    patches: list[Patch]


def block_of(stored: Stored, box: Box) -> StoredBlock:
    first_index = tuple(start for start, _ in box)
    shape = shape_of(box)
    return StoredBlock(stored.dtype, shape, [Patch(stored, first_index, shape, (0,) * len(box))])


class ChunkTable:
    """A tensor's chunks as arrays of corners, so that a box is held against all of them at once."""

    def __init__(self, tensor: Chunked) -> None:
        self._dtype, self._chunks = tensor.dtype, tensor.chunks
        boxes = numpy.array([chunk.box for chunk in self._chunks], dtype=numpy.int64)
        boxes = boxes.reshape(len(self._chunks), len(tensor.shape), 2)
        self._starts, self._stops = boxes[..., 0], boxes[..., 1]

    def block_of(self, box: Box) -> StoredBlock:
        start, stop = numpy.array(box, dtype=numpy.int64).reshape(len(box), 2).T
        low, high = numpy.maximum(self._starts, start), numpy.minimum(self._stops, stop)
        numbers = numpy.flatnonzero((low < high).all(axis=1))
        low, high = low[numbers], high[numbers]
        rows = numpy.stack([low - self._starts[numbers], high - low, low - start], axis=1).tolist()
        patches = [
            Patch(self._chunks[number].stored, tuple(first_index), tuple(shape), tuple(corner))
            for number, (first_index, shape, corner) in zip(numbers.tolist(), rows, strict=True)
        ]
        return StoredBlock(self._dtype, tuple((stop - start).tolist()), patches)


@dataclass(frozen=True, slots=True)
class Runs:
    """Equally long runs of a file's bytes, which begin on a regular grid. Everything is counted in bytes."""

    file: File
    start: int
    length: int
    counts: Indices
    steps: Indices
    """Of the grid's axes, the widest first."""

    @staticmethod
    def of(patch: Patch, axes: Sequence[int]) -> Runs:
        """`axes` are sorted by stride, the widest first. The last ones make up a run, if they have no gap."""
        stored = patch.stored
        counts = [patch.shape[axis] for axis in axes]
        steps = [stored.strides[axis] * stored.dtype.size for axis in axes]
        length = stored.dtype.size
        while steps and steps[-1] == length:
            length = steps.pop() * counts.pop()
        return Runs(stored.file, patch.byte_range().start, length, tuple(counts), tuple(steps))

    @property
    def span(self) -> int:
        """From the first run's start to the last one's end."""
        return sum(map(operator.mul, self.counts, self.steps)) - sum(self.steps) + self.length

    @property
    def mean_gap(self) -> float:
        number = math.prod(self.counts)
        return (self.span - number * self.length) / max(1, number - 1)

    def starts(self) -> list[int]:
        starts = [self.start]
        for count, step in zip(self.counts, self.steps, strict=True):
            starts = [inner for outer in starts for inner in range(outer, outer + count * step, step)]
        return starts

    def split(self, span: int) -> Iterator[Runs]:
        """Into at least two grids, in order. Each reaches over about `span` bytes, or has one axis less."""
        total, step = self.counts[0], self.steps[0]
        most = max(1, min(span // step, total - 1))
        for done in range(0, total, most):
            count, start = min(most, total - done), self.start + done * step
            if count == 1:
                yield Runs(self.file, start, self.length, self.counts[1:], self.steps[1:])
            else:
                yield Runs(self.file, start, self.length, (count, *self.counts[1:]), self.steps)
