"""Between the canonical order of a head's rows, and that in which rotary partners lie side by side."""

from shardflow.layouts.table import RowOrder
from shardflow.planning.lazy import Node, Rearrange

_TO_CANONICAL = "(head pair partner) ... -> (head partner pair) ..."
_TO_STORED = "(head partner pair) ... -> (head pair partner) ..."


def to_canonical(block: Node, order: RowOrder | None) -> Node:
    return _reordered(block, order, _TO_CANONICAL) if order else block


def to_stored(block: Node, order: RowOrder | None) -> Node:
    return _reordered(block, order, _TO_STORED) if order else block


def _reordered(block: Node, order: RowOrder, pattern: str) -> Node:
    sizes = (("pair", order.period // 2), ("partner", 2))
    return Rearrange(block, pattern, sizes, order.period, block.shape, block.dtype)
