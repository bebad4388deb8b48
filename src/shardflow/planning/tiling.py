"""Cutting a tree's formulas into tiles, so that their wide temporaries stay small."""

import math
from dataclasses import replace

from shardflow.planning.lazy import (
    ByBlocks,
    Cast,
    Concat,
    Node,
    Rearrange,
    Slab,
    Stack,
    Transpose,
    concat,
    narrow,
)


def tiled(node: Node, most: int) -> Node:
    """The same values, with at most so many in each formula."""
    match node:
        case Cast(ends_a_formula=True) | ByBlocks():
            return _cut(node, most, 0)
        case Concat(parts) | Stack(parts):
            return replace(node, parts=tuple(tiled(part, most) for part in parts))
        case Slab(source) | Transpose(source) | Rearrange(source):
            return replace(node, source=tiled(source, most))
    return node


def _cut(node: Node, most: int, axis: int) -> Node:
    if math.prod(node.shape) <= most:
        return node
    length, step = node.shape[axis], max(1, most // math.prod(node.shape[axis + 1 :]))
    parts = (narrow(node, axis, start, min(start + step, length)) for start in range(0, length, step))
    return concat([_cut(part, most, axis + 1) for part in parts], axis)
