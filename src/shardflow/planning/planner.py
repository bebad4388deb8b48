"""Every output tensor as a lazy tree. The order is fixed: unpack each rank, merge, shard, pack each rank."""

import functools
import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from shardflow.index.boxes import Box, Shape, nbytes, whole
from shardflow.index.tensors import Tensor
from shardflow.index.dtypes import DType
from shardflow.index.stored import Stored
from shardflow.layouts.table import Row, RowOrder
from shardflow.mapping.keymap import Arrangement, KeyMap
from shardflow.planning.lazy import (
    Cast,
    Literal,
    Mean,
    Node,
    Rearrange,
    Slice,
    Zeros,
    concat,
    crop,
    expansion,
    narrow,
    slab,
    stack,
    transpose,
)

_TO_CANONICAL = "(head pair partner) ... -> (head partner pair) ..."
_TO_STORED = "(head partner pair) ... -> (head pair partner) ..."
_NUMBERS = re.compile(r"[0-9]+")
_KEPT_TREES = 64


@dataclass(frozen=True, slots=True)
class OutputTensor:
    """What is the same on all ranks of its stage, but for the shape of an uneven cut."""

    key: str
    """In the key map."""
    dtype: DType
    shape: Shape
    kind: int
    """Tensors of one kind have the same tree but for its sources, as equal layers and experts do."""
    sources: tuple[Tensor, ...]
    """In the same order for all of a kind."""
    chunk: Box | None = None
    """Where a file holds only this part of it. `shape` is then the part's."""

    @property
    def nbytes(self) -> int:
        return nbytes(self.dtype, self.shape)


