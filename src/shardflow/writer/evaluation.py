"""Turning lazy trees into bytes: read each stored byte once, then slice, permute and cast on the device.

One tree can fill several tensors of a kind at once. So every array here has a first axis more than its node.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import einops
import numpy

from shardflow.index.boxes import row_major
from shardflow.index.stored import Stored
from shardflow.index.tensors import Tensor
from shardflow.planning.lazy import (
    BlockValues,
    ByBlocks,
    Cast,
    Concat,
    Derived,
    Formula,
    Literal,
    Mean,
    Node,
    Rearrange,
    Slab,
    Slice,
    Stack,
    Transpose,
    WeightedSum,
    Zeros,
    slices,
)
from shardflow.runtime.arrays import Array, assign, clear, empty, retyped, strided
from shardflow.runtime.checks import AT_ONCE, Checks
from shardflow.runtime.raw_blocks import RawBlocks
from shardflow.runtime.workspace import Workspace
from shardflow.writer.reading import Origin, Placed, read_blocks

_Place = tuple[slice, ...]
_Leaves = dict[int, list[tuple[_Place, Placed]]]
"""By a leaf's id: its part in each chunk that it meets. Two equal leaves may stand for different sources."""


@dataclass(frozen=True, slots=True)
class Fill:
    """A node, and where its row-major bytes go."""

    node: Node
    memory: Array
    """Bytes on the device."""
    offsets: Sequence[int]
    """One for each tensor of the batch."""
    sources: Sequence[Sequence[Tensor]] = ()
    """Of each tensor, if there are several. The node is made of the first one's."""


def evaluate(
    workspace: Workspace, fills: Sequence[Fill], then: Callable[[], None] = lambda: None
) -> RawBlocks:
    """`then` may use what has been filled. Returns the source's bytes as they were read."""
    leaves, raw = _read(workspace, fills, [])

    def fill_all(checks: Checks) -> None:
        for fill, own in zip(fills, leaves, strict=True):
            size, shape = fill.node.dtype.size, fill.node.shape
            target = Placed(fill.memory, fill.offsets, size, shape, row_major(shape))
            spacings = [placed.positions for patches in own.values() for _, placed in patches]
            for members in evenly_spaced([fill.offsets, *spacings]):
                _Evaluator(workspace, fill.memory, own, members, checks, [raw]).fill(
                    fill.node, target.array(members)
                )
        then()

    workspace.run_checked(fill_all)
    return raw


def evenly_spaced(columns: Sequence[Sequence[int]]) -> Iterator[range]:
    """Runs of indices over which each column grows by a step of its own, and so is one strided view."""
    start, count = 0, len(columns[0])
    steps = list(zip(*(map(int.__sub__, column[1:], column) for column in columns), strict=True))
    while start < count:
        stop = start + 1
        while stop < count and steps[stop - 1] == steps[start] and min(steps[start]) >= 0:
            stop += 1
        yield range(start, stop)
        start = stop


