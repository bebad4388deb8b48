"""Each canonical tensor as a lazy tree: the ranks of every operand merged, its formula applied, and cast."""

import functools
from collections.abc import Iterator, Mapping, Sequence

from shardflow.index.boxes import whole
from shardflow.index.dtypes import DTYPES, DType
from shardflow.index.tensors import OnDisk
from shardflow.layouts.table import Row
from shardflow.mapping.formulas import Agreed, Formula, Quantised, Read, Rescaled, Scales, Statistic, Sum
from shardflow.mapping.keymap import Arrangement, KeyMap, Operand, Weight
from shardflow.planning.lazy import (
    BlockValues,
    ByBlocks,
    Cast,
    Mean,
    Node,
    WeightedSum,
    concat,
    cut,
    leaf,
    narrow,
    slab,
    transpose,
)
from shardflow.planning.rotary_order import to_canonical
from shardflow.runtime.memo import Memo

_FLOAT64, _E4M3 = DTYPES["float64"], DTYPES["float8_e4m3fn"]


class CanonicalTensors:
    def __init__(self, keymap: KeyMap, kept_slabs: int) -> None:
        means = keymap.target.weights if keymap.replicas == "mean" else {}
        self._keymap, self._memo = keymap, Memo()
        self._operands = [_MergedOperand(operand, means, kept_slabs) for operand in keymap.operands]
        self.homes = self._operands[0].homes

    def is_computed(self, part: str) -> bool:
        """By more than a cast."""
        return part in self._keymap.computation.formulas or self._is_derived(Read(part))

    def tree(self, part: str) -> Node:
        formula = self._keymap.computation.formulas.get(part, Read(part))
        node, dtype = self._of_formula(formula), self._keymap.target.weights[part].dtype
        ends_a_formula = isinstance(formula, Sum | Rescaled) or self._is_derived(formula)
        if node.dtype == dtype and not ends_a_formula:
            return node
        return Cast(node, self.homes[part][0].key, node.shape, dtype, ends_a_formula)

    def _is_derived(self, formula: Formula) -> bool:
        return isinstance(formula, Read) and self._operands[formula.operand].is_derived(formula.part)

    def _of_formula(self, formula: Formula) -> Node:
        match formula:
            case Read(part, operand):
                return self._operands[operand].tree(part)
            case Agreed(reads):
                return self._of_formula(reads[0])
            case Sum(terms):
                nodes = tuple(self._of_formula(term) for _, term in terms)
                return WeightedSum(nodes, tuple(weight for weight, _ in terms), nodes[0].shape, _FLOAT64)
            case Rescaled(norms, magnitudes):
                return _by_blocks(self._block_values(norms, _FLOAT64), self._of_formula(magnitudes), _FLOAT64)
            case Scales(largest, dtype):
                return self._block_values(largest, dtype)
            case Quantised(scales):
                return _by_blocks(self._block_values(scales.largest, scales.dtype), None, _E4M3)

    def _block_values(self, statistic: Statistic, dtype: DType) -> BlockValues:
        matrix, shape = self._of_formula(statistic.matrix), statistic.grid
        return BlockValues(statistic, matrix, self._memo, whole(shape), shape, dtype)


def _by_blocks(divisors: BlockValues, magnitudes: Node | None, dtype: DType) -> Node:
    matrix = divisors.matrix
    return ByBlocks(matrix, divisors, magnitudes, whole(matrix.shape), matrix.shape, dtype)


class _MergedOperand:
    def __init__(self, operand: Operand, means: Mapping[str, Weight], kept_slabs: int) -> None:
        """`means` has what the mean of each tensor's copies is to be, where that is taken."""
        self._operand, self._means = operand, means
        self.homes: dict[str, tuple[Row, int]] = {}
        """Each canonical tensor's row, and its position there. The first, if it has two."""
        for row in operand.arrangement.rows:
            for position, part in enumerate(row.parts):
                self.homes.setdefault(part, (row, position))
        self._rows = {row.key: row for row in operand.arrangement.rows}
        self._slab = functools.lru_cache(kept_slabs)(self._merge_slab)

    def is_derived(self, part: str) -> bool:
        key = self.homes[part][0].key
        return not all(isinstance(rank[key], OnDisk) for rank in self._operand.ranks)

    def tree(self, part: str) -> Node:
        row, position = self.homes[part]
        number, place = divmod(position, row.fused)
        return self._slab(row.key, number)[place]

    def _merge_slab(self, key: str, number: int) -> list[Node]:
        row = self._rows[key]
        stored = [leaf(rank[key], whole(rank[key].shape)) for rank in self._operand.ranks]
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
        return list(_merged(self._operand.arrangement, self._means, row, parts, ranks))


def _merged(
    source: Arrangement, means: Mapping[str, Weight], row: Row, parts: Sequence[str], ranks: list[Node]
) -> Iterator[Node]:
    if row.may_be_uneven:
        yield from cut(concat(ranks, row.axis), row.axis, [source.weights[p].shape[row.axis] for p in parts])
        return
    if row.groups:
        lengths = [source.weights[part].shape[row.axis] // row.groups for part in parts]
        turns = cut(concat(ranks, row.axis), row.axis, lengths * row.groups)
        for number in range(len(parts)):
            yield to_canonical(concat(turns[number :: len(parts)], row.axis), row.order_of(number))
        return
    shares = [source.share(row, part) for part in parts] if len(parts) > 1 else []
    unfused = [cut(node, row.axis, shares) if shares else [node] for node in ranks]
    for number, part in enumerate(parts):
        blocks = [to_canonical(rank[number], row.order_of(number)) for rank in unfused]
        weight = means.get(part, source.weights[part])
        if row.split is not None:
            distinct = blocks[:: source.sharers(row, part)]
            yield narrow(concat(distinct, row.split), row.split, 0, weight.shape[row.split])
        elif part in means and len(blocks) > 1 and weight.dtype.castable:
            yield Mean(tuple(blocks), row.key, weight.shape, weight.dtype)
        else:
            yield blocks[0]