class Planner:
    """Trees are made on demand and only the latest are kept, so memory does not grow with the ranks."""

    def __init__(self, keymap: KeyMap) -> None:
        self._keymap = keymap
        self._homes: dict[str, tuple[Row, int]] = {}
        """Each canonical tensor's row in the source, and its position there. The first, if it has two."""
        for row in keymap.source.rows:
            for position, part in enumerate(row.parts):
                self._homes.setdefault(part, (row, position))
        self._source_rows = {row.key: row for row in keymap.source.rows}
        self._rows = {row.key: row for row in keymap.target.rows}
        self._uneven_rows = [row for row in keymap.target.rows if row.may_be_uneven]
        self._constants = {
            each.key: Literal(each.data, each.shape, each.dtype) for each in keymap.target.constants
        }
        self._models: dict[Hashable, OutputTensor] = {}
        """The first tensor of each kind."""
        self._source_kinds: dict[Hashable, int] = {}
        self.expansion = 1
        """Working bytes per byte of result, at worst, of the stages that have been listed."""
        self._tree = functools.lru_cache(_KEPT_TREES + 8 * keymap.target.tp)(self._make_tree)
        most_parts = max((len(row.parts) for row in keymap.target.rows), default=0)
        self._slab = functools.lru_cache(_KEPT_TREES + most_parts)(self._merge_slab)

    def stage(self, stage: int) -> dict[str, OutputTensor]:
        """By their names in the files."""
        rows, constants = self._keymap.target.on_stage(stage)
        source_kinds: dict[str, int] = {}
        tensors = {row.key_in_file: self._describe(row, source_kinds) for row in rows}
        return tensors | {each.key: self._of_kind(each.key, each.key, ()) for each in constants}

    def other_shapes(self, tensors: dict[str, OutputTensor], rank: int) -> dict[str, Shape]:
        """Those that differ on this rank of a stage from the first rank's."""
        target = self._keymap.target
        uneven = (row for row in self._uneven_rows if row.key_in_file in tensors)
        shapes = {row.key_in_file: target.stored_shape(row, rank) for row in uneven}
        return {name: shape for name, shape in shapes.items() if shape != tensors[name].shape}

    def tree(self, tensor: OutputTensor, rank: int) -> Node:
        """Ranks are counted on through the stages."""
        node = self._constants.get(tensor.key) or self._tree(tensor.key, rank % self._keymap.target.tp)
        return node if tensor.chunk is None else crop(node, tensor.chunk)

    def _describe(self, row: Row, source_kinds: dict[str, int]) -> OutputTensor:
        """Its kind is all that its tree depends on."""
        homes = [self._homes[part] for part in row.parts]
        slots: dict[str, int] = {}
        for home, _ in homes:
            slots.setdefault(home.key, len(slots))
            if home.key not in source_kinds:
                source_kinds[home.key] = self._source_kind(home)
        sources = tuple(rank[key] for key in slots for rank in self._keymap.ranks)
        if len(set(map(id, sources))) < len(sources):  # its tree would not tell one from the other
            return self._of_kind(row.key, row.key, sources)
        parts = tuple((slots[home.key], source_kinds[home.key], position) for home, position in homes)
        return self._of_kind((_unnumbered(row), parts), row.key, sources)

    def _source_kind(self, row: Row) -> int:
        source, target = self._keymap.source, self._keymap.target
        weights = tuple((source.weights[part], target.weights[part]) for part in row.parts)
        tensors = tuple(
            (tensor.dtype, tensor.shape, tensor.strides) if isinstance(tensor, Stored) else tensor
            for tensor in (rank[row.key] for rank in self._keymap.ranks)
        )
        return self._source_kinds.setdefault((_unnumbered(row), weights, tensors), len(self._source_kinds))

    def _of_kind(self, kind: Hashable, key: str, sources: tuple[Tensor, ...]) -> OutputTensor:
        if (model := self._models.get(kind)) is None:
            node = self._constants.get(key) or self._tree(key, 0)
            self.expansion = max(self.expansion, expansion([node]))
            model = self._models[kind] = OutputTensor(key, node.dtype, node.shape, len(self._models), sources)
        return OutputTensor(key, model.dtype, model.shape, model.kind, sources)

    def _make_tree(self, key: str, rank: int) -> Node:
        row, target = self._rows[key], self._keymap.target
        own = target.slabs_on(row, rank)
        held = row.slabs[own.start : own.stop]
        slabs = [_packed(target, row, parts, list(map(self._canonical, parts)), rank) for parts in held]
        slabs = list(map(transpose, slabs)) if row.transposed else slabs
        if row.outer:
            inner = row.stack // row.outer
            slabs = [stack(slabs[start : start + inner]) for start in range(0, row.stack, inner)]
        return stack(slabs) if row.stack else slabs[0]

    def _canonical(self, part: str) -> Node:
        """The source, merged and cast."""
        row, position = self._homes[part]
        number, place = divmod(position, row.fused)
        node = self._slab(row.key, number)[place]
        dtype = self._keymap.target.weights[part].dtype
        return node if node.dtype == dtype else Cast(node, row.key, node.shape, dtype)

    def _merge_slab(self, key: str, number: int) -> list[Node]:
        row = self._source_rows[key]
        stored: list[Node] = [Slice(rank[key], whole(rank[key].shape)) for rank in self._keymap.ranks]
        if row.outer:
            layer, expert = divmod(number, row.stack // row.outer)
            ranks = [slab(slab(node, layer), expert) for node in stored]
        elif row.dealt:
            holder, place = divmod(number, row.stack // len(stored))
            ranks = [slab(stored[holder], place)]
        else:
            ranks = [slab(node, number) for node in stored] if row.stack else stored
        ranks = list(map(transpose, ranks)) if row.transposed else ranks
        parts = row.parts[number * row.fused : (number + 1) * row.fused]
        return list(_merged(self._keymap, row, parts, ranks))


def rank_tensors(keymap: KeyMap, rank: int) -> dict[str, Node]:
    planner = Planner(keymap)
    tensors = planner.stage(rank // keymap.target.tp)
    return {name: planner.tree(tensor, rank) for name, tensor in tensors.items()}


def _unnumbered(row: Row) -> Row:
    """Its name stays, without numbers, because the tensors of one name lie evenly spaced in a file."""
    return replace(row, key=_NUMBERS.sub("", row.key), holds=(), stages=(), in_file=None)


def _merged(keymap: KeyMap, row: Row, parts: Sequence[str], ranks: list[Node]) -> Iterator[Node]:
    source = keymap.source
    if row.may_be_uneven:
        yield from _cut(concat(ranks, row.axis), row.axis, [source.weights[p].shape[row.axis] for p in parts])
        return
    if row.groups:
        lengths = [source.weights[part].shape[row.axis] // row.groups for part in parts]
        turns = _cut(concat(ranks, row.axis), row.axis, lengths * row.groups)
        for number in range(len(parts)):
            yield _to_canonical(concat(turns[number :: len(parts)], row.axis), row.order_of(number))
        return
    shares = [source.share(row, part) for part in parts] if len(parts) > 1 else []
    unfused = [_cut(node, row.axis, shares) if shares else [node] for node in ranks]
    for number, part in enumerate(parts):
        blocks = [_to_canonical(rank[number], row.order_of(number)) for rank in unfused]
        weight = keymap.target.weights[part]
        if row.split is not None:
            distinct = blocks[:: source.sharers(row, part)]
            yield narrow(concat(distinct, row.split), row.split, 0, weight.shape[row.split])
        elif keymap.replicas == "mean" and len(blocks) > 1 and weight.dtype.castable:
            yield Mean(tuple(blocks), row.key, weight.shape, weight.dtype)
        else:
            yield blocks[0]


def _packed(target: Arrangement, row: Row, parts: Sequence[str], tensors: list[Node], rank: int) -> Node:
    if row.may_be_uneven:
        uncut = concat(tensors, row.axis)
        chunk = target.chunk(uncut.shape[row.axis], rank)
        return narrow(uncut, row.axis, chunk.start, chunk.stop)
    if row.split is not None and not row.groups:
        tensors = [
            _block(tensor, row.split, target.share(row, part), rank // target.sharers(row, part))
            for part, tensor in zip(parts, tensors, strict=True)
        ]
    tensors = [_to_stored(tensor, row.order_of(number)) for number, tensor in enumerate(tensors)]
    if not row.groups:
        return concat(tensors, row.axis)
    turns = [
        _cut(tensor, row.axis, [tensor.shape[row.axis] // row.groups] * row.groups) for tensor in tensors
    ]
    fused = concat([turn for group in zip(*turns, strict=True) for turn in group], row.axis)
    return _block(fused, row.axis, fused.shape[row.axis] // target.tp, rank)


def _cut(node: Node, axis: int, lengths: Sequence[int]) -> list[Node]:
    return [narrow(node, axis, *ends) for ends in itertools.pairwise([0, *itertools.accumulate(lengths)])]


def _block(tensor: Node, axis: int, length: int, number: int) -> Node:
    """With zeros where it reaches past the tensor's end."""
    total = tensor.shape[axis]
    block = narrow(tensor, axis, min(number * length, total), min((number + 1) * length, total))
    if spare := length - block.shape[axis]:
        return concat(
            [block, Zeros((*block.shape[:axis], spare, *block.shape[axis + 1 :]), tensor.dtype)], axis
        )
    return block


def _to_canonical(block: Node, order: RowOrder | None) -> Node:
    return _reordered(block, order, _TO_CANONICAL) if order else block


def _to_stored(block: Node, order: RowOrder | None) -> Node:
    return _reordered(block, order, _TO_STORED) if order else block


def _reordered(block: Node, order: RowOrder, pattern: str) -> Node:
    sizes = (("pair", order.period // 2), ("partner", 2))
    return Rearrange(block, pattern, sizes, order.period, block.shape, block.dtype)
