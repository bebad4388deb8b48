"""The arithmetic of formulas, on one tile. Operands may be views of the source, and are never changed."""

from collections.abc import Callable, Sequence

import torch

from shardflow.index.tensors import Dequantised, LowRank
from shardflow.mapping.formulas import LARGEST_E4M3
from shardflow.planning.lazy import ByBlocks, Derived, Node, WeightedSum
from shardflow.runtime.checks import Checks
from shardflow.writer.blockwise import apply_by_blocks
from shardflow.writer.dequantising import dequantise
from shardflow.writer.numerics import torch_dtype

Bits = Callable[[Node], torch.Tensor]
"""Evaluates a node."""


def compute(node: Derived | WeightedSum | ByBlocks, bits: Bits, checks: Checks) -> torch.Tensor:
    def values(operand: Node) -> torch.Tensor:
        return bits(operand).view(torch_dtype(operand.dtype))

    match node:
        case Derived(Dequantised() as tensor, box, operands):
            return dequantise(tensor, box, list(map(bits, operands)), checks)
        case Derived(LowRank() as tensor, box, operands):
            return _low_rank(tensor, box[:-2], list(map(values, operands)))
        case Derived(tensor, _, operands):
            return values(operands[0]).unsqueeze(1 - tensor.axis).expand(node.shape)  # type: ignore[union-attr]
        case WeightedSum(terms, weights):
            total = _weighted(values(terms[0]), weights[0])
            for term, weight in zip(terms[1:], weights[1:], strict=True):
                total += values(term) if weight == 1 else _weighted(values(term), weight)
            return total
        case ByBlocks(source, divisors, magnitudes, box):
            working = torch.float64 if magnitudes else torch.float32
            matrix, grid = values(source).to(working, copy=True), values(divisors).to(working)
            apply_by_blocks(torch.Tensor.div_, matrix, grid, divisors.statistic.block, box)
            if magnitudes:
                return matrix.mul_(values(magnitudes))
            return matrix.clamp_(-LARGEST_E4M3, LARGEST_E4M3).to(torch.float8_e4m3fn)


def _weighted(values: torch.Tensor, weight: float) -> torch.Tensor:
    wide = values.to(torch.float64, copy=True)
    return wide if weight == 1 else wide.mul_(weight)


def _low_rank(
    tensor: LowRank, experts: Sequence[tuple[int, int]], operands: list[torch.Tensor]
) -> torch.Tensor:
    b, a = operands
    for first, last in experts:
        b = torch.unflatten(b, 1, (-1, tensor.shape[0]))[..., first:last].permute(2, 0, 1)
        a = torch.unflatten(a, 0, (last - first, -1))
    b, a = b.double() * tensor.scale, a.double()
    return a.mT @ b.mT if tensor.transposed else b @ a
