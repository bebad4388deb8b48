"""Every output tensor as a lazy tree. The order is fixed: unpack each rank, merge, shard, pack each rank."""

import functools
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from shardflow.index.boxes import Box, Shape, nbytes
from shardflow.index.dtypes import DType
from shardflow.index.stored import Stored
from shardflow.index.tensors import Tensor
from shardflow.layouts.table import Row
from shardflow.mapping.keymap import Arrangement, KeyMap
from shardflow.planning.canonical import CanonicalTensors
from shardflow.planning.lazy import (
    Literal,
    Node,
    Zeros,
    concat,
    crop,
    cut,
    expansion,
    narrow,
    stack,
    transpose,
)
from shardflow.planning.rotary_order import to_stored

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
    """In the same order for all of a kind. One with a formula is the only one of its kind, and lists none."""
    chunk: Box | None = None
    """Where a file holds only this part of it. `shape` is then the part's."""

    @property
    def nbytes(self) -> int:
        return nbytes(self.dtype, self.shape)


class Planner:
    """Trees are made on demand and only the latest are kept, so memory does not grow with the ranks."""

    def __init__(self, keymap: KeyMap) -> None:
        self._keymap, self._has_formulas = keymap, bool(keymap.computation.steps)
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
        self._canonical = CanonicalTensors(keymap, _KEPT_TREES + most_parts)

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
        if self._has_formulas and any(map(self._canonical.is_computed, row.parts)):
            return self._of_kind(row.key, row.key, ())
        homes = [self._canonical.homes[part] for part in row.parts]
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
        slabs = [_packed(target, row, parts, list(map(self._canonical.tree, parts)), rank) for parts in held]
        slabs = list(map(transpose, slabs)) if row.transposed else slabs
        if row.outer:
            inner = row.stack // row.outer
            slabs = [stack(slabs[start : start + inner]) for start in range(0, row.stack, inner)]
        return stack(slabs) if row.stack else slabs[0]


def rank_tensors(keymap: KeyMap, rank: int) -> dict[str, Node]:
    planner = Planner(keymap)
    tensors = planner.stage(rank // keymap.target.tp)
    return {name: planner.tree(tensor, rank) for name, tensor in tensors.items()}


def _unnumbered(row: Row) -> Row:
    """Its name stays, without numbers, because the tensors of one name lie evenly spaced in a file."""
    return replace(row, key=_NUMBERS.sub("", row.key), holds=(), stages=(), in_file=None)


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
    tensors = [to_stored(tensor, row.order_of(number)) for number, tensor in enumerate(tensors)]
    if not row.groups:
        return concat(tensors, row.axis)
    turns = [cut(tensor, row.axis, [tensor.shape[row.axis] // row.groups] * row.groups) for tensor in tensors]
    fused = concat([turn for group in zip(*turns, strict=True) for turn in group], row.axis)
    return _block(fused, row.axis, fused.shape[row.axis] // target.tp, rank)


def _block(tensor: Node, axis: int, length: int, number: int) -> Node:
    """With zeros where it reaches past the tensor's end."""
    total = tensor.shape[axis]
    block = narrow(tensor, axis, min(number * length, total), min((number + 1) * length, total))
    if spare := length - block.shape[axis]:
        return concat(
            [block, Zeros((*block.shape[:axis], spare, *block.shape[axis + 1 :]), tensor.dtype)], axis
        )
    return block
