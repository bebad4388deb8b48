"""The norms or scales of a matrix's blocks. They are worked out a band of rows at a time, and remembered."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from shardflow.errors import RequestError
from shardflow.mapping.formulas import LARGEST_E4M3
from shardflow.planning.lazy import BlockValues, Node, narrow
from shardflow.runtime.workspace import Workspace
from shardflow.writer.blockwise import reduce_blocks
from shardflow.writer.numerics import torch_dtype

Reader = Callable[[Node], AbstractContextManager[torch.Tensor]]
"""Gives a node's bits, until it is left."""


def block_values(node: BlockValues, workspace: Workspace, read: Reader) -> torch.Tensor:
    """On the host."""
    (rows, columns), statistic = node.box, node.statistic
    rows_at_once = max(1, workspace.tile // statistic.shape[1])
    band = max(1, rows_at_once // statistic.block[0])

    def make(number: int) -> object:
        return _band(node, number * band, band, rows_at_once, read).double().numpy()

    found = node.memo.rows(statistic, statistic.grid, band, rows, make)
    return torch.from_numpy(found[:, slice(*columns)]).to(torch_dtype(node.dtype), copy=True)


def _band(node: BlockValues, first: int, blocks: int, rows_at_once: int, read: Reader) -> torch.Tensor:
    """A band of several blocks is read at once. One of a single block may take several reads."""
    statistic, dtype = node.statistic, torch_dtype(node.matrix.dtype)
    start, stop = first * statistic.block[0], min((first + blocks) * statistic.block[0], statistic.shape[0])
    is_norm, found = statistic.kind == "norm", None
    for top in range(start, stop, rows_at_once):
        with read(narrow(node.matrix, 0, top, min(top + rows_at_once, stop))) as bits:
            if is_norm:
                own = reduce_blocks(torch.sum, bits.view(dtype).double().square(), statistic.block)
            else:  # without their signs, floats are ordered as their bits are, and NaN comes last
                own = reduce_blocks(torch.amax, bits & torch.iinfo(bits.dtype).max, statistic.block).view(
                    dtype
                )
            own = own.cpu()
        found = own if found is None else found + own if is_norm else torch.maximum(found, own)
    assert found is not None
    return _norms(found, statistic.key) if is_norm else _scales(found, node)


def _norms(squares: torch.Tensor, key: str) -> torch.Tensor:
    if not bool(((squares > 0) & squares.isfinite()).all()):
        raise RequestError(f"DoRA cannot rescale {key}: one of its outputs is all zero, or not finite")
    return squares.sqrt()


def _scales(largest: torch.Tensor, node: BlockValues) -> torch.Tensor:
    dtype = torch_dtype(node.dtype)
    scales = (largest.float() / torch.tensor([LARGEST_E4M3])).to(dtype)
    if not bool(scales.isfinite().all()):
        raise RequestError(
            f"cannot quantise {node.statistic.key}: it holds NaN, infinity or a value too large for a scale",
            advice="--keep-dtype spares it.",
        )
    return scales.masked_fill(scales == 0, torch.finfo(dtype).eps)
