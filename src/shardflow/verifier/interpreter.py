"""What a formula should give for a box of a canonical tensor, worked out anew from the operands' bytes."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from shardflow.mapping.formulas import (
    LARGEST_E4M3,
    Agreed,
    Formula,
    Quantised,
    Read,
    Rescaled,
    Scales,
    Statistic,
    Sum,
)
from shardflow.runtime.arrays import assign, empty
from shardflow.runtime.memo import Memo
from shardflow.runtime.raw_blocks import RawBlocks
from shardflow.runtime.workspace import Workspace
from shardflow.verifier.addressing import Box, shape_of
from shardflow.verifier.arithmetic import torch_dtype
from shardflow.verifier.checkpoint import Checkpoint, Piece
from shardflow.verifier.decoding import spread
from shardflow.verifier.ledger import Ledger
from shardflow.verifier.reading import Bits, Wanted, part_of, read_beside

_SLACK = 2.0**-46
"""Of the largest value nearby. Sums of products in float64 differ by less, in whichever order."""


@dataclass(frozen=True)
class Lean:
    """Towards which end of their slack the matrix and its blocks' largest values are moved: -1, 0 or 1."""

    values: int = 0
    largest: int = 0


@dataclass(frozen=True)
class Interpreter:
    """For one step of a workspace."""

    operands: Sequence[Checkpoint]
    memo: Memo
    workspace: Workspace
    ledger: Ledger | None
    at_hand: Sequence[RawBlocks]

    def read(self, wanted: Sequence[tuple[Formula, Box]]) -> list["Term"]:
        pieces = [
            {
                read: self.operands[read.operand].pieces(read.part, box, copies=False)
                for read in _reads(formula)
            }
            for formula, box in wanted
        ]
        blocks = [
            Wanted(piece.stored, self.ledger) for own in pieces for held in own.values() for piece in held
        ]
        found, at_hand = read_beside(self.workspace, blocks, self.at_hand)
        bits, inner = iter(found), replace(self, at_hand=at_hand)
        return [
            Term(inner, box, {read: [(piece, next(bits)) for piece in held] for read, held in own.items()})
            for (_, box), own in zip(wanted, pieces, strict=True)
        ]

    def statistic(self, statistic: Statistic, blocks: Box) -> torch.Tensor:
        """In float64 and on the host. Rows of blocks are measured in runs, and those are remembered."""
        run = max(1, self.workspace.tile // (statistic.block[0] * statistic.shape[1]))
        rows, (left, right) = blocks
        measure = functools.partial(self._measure, statistic, run)
        return torch.from_numpy(self.memo.rows(statistic, statistic.grid, run, rows, measure)[:, left:right])

    def _measure(self, statistic: Statistic, run: int, number: int) -> object:
        (rows, columns), (height, width) = statistic.shape, statistic.block
        own = range(rows)[number * run * height : (number + 1) * run * height]
        step, found = max(1, self.workspace.tile // columns), []
        for top in own[::step]:
            with self.workspace.step():
                (term,) = self.read([(statistic.matrix, ((top, min(top + step, own.stop)), (0, columns)))])
                values = term.value(statistic.matrix)
                sizes = values.double() ** 2 if statistic.kind == "norm" else values.abs()
                found.append(
                    _folded(_folded(sizes, 0, height, statistic), 1, width, statistic).double().cpu()
                )
            found = [_folded(torch.cat(found), 0, len(found), statistic)] if len(found) > 1 else found
        return (found[0].sqrt() if statistic.kind == "norm" else found[0]).numpy()


def _folded(sizes: torch.Tensor, axis: int, length: int, statistic: Statistic) -> torch.Tensor:
    """Runs of this length along an axis, each to one value. The last may be shorter."""
    if length == 1:
        return sizes
    fold = torch.sum if statistic.kind == "norm" else torch.amax
    full, rest = divmod(sizes.shape[axis], length)
    head, tail = torch.split(sizes, [full * length, rest], axis)
    runs = [fold(torch.unflatten(head, axis, (full, length)), axis + 1)] if full else []
    return torch.cat([*runs, fold(tail, axis, keepdim=True)] if rest else runs, axis)


def _reads(formula: Formula) -> Iterator[Read]:
    """Those at the same box as the formula. Scales have none."""
    match formula:
        case Read():
            yield formula
        case Agreed(reads):
            yield reads[0]
        case Sum(terms):
            yield from (read for _, term in terms for read in _reads(term))
        case Rescaled(norms, magnitudes):
            yield from (*_reads(norms.matrix), magnitudes)
        case Quantised(scales):
            yield from _reads(scales.largest.matrix)


@dataclass(frozen=True)
class Term:
    """A box of a formula, with all that it reads there."""

    interpreter: Interpreter
    box: Box
    held: Mapping[Read, list[tuple[Piece, Bits]]]

    def bits(self, read: Read) -> torch.Tensor:
        """With an axis for a batch of one."""
        held = [(piece.place.box, piece.place.unpack(bits())) for piece, bits in self.held[read]]
        joined: torch.Tensor = held[0][1]
        if len(held) > 1:
            joined = empty(joined, joined.itemsize, (1, *shape_of(self.box)))
            for box, bits in held:
                assign(part_of(joined, self.box, box), bits)
        return joined

    def value(self, formula: Formula) -> torch.Tensor:
        """Before any rounding to the output's dtype. It may be a view of an operand."""
        match formula:
            case Read():
                return self.bits(formula)[0].view(torch_dtype(self.held[formula][0][0].stored.dtype))
            case Sum(terms):
                return functools.reduce(torch.Tensor.add_, itertools.starmap(self._weighted, terms))
            case Rescaled(norms, magnitudes):
                matrix, lengths = self.value(norms.matrix), self.value(magnitudes).double()
                found = self.interpreter.statistic(norms, _blocks_of(self.box, norms)).to(matrix.device)
                return matrix * lengths / found
        raise AssertionError(f"{type(formula).__name__} is only ever the outermost formula")

    def _weighted(self, weight: float, formula: Formula) -> torch.Tensor:
        """In new memory."""
        values = self.value(formula).to(torch.float64, copy=True)
        return values if weight == 1 else values.mul_(weight)

    def scales(self, formula: Scales, blocks: Box, lean: Lean) -> torch.Tensor:
        """On the host."""
        largest = self.interpreter.statistic(formula.largest, blocks) * (1 + lean.largest * _SLACK)
        dtype = torch_dtype(formula.dtype)
        scales = torch.div(largest.float(), torch.full_like(largest, LARGEST_E4M3, dtype=torch.float32)).to(
            dtype
        )
        return torch.where(scales != 0, scales, torch.finfo(dtype).eps)

    def quantised(self, formula: Quantised, lean: Lean) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The values in e4m3. Then the matrix, and each of its elements' scale, in float32."""
        statistic = formula.scales.largest
        matrix = leaning(self.value(statistic.matrix), lean).float()
        scales = self.scales(formula.scales, _blocks_of(self.box, statistic), lean).float().to(matrix.device)
        scales = spread(scales, statistic.block, self.box)
        return (matrix / scales).clamp_(-LARGEST_E4M3, LARGEST_E4M3).to(torch.float8_e4m3fn), matrix, scales


def leaning(values: torch.Tensor, lean: Lean) -> torch.Tensor:
    if not lean.values:
        return values
    return values + lean.values * _SLACK * values.nan_to_num(0, 0, 0).abs().max()


def _blocks_of(box: Box, statistic: Statistic) -> Box:
    return tuple(
        (start // n, (stop - 1) // n + 1) for (start, stop), n in zip(box, statistic.block, strict=True)
    )
