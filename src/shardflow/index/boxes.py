"""Shapes, and the boxes that are cut out of them."""

import math

from shardflow.index.dtypes import DType

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]
"""A start and a stop on every axis."""


def whole(shape: Shape) -> Box:
    return tuple((0, length) for length in shape)


def extent(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def with_axis(box: Box, axis: int, start: int, stop: int) -> Box:
    return (*box[:axis], (start, stop), *box[axis + 1 :])


def overlap(first: Box, second: Box) -> Box | None:
    common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return common if all(start < stop for start, stop in common) else None


def moved(box: Box, outer: Box) -> Box:
    """`box`, counted from the corner of `outer`."""
    return tuple((start - at, stop - at) for (start, stop), (at, _) in zip(box, outer, strict=True))


def slices_in(box: Box, outer: Box) -> tuple[slice, ...]:
    """Picks `box` out of a block that holds `outer`."""
    return tuple(slice(*side) for side in moved(box, outer))


def nbytes(dtype: DType, shape: Shape) -> int:
    return math.prod(shape) * dtype.size


def is_possible(shape: Shape) -> bool:
    """An axis of length 0, or a stride of 0, lets a small file claim a shape that no tensor can have."""
    return math.prod(filter(None, shape)) < 1 << 56


def row_major(shape: Shape) -> Shape:
    strides, stride = [], 1
    for length in reversed(shape):
        strides.append(stride)
        stride *= max(length, 1)
    return tuple(reversed(strides))


def flat_boxes(shape: Shape, start: int, stop: int) -> list[Box]:
    """Boxes that cover the row-major elements [start, stop), in order: at most two per axis."""
    if start >= stop:
        return []
    if not shape:
        return [()]
    inner = shape[1:]
    stride = math.prod(inner)

    def within(row: int, begin: int, end: int) -> list[Box]:
        return [((row, row + 1), *box) for box in flat_boxes(inner, begin - row * stride, end - row * stride)]

    first, last = -(-start // stride), stop // stride
    if first > last:
        return within(last, start, stop)
    rows = [((first, last), *whole(inner))] if first < last else []
    return [*within(first - 1, start, first * stride), *rows, *within(last, last * stride, stop)]
