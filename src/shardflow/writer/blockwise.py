"""Matrices, and grids that have one value for each block of them."""

from collections.abc import Callable

import torch

from shardflow.index.boxes import Box
from shardflow.index.schemes import WHOLE


def apply_by_blocks(
    operation: Callable[[torch.Tensor, torch.Tensor], object],
    values: torch.Tensor,
    grid: torch.Tensor,
    block: tuple[int, int],
    box: Box,
) -> None:
    """An operation in place on a box of a matrix. The grid has just the blocks that the box reaches into."""
    (top, bottom), (left, right), (height, width) = *box, block
    if height not in (WHOLE, 1) and grid.shape[-2] > 1:
        grid = grid.index_select(-2, torch.arange(top, bottom, device=grid.device) // height - top // height)
    if width in (WHOLE, 1) or grid.shape[-1] == 1:
        operation(values, grid)
        return
    # Broadcasting spares a copy of the grid in the matrix's size. Only a cut block at either end is apart.
    before, after = -left % width, right % width
    if (number := (right - left - before - after) // width) > 0:
        whole_blocks = torch.unflatten(values.narrow(-1, before, number * width), -1, (number, width))
        operation(whole_blocks, grid.narrow(-1, int(before > 0), number)[..., None])
    if before:
        operation(values[..., :before], grid[..., :1])
    if after:
        operation(values[..., -after:], grid[..., -1:])


def reduce_blocks(
    reduction: Callable[[torch.Tensor, int], torch.Tensor], values: torch.Tensor, block: tuple[int, int]
) -> torch.Tensor:
    """The last block along an axis may be partial. It is filled up with zeros."""
    for axis, length in enumerate(block):
        length = min(length, values.shape[axis])
        if spare := -values.shape[axis] % length:
            values = torch.nn.functional.pad(values, (0, spare) if axis else (0, 0, 0, spare))
        if length > 1:
            values = reduction(torch.unflatten(values, axis, (-1, length)), axis + 1)
    return values
