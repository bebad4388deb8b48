"""Reading blocks of stored tensors into a worker's buffer, and onto its device."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from shardflow.index.boxes import Shape, row_major
from shardflow.index.stored import Stored
from shardflow.runtime.arrays import Array, Bytes, assign, strided
from shardflow.runtime.raw_blocks import RawBlocks, Span
from shardflow.runtime.sieving import Pick, sieve
from shardflow.runtime.workspace import Workspace
from shardflow.storage.folder import File, read_ranges

Origin = tuple[File, int]
"""Where a block's first element lies."""


@dataclass(frozen=True, slots=True)
class Placed:
    """Equal blocks in the device's memory, until the workspace's step ends."""

    memory: Array
    positions: Sequence[int]
    size: int
    shape: Shape
    strides: Shape

    def array(self, members: range) -> Array:
        """Evenly spaced ones, along a new first axis."""
        first = self.positions[members[0]]
        pitch = self.positions[members[1]] - first if len(members) > 1 else 0
        shape, strides = (len(members), *self.shape), (pitch // self.size, *self.strides)
        return strided(self.memory, first, self.size, shape, strides)


def read_blocks(
    workspace: Workspace, blocks: Sequence[tuple[Stored, Sequence[Origin]]], at_hand: Sequence[RawBlocks] = ()
) -> tuple[list[Placed], RawBlocks]:
    """Each block stands for several that lie alike, at these origins. What has no gaps, or has them filled by
    other blocks, is read as it lies, and the verifier finds it among the raw blocks. The rest is packed."""
    spans = [_spans(block, origins) for block, origins in blocks]
    placed = {
        number: found
        for earlier in at_hand
        for number, (block, _) in enumerate(blocks)
        if (found := _found_in(earlier, block, spans[number]))
    }
    missing = [number for number in range(len(blocks)) if number not in placed]
    raw = RawBlocks(workspace, [span for number in missing for span in spans[number]])
    packer, packed = _Packer(workspace), {}
    for number in missing:
        block, origins = blocks[number]
        if found := _found_in(raw, block, spans[number]):
            placed[number] = found
        else:
            packed[number] = packer.pack(block, origins)
    read_ranges(packer.requests)
    for pick, with_gaps in sieve(workspace.scratch, packer.picks):
        pick.take(with_gaps)
    for number, (host, strides) in packed.items():
        block, origins = blocks[number]
        positions = range(0, len(host), len(host) // len(origins))
        placed[number] = Placed(workspace.upload(host), positions, block.dtype.size, block.shape, strides)
    return [placed[number] for number in range(len(blocks))], raw


def _found_in(raw: RawBlocks, block: Stored, spans: list[tuple[File, Span]]) -> Placed | None:
    found = [position for file, span in spans if (position := raw.find(file, span)) is not None]
    return (
        Placed(raw.memory, found, block.dtype.size, block.shape, block.strides)
        if len(found) == len(spans)
        else None
    )


def _spans(block: Stored, origins: Sequence[Origin]) -> list[tuple[File, Span]]:
    size, wanted, length = block.dtype.size, block.nbytes, _reach(block.shape, block.strides)
    return [(file, (offset, offset + length * size, wanted, size)) for file, offset in origins]


def _reach(shape: Shape, strides: Shape) -> int:
    """The elements from the first to the last, with the gaps."""
    return 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


class _Packer:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.requests: list[tuple[File, int, memoryview]] = []
        self.picks: list[Pick] = []
        """These two are still to be read."""

    def pack(self, block: Stored, origins: Sequence[Origin]) -> tuple[Bytes, Shape]:
        """The blocks one after the other, and the strides of each there."""
        # Axes in the order in which they lie in the file. A broadcast axis is read once.
        axes = [axis for axis, n in enumerate(block.shape) if n != 1 and block.strides[axis]]
        axes.sort(key=lambda axis: -block.strides[axis])
        shape = tuple(block.shape[axis] for axis in axes)
        strides = tuple(block.strides[axis] for axis in axes)
        length = math.prod(shape) * block.dtype.size
        host = self._workspace.take(length * len(origins))
        for (file, offset), out in zip(origins, host.reshape(-1, length), strict=True):
            self._gather(file, offset, block.dtype.size, shape, strides, out)
        packed = dict(zip(axes, row_major(shape), strict=True))
        return host, tuple(packed.get(axis, 0) for axis in range(len(block.shape)))

    def _gather(self, file: File, offset: int, size: int, shape: Shape, strides: Shape, out: Bytes) -> None:
        """Pack a strided block into `out`: by one request if it is dense, through the scratch buffer if
        its gaps are cheap to read, and otherwise slab by slab."""
        if strides == row_major(shape):
            self.requests.append((file, offset, out.data))
            return
        scratch = self._workspace.scratch
        pitch, slab = strides[0] * size, len(out) // shape[0]
        slab_span = _reach(shape[1:], strides[1:]) * size
        runs_per_slab = max(1, slab // _run(shape, strides, size))
        if pitch - slab > file.cheap_gap * runs_per_slab or slab_span > len(scratch):
            for index in range(shape[0]):
                part = out[index * slab : (index + 1) * slab]
                self._gather(file, offset + index * pitch, size, shape[1:], strides[1:], part)
            return
        # With room for the rest of the last row, where other ranks' strips lie.
        slabs = max(0, len(scratch) - max(slab_span, pitch)) // pitch + 1
        target = strided(out, 0, size, shape, row_major(shape))
        for index in range(0, shape[0], slabs):
            count, start = min(slabs, shape[0] - index), offset + index * pitch
            take = functools.partial(_take, target[index : index + count], size, strides)
            self.picks.append(Pick(file, start, start + (count - 1) * pitch + slab_span, take))


def _take(target: Array, size: int, strides: Shape, with_gaps: Bytes) -> None:
    assign(target, strided(with_gaps, 0, size, target.shape, strides))


def _run(shape: Shape, strides: Shape, size: int) -> int:
    """The bytes that lie together at the innermost end."""
    run = 1
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if stride != run:
            break
        run *= length
    return run * size
