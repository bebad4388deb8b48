"""Finding blocks of stored tensors in a worker's memory, and reading those that are not there.

A patch that lies among raw blocks keeps the file's strides. Any other is packed, run by run.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy

from shardflow.index.stored import Stored
from shardflow.runtime.arrays import Array, Bytes, assign, empty, retyped, strided
from shardflow.runtime.raw_blocks import RawBlocks, Span
from shardflow.runtime.sieving import Pick, sieve
from shardflow.runtime.workspace import Workspace
from shardflow.storage.folder import File, read_ranges
from shardflow.verifier.addressing import Box, Indices, Patch, Runs, StoredBlock, box_at, full_box
from shardflow.verifier.derived import DerivedBlock
from shardflow.verifier.ledger import Ledger

Bits = Callable[[], Array]
"""Gives a block and its peers' along a first axis, on the device, until the workspace's step ends. That may
take a copy, so it waits until it is needed."""
_Request = tuple[File, int, memoryview]
_See = Callable[[File, int, memoryview], None]


@dataclass(frozen=True, slots=True)
class Wanted:
    """A block, and the same block of any peers: tensors in one piece that have its shape and strides."""

    block: StoredBlock | DerivedBlock
    ledger: Ledger | None = None
    """It is shown what is read."""
    peers: Sequence[Stored] = ()


@dataclass(slots=True)
class _Patches:
    """A patch and those of its peers, and where they lie in memory once that is known."""

    patch: Patch
    spans: list[tuple[File, Span]]
    memory: Array = None
    positions: Sequence[int] = ()
    strides: Indices = ()

    def find_in(self, raw: RawBlocks) -> bool:
        positions = [at for file, span in self.spans if (at := raw.find(file, span)) is not None]
        if is_found := len(positions) == len(self.spans):
            self.memory, self.positions, self.strides = raw.memory, positions, self.patch.stored.strides
        return is_found


def read_blocks(workspace: Workspace, wanted: Sequence[Wanted]) -> list[Bits]:
    return read_beside(workspace, wanted, [])[0]


def read_beside(
    workspace: Workspace, wanted: Sequence[Wanted], at_hand: Sequence[RawBlocks]
) -> tuple[list[Bits], list[RawBlocks]]:
    """Nothing is read that is `at_hand`. Also returns what is at hand afterwards."""
    blocks = [(each, block) for each in wanted for block in _stored_blocks(each.block)]
    by_block = [[_with_peers(patch, each.peers) for patch in block.patches] for each, block in blocks]
    ledgers = {
        file: each.ledger
        for (each, _), own in zip(blocks, by_block, strict=True)
        for patches in own
        if each.ledger and each.ledger.watches(patches.patch.stored)
        for file, _ in patches.spans
    }

    def see(file: File, offset: int, data: memoryview) -> None:
        if ledger := ledgers.get(file):
            ledger.see(file, offset, data)

    missing = [patches for own in by_block for patches in own if not any(map(patches.find_in, at_hand))]
    anew = RawBlocks(workspace, (span for patches in missing for span in patches.spans))
    for raw in (*at_hand, anew) if ledgers else ():
        for stretch in raw.stretches():
            see(*stretch)
    _read_packed(workspace, [patches for patches in missing if not patches.find_in(anew)], see)
    stored: Iterator[Bits] = (
        functools.partial(_assembled, workspace, block, own)
        for (_, block), own in zip(blocks, by_block, strict=True)
    )
    return [_bits_of(each.block, stored) for each in wanted], [*at_hand, anew]


def _stored_blocks(block: StoredBlock | DerivedBlock) -> list[StoredBlock]:
    return [block] if isinstance(block, StoredBlock) else [held for _, held in block.operands.values()]


def _bits_of(block: StoredBlock | DerivedBlock, stored: Iterator[Bits]) -> Bits:
    """Takes its own from `stored`."""
    if isinstance(block, StoredBlock):
        return next(stored)
    from shardflow.verifier.decoding import derived_values  # it imports torch

    operands = {role: next(stored) for role in block.operands}

    def derived() -> Array:
        values = derived_values(block, {role: bits()[0] for role, bits in operands.items()})
        return retyped(values, block.dtype.size)[None]

    return derived


def gathered(
    workspace: Workspace, memory: Array, positions: Sequence[int], size: int, shape: Indices, strides: Indices
) -> Array:
    """The blocks that begin at these bytes, along a first axis. One is a view, and several are a copy."""
    lowest = min(positions)
    starts = (max(positions) - lowest) // size + 1
    from_every_element = strided(memory, lowest, size, (starts, *shape), (1 if starts > 1 else 0, *strides))
    if len(positions) == 1:
        return from_every_element
    return from_every_element[workspace.upload((numpy.array(positions, numpy.int64) - lowest) // size)]


def part_of(batch: Array, held: Box, box: Box) -> Array:
    """What lies in `box`, of each tensor of a batch that fills `held`."""
    if box == held:
        return batch
    sides = (slice(start - at, stop - at) for (start, stop), (at, _) in zip(box, held, strict=True))
    return batch[(slice(None), *sides)]


def _with_peers(patch: Patch, peers: Sequence[Stored]) -> _Patches:
    size, own = patch.stored.dtype.size, patch.byte_range()
    start, stop = own.start - patch.stored.offset, own.stop - patch.stored.offset
    used = math.prod(patch.shape, start=size)
    return _Patches(
        patch,
        [
            (each.file, (each.offset + start, each.offset + stop, used, size))
            for each in (patch.stored, *peers)
        ],
    )


def _read_packed(workspace: Workspace, missing: Sequence[_Patches], see: _See) -> None:
    """All requests go out together, so that a remote store can join neighbours."""
    reads: list[_Request | Pick] = []
    buffers = []
    for patches in missing:
        patch = patches.patch
        # An axis of length 1 may claim any stride, and a broadcast axis has the stride 0.
        strides = [
            stride if n > 1 else 0 for n, stride in zip(patch.shape, patch.stored.strides, strict=True)
        ]
        axes = sorted(
            (axis for axis, stride in enumerate(strides) if stride), key=lambda axis: -strides[axis]
        )
        for position, axis in enumerate(axes):
            strides[axis] = math.prod(patch.shape[inner] for inner in axes[position + 1 :])
        runs, size = (
            Runs.of(patch, axes),
            math.prod((patch.shape[axis] for axis in axes), start=patch.stored.dtype.size),
        )
        buffers.append(buffer := workspace.take(size * len(patches.spans)))
        patches.positions, patches.strides = range(0, len(buffer), size), tuple(strides)
        for (file, (start, *_)), position in zip(patches.spans, patches.positions, strict=True):
            target = buffer[position : position + size].data
            reads += _pack(replace(runs, file=file, start=start), target, len(workspace.scratch))
    for pick, with_gaps in sieve(workspace.scratch, [read for read in reads if isinstance(read, Pick)]):
        see(pick.file, pick.start, with_gaps.data)
        pick.take(with_gaps)
    read_ranges(requests := [read for read in reads if not isinstance(read, Pick)])
    for request in requests:
        see(*request)
    for patches, buffer in zip(missing, buffers, strict=True):
        patches.memory = workspace.upload(buffer)


def _pack(runs: Runs, target: memoryview, room: int) -> Iterator[_Request | Pick]:
    """Runs that lie close together are read with their gaps, `room` bytes at a time."""
    if not runs.counts or runs.mean_gap > runs.file.cheap_gap:
        for number, start in enumerate(runs.starts()):
            yield runs.file, start, target[number * runs.length : (number + 1) * runs.length]
    elif runs.span <= room:
        yield Pick(runs.file, runs.start, runs.start + runs.span, functools.partial(_take, runs, target))
    else:
        for part in runs.split(room):
            size = math.prod(part.counts, start=part.length)
            yield from _pack(part, target[:size], room)
            target = target[size:]


def _take(runs: Runs, target: memoryview, with_gaps: Bytes) -> None:
    run = numpy.dtype(f"V{runs.length}")
    packed: numpy.ndarray = numpy.ndarray(runs.counts, run, target)
    packed[...] = numpy.ndarray(runs.counts, run, with_gaps.data, strides=runs.steps)


def _assembled(workspace: Workspace, block: StoredBlock, own: Sequence[_Patches]) -> Array:
    size = block.dtype.size
    arrays = [
        gathered(workspace, each.memory, each.positions, size, each.patch.shape, each.strides) for each in own
    ]
    if len(arrays) == 1:
        return arrays[0]
    joined = empty(arrays[0], size, (1, *block.shape))
    for each, array in zip(own, arrays, strict=True):
        assign(part_of(joined, full_box(block.shape), box_at(each.patch.corner, each.patch.shape)), array)
    return joined
