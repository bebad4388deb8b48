"""Lazy tensors: a closed set of nodes that say where bytes come from and move none.

Cropping pushes down to the leaves, so a cropped tree names exactly the stored bytes that it needs.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from shardflow.index.boxes import Box, Shape, extent, whole, with_axis
from shardflow.index.chunks import ChunkedView
from shardflow.index.dtypes import DType
from shardflow.index.stored import Stored
from shardflow.index.tensors import Computed, OnDisk, Tensor, needs_joining
from shardflow.mapping.formulas import Statistic
from shardflow.planning.operand_boxes import blocks_around, operand_boxes
from shardflow.runtime.memo import Memo


@dataclass(frozen=True, slots=True)
class Slice:
    stored: OnDisk
    box: Box

    @property
    def shape(self) -> Shape:
        return extent(self.box)

    @property
    def dtype(self) -> DType:
        return self.stored.dtype


@dataclass(frozen=True, slots=True)
class Zeros:
    shape: Shape
    dtype: DType


@dataclass(frozen=True, slots=True)
class Literal:
    """A few bytes that are no part of the source: a scalar, or one row."""

    data: bytes
    shape: Shape
    dtype: DType


@dataclass(frozen=True, slots=True)
class Concat:
    parts: tuple[Node, ...]
    axis: int
    shape: Shape
    dtype: DType


@dataclass(frozen=True, slots=True)
class Stack:
    """Along a new leading axis."""

    parts: tuple[Node, ...]
    shape: Shape
    dtype: DType


@dataclass(frozen=True, slots=True)
class Slab:
    """Without its source's leading axis, which has the length 1."""

    source: Node
    shape: Shape
    dtype: DType


@dataclass(frozen=True, slots=True)
class Transpose:
    source: Node
    shape: Shape
    dtype: DType


@dataclass(frozen=True, slots=True)
class Rearrange:
    """An einops pattern that permutes dim 0 within each run of `period` rows."""

    source: Node
    pattern: str
    sizes: tuple[tuple[str, int], ...]
    period: int
    shape: Shape
    dtype: DType


@dataclass(frozen=True, slots=True)
class Cast:
    source: Node
    key: str
    shape: Shape
    dtype: DType
    ends_a_formula: bool = False


@dataclass(frozen=True, slots=True)
class Mean:
    copies: tuple[Node, ...]
    key: str
    shape: Shape
    dtype: DType


@dataclass(frozen=True, slots=True)
class Derived:
    """A box of a tensor that follows from stored ones, with the slices of those that it needs."""

    tensor: Computed
    box: Box
    operands: tuple[Node, ...]
    shape: Shape
    dtype: DType


@dataclass(frozen=True, slots=True)
class WeightedSum:
    terms: tuple[Node, ...]
    weights: tuple[float, ...]
    shape: Shape
    dtype: DType


@dataclass(frozen=True, slots=True)
class BlockValues:
    """One for each block of a matrix: a norm, or a scale. Cropping leaves the matrix whole, and the writer
    reads what it needs of that by itself."""

    statistic: Statistic
    matrix: Node
    memo: Memo
    box: Box
    """In blocks."""
    shape: Shape
    dtype: DType


@dataclass(frozen=True, slots=True)
class ByBlocks:
    """A box of a matrix, divided by its blocks' values. It is then quantised, or multiplied by magnitudes."""

    source: Node
    divisors: BlockValues
    magnitudes: Node | None
    box: Box
    shape: Shape
    dtype: DType


Formula = Derived | WeightedSum | BlockValues | ByBlocks
Node = Slice | Zeros | Literal | Concat | Stack | Slab | Transpose | Rearrange | Cast | Mean | Formula


def leaf(tensor: Tensor, box: Box) -> Node:
    if isinstance(tensor, OnDisk):
        return Slice(tensor, box)
    operands = tuple(Slice(*each) for each in operand_boxes(tensor, box))
    return Derived(tensor, box, operands, extent(box), tensor.dtype)


def concat(parts: Sequence[Node], axis: int) -> Node:
    if len(parts) == 1:
        return parts[0]
    first = parts[0].shape
    shape = (*first[:axis], sum(part.shape[axis] for part in parts), *first[axis + 1 :])
    return Concat(tuple(parts), axis, shape, parts[0].dtype)


def stack(parts: Sequence[Node]) -> Node:
    return Stack(tuple(parts), (len(parts), *parts[0].shape), parts[0].dtype)


def slab(node: Node, index: int) -> Node:
    return Slab(narrow(node, 0, index, index + 1), node.shape[1:], node.dtype)


def transpose(node: Node) -> Node:
    return Transpose(node, node.shape[::-1], node.dtype)


def narrow(node: Node, axis: int, start: int, stop: int) -> Node:
    return crop(node, with_axis(whole(node.shape), axis, start, stop))


def cut(node: Node, axis: int, lengths: Sequence[int]) -> list[Node]:
    return [narrow(node, axis, *ends) for ends in itertools.pairwise([0, *itertools.accumulate(lengths)])]