@dataclass(frozen=True, slots=True)
class _Evaluator:
    workspace: Workspace
    memory: Array
    leaves: _Leaves
    members: range
    checks: Checks
    at_hand: list[RawBlocks]

    def fill(self, node: Node, out: Array) -> None:
        match node:
            case Slice():
                for place, placed in self.leaves[id(node)]:
                    assign(out[(slice(None), *place)], placed.array(self.members))
            case Zeros():
                clear(out)
            case Literal(data):
                memory = self.workspace.upload(numpy.frombuffer(bytearray(data), numpy.uint8))
                assign(out, strided(memory, 0, node.dtype.size, node.shape, row_major(node.shape)))
            case Concat(parts, axis):
                earlier_axes, start = [slice(None)] * (axis + 1), 0
                for part in parts:
                    stop = start + part.shape[axis]
                    self.fill(part, out[(*earlier_axes, slice(start, stop))])
                    start = stop
            case Stack(parts):
                for index, part in enumerate(parts):
                    self.fill(part, out[:, index])
            case Transpose(source):
                self.fill(source, _transposed(out))
            case _:
                assign(out, self.value(node))

    def value(self, node: Node) -> Array:
        match node:
            case Slice() if len(patches := self.leaves[id(node)]) == 1:
                return patches[0][1].array(self.members)
            case Slab(source):
                return self.value(source)[:, 0]
            case Transpose(source):
                return _transposed(self.value(source))
            case Rearrange(source, pattern, sizes):
                batched = "batch " + pattern.replace("->", "-> batch")
                return einops.rearrange(self.value(source), batched, **dict(sizes))
            case Cast() | Mean():
                return self._computed(node)
            case Derived() | WeightedSum() | BlockValues() | ByBlocks():
                return retyped(self._of_formula(node), node.dtype.size)[None]
        out = empty(self.memory, node.dtype.size, (len(self.members), *node.shape))
        self.fill(node, out)
        return out

    def _computed(self, node: Cast | Mean) -> Array:
        from shardflow.writer import numerics  # it imports torch

        if isinstance(node, Cast):
            return numerics.cast(
                self.value(node.source), node.source.dtype, node.dtype, node.key, self.checks
            )
        copies = list(map(self.value, node.copies))
        return numerics.mean(copies, node.copies[0].dtype, node.dtype, node.key, self.checks)

    def _of_formula(self, node: Formula) -> Array:
        """A tensor with a formula is a batch by itself."""
        from shardflow.writer import block_values, formulas  # they import torch

        if isinstance(node, BlockValues):
            return block_values.block_values(node, self.workspace, self._reading).to(self.memory.device)
        return formulas.compute(node, lambda operand: self.value(operand)[0], self.checks)

    @contextlib.contextmanager
    def _reading(self, node: Node) -> Iterator[Array]:
        """The bits of a node that is not among those that were read for."""
        with self.workspace.step():
            (leaves,), raw = _read(self.workspace, [Fill(node, self.memory, [0])], self.at_hand)
            inner = replace(self, leaves=leaves, checks=AT_ONCE, at_hand=[*self.at_hand, raw])
            yield inner.value(node)[0]


def _transposed(batch: Array) -> Array:
    return batch.swapaxes(1, -1) if batch.ndim > 2 else batch


def _read(
    workspace: Workspace, fills: Sequence[Fill], at_hand: Sequence[RawBlocks]
) -> tuple[list[_Leaves], RawBlocks]:
    wanted = [
        (number, leaf, place, block)
        for number, fill in enumerate(fills)
        for leaf in {id(leaf): leaf for leaf in slices(fill.node)}.values()
        for place, block in _patches(leaf)
    ]
    blocks = [(block, _origins(fills[number], leaf, block)) for number, leaf, _, block in wanted]
    placed, raw = read_blocks(workspace, blocks, at_hand)
    leaves: list[_Leaves] = [{} for _ in fills]
    for (number, leaf, place, _), found in zip(wanted, placed, strict=True):
        leaves[number].setdefault(id(leaf), []).append((place, found))
    return leaves, raw


def _patches(leaf: Slice) -> list[tuple[_Place, Stored]]:
    block = leaf.stored.view(leaf.box)
    return [((), block)] if isinstance(block, Stored) else block.patches


def _origins(fill: Fill, leaf: Slice, block: Stored) -> list[Origin]:
    """The same block of each tensor's own source. Tensors of a kind share any source that lies in chunks."""
    if not fill.sources or not isinstance(leaf.stored, Stored):
        return [(block.file, block.offset)] * len(fill.offsets)
    slot, skipped = list(map(id, fill.sources[0])).index(id(leaf.stored)), block.offset - leaf.stored.offset
    return [
        (stored.file, stored.offset + skipped)
        for own in fill.sources
        if isinstance(stored := own[slot], Stored)
    ]
