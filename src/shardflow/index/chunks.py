"""Tensors that lie in chunks, as in DCP, in files of DTensors and in ZeRO, and their geometry."""

import bisect
import itertools
import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from shardflow.index.boxes import (
    Box,
    Shape,
    extent,
    flat_boxes,
    moved,
    nbytes,
    overlap,
    row_major,
    slices_in,
    whole,
    with_axis,
)
from shardflow.index.dtypes import DType
from shardflow.index.stored import Stored
from shardflow.storage.folder import File

_MOST_CUT_AXES = 8


@dataclass(frozen=True, slots=True)
class Chunk:
    box: Box
    stored: Stored
    copies: tuple[Stored, ...] = ()
    """What other ranks saved of the same box."""


@dataclass(frozen=True, slots=True)
class ChunkedView:
    """A block of a chunked tensor."""

    dtype: DType
    shape: Shape
    patches: list[tuple[tuple[slice, ...], Stored]]
    """For each chunk that it meets, the place in the block and the chunk's share."""

    @property
    def nbytes(self) -> int:
        return nbytes(self.dtype, self.shape)


class Chunked:
    """The chunks cover the tensor exactly once. They are located on first use, because that reads a header
    for each, and most of a training checkpoint is never used."""

    def __init__(
        self, dtype: DType, shape: Shape, file: File, copies: list[int], locate: Callable[[], list[Chunk]]
    ) -> None:
        """`copies` tells how often each chunk was saved."""
        self.dtype, self.shape = dtype, shape
        self.pieces, self.has_copies = len(copies), sum(copies) > len(copies)
        self.file = file
        """One of its files, to tell what reading them is like."""
        self.nbytes = nbytes(dtype, shape)
        self._locate, self._lock = locate, threading.Lock()
        self._chunks: list[Chunk] | None = None
        self._ends: list[int] = []

    @property
    def chunks(self) -> list[Chunk]:
        with self._lock:
            if self._chunks is None:
                chunks = sorted(self._locate(), key=lambda chunk: chunk.box)
                self._ends = list(itertools.accumulate((c.box[0][1] for c in chunks if c.box), max))
                self._chunks = chunks
            return self._chunks

    def view(self, box: Box) -> ChunkedView:
        chunks, patches = self.chunks, []
        first = bisect.bisect_right(self._ends, box[0][0]) if box else 0
        for number in range(first, len(chunks)):
            held = chunks[number].box
            if box and held[0][0] >= box[0][1]:
                break
            if (common := overlap(box, held)) is not None:
                patches.append((slices_in(common, box), chunks[number].stored.view(moved(common, held))))
        return ChunkedView(self.dtype, extent(box), patches)


@dataclass(frozen=True, slots=True)
class Run:
    """Consecutive elements of a contiguous tensor."""

    vector: Stored
    start: int
    length: int


def from_runs(like: Stored, shape: Shape, runs: Sequence[Run]) -> Chunked:
    """The tensor whose elements, in row-major order, are those of these runs."""

    def locate() -> list[Chunk]:
        chunks, done = [], 0
        for run in runs:
            offset = run.vector.offset + run.start * like.dtype.size
            for box in flat_boxes(shape, done, done + run.length):
                stored = replace(run.vector, offset=offset, shape=extent(box), strides=row_major(extent(box)))
                chunks.append(Chunk(box, stored))
                offset += stored.nbytes
            done += run.length
        return chunks

    return Chunked(like.dtype, shape, like.file, [1] * len(runs), locate)


def shard_of(box: Box, axis: int, shards: int, number: int) -> Box:
    """As DTensor's Shard cuts: equal shares rounded up, so that the last ones are short or empty."""
    start, stop = box[axis]
    share = -(-(stop - start) // shards)
    return with_axis(box, axis, min(start + number * share, stop), min(start + (number + 1) * share, stop))


def coverage_fault(shape: Shape, boxes: Sequence[Box]) -> str | None:
    """Why the boxes do not cover the tensor exactly once, if they do not. None of them is empty.

    Each box counts +1 and -1 at alternate corners. They cover it once just if all but its own cancel."""
    full = whole(shape)
    for box in boxes:
        if len(box) != len(shape) or any(stop > length for (_, stop), length in zip(box, shape, strict=True)):
            return f"a chunk at {[start for start, _ in box]} reaches outside its shape {list(shape)}"
    cut = [axis for axis, side in enumerate(full) if any(box[axis] != side for box in boxes)]
    if len(cut) > _MOST_CUT_AXES:
        return f"it is cut along {len(cut)} dims; the limit is {_MOST_CUT_AXES}"
    corners: Counter[tuple[int, ...]] = Counter()
    for box, sign in [*((box, 1) for box in boxes), (full, -1 if math.prod(shape) else 0)]:
        for ends in itertools.product((0, 1), repeat=len(cut)):
            point = tuple(box[axis][end] for axis, end in zip(cut, ends, strict=True))
            corners[point] += sign * (-1) ** sum(ends)
    if (corner := min((corner for corner, weight in corners.items() if weight), default=None)) is None:
        return None
    index = [dict(zip(cut, corner, strict=True)).get(axis, 0) for axis in range(len(shape))]
    return f"{'several chunks hold' if corners[corner] > 0 else 'no chunk holds'} the element at {index}"