def crop(node: Node, box: Box) -> Node:
    shape = extent(box)
    if 0 in shape:
        return Zeros(shape, node.dtype)
    match node:
        case Slice(stored, outer):
            return Slice(stored, _within(outer, box))
        case Zeros():
            return Zeros(shape, node.dtype)
        case Literal(data):
            first, last = box[0] if box else (0, 1)
            return Literal(data[first * node.dtype.size : last * node.dtype.size], shape, node.dtype)
        case Stack(parts):
            return stack([crop(part, box[1:]) for part in parts[slice(*box[0])]])
        case Slab(source):
            return Slab(crop(source, ((0, 1), *box)), shape, node.dtype)
        case Transpose(source):
            return transpose(crop(source, box[::-1]))
        case Concat(parts, axis):
            (start, stop), offset, kept = box[axis], 0, []
            for part in parts:
                length = part.shape[axis]
                if max(start, offset) < min(stop, offset + length):
                    kept.append(
                        crop(part, with_axis(box, axis, max(start - offset, 0), min(stop - offset, length)))
                    )
                offset += length
            return concat(kept, axis)
        case Rearrange():
            return _crop_rearranged(node, box)
        case Cast(source):
            return replace(node, source=crop(source, box), shape=shape)
        case Mean(copies):
            return replace(node, copies=tuple(crop(copy, box) for copy in copies), shape=shape)
        case Derived(tensor, outer):
            return leaf(tensor, _within(outer, box))
        case WeightedSum(terms):
            return replace(node, terms=tuple(crop(term, box) for term in terms), shape=shape)
        case BlockValues():
            return replace(node, box=_within(node.box, box), shape=shape)
        case ByBlocks(source, divisors, magnitudes, outer):
            own = _within(outer, box)
            blocks = tuple(map(blocks_around, own, divisors.statistic.block))
            divisors = replace(divisors, box=blocks, shape=extent(blocks))
            return ByBlocks(
                crop(source, box), divisors, magnitudes and crop(magnitudes, box), own, shape, node.dtype
            )


def _within(outer: Box, box: Box) -> Box:
    return tuple((at + start, at + stop) for (at, _), (start, stop) in zip(outer, box, strict=True))


def _crop_rearranged(node: Rearrange, box: Box) -> Node:
    """Whole periods keep the pattern. The rows of a cut period are fetched one by one instead."""
    (start, stop), period = box[0], node.period
    first = min(stop, -(-start // period) * period)
    last = max(first, stop // period * period)

    def singly(rows: range) -> list[Node]:
        origins = [
            row - row % period + _origins(node.pattern, node.sizes, period)[row % period] for row in rows
        ]
        return [crop(node.source, with_axis(box, 0, origin, origin + 1)) for origin in origins]

    middle = with_axis(box, 0, first, last)
    periods = [replace(node, source=crop(node.source, middle), shape=extent(middle))] if first < last else []
    return concat([*singly(range(start, first)), *periods, *singly(range(last, stop))], 0)


@functools.cache
def _origins(pattern: str, sizes: tuple[tuple[str, int], ...], period: int) -> list[int]:
    import einops
    import numpy

    return [int(row) for row in einops.rearrange(numpy.arange(period), pattern, **dict(sizes))]


def as_stored(node: Node) -> Stored | None:
    """The bytes of a file that are this node's row-major bytes, if there are such."""
    match node:
        case Slice(tensor, box):
            block = tensor.view(box)
            if isinstance(block, ChunkedView) and len(block.patches) == 1:
                block = block.patches[0][1]
            return block if isinstance(block, Stored) and block.contiguous else None
        case Slab(inner) | Stack((inner,)):
            return as_stored(inner)
    return None


def children(node: Node) -> tuple[Node, ...]:
    match node:
        case Concat(parts) | Stack(parts) | Mean(parts) | WeightedSum(parts) | Derived(_, _, parts):
            return parts
        case ByBlocks(source, _, magnitudes):
            return (source, magnitudes) if magnitudes else (source,)
        case Slab(source) | Transpose(source) | Rearrange(source) | Cast(source):
            return (source,)
    return ()


def slices(node: Node) -> Iterator[Slice]:
    if isinstance(node, Slice):
        yield node
    for child in children(node):
        yield from slices(child)


def expansion(nodes: Iterable[Node]) -> int:
    """Working bytes per byte of result, at worst."""
    return max(1, *(-(-_footprint(node) // node.dtype.size) for node in nodes))


def _footprint(node: Node) -> int:
    """An upper bound on the working bytes per element: what is read, and every temporary on the way."""
    inner = [_footprint(child) for child in children(node)]
    size = node.dtype.size
    match node:
        case Slice(stored):
            return size * (1 + needs_joining(stored))
        case Concat() | Stack() | Slab():
            return max(inner)
        case Transpose():
            return inner[0] + size
        case Rearrange():
            return inner[0] + 2 * size
        case Cast() if node.ends_a_formula:  # the temporaries of its tiles take as much again at most
            return 2 * (inner[0] + size)
        case Cast(source):
            return inner[0] + source.dtype.size + size + 8
        case Mean():
            return sum(inner) + 64
        case Derived():
            return 2  # its operands are packed or thin
        case WeightedSum() | ByBlocks():
            return 2 * sum(inner) if node.dtype.quantised else sum(inner)
    return 0
