"""Reading two checkpoints' tensors side by side, block by block."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from shardflow.index.boxes import Box, Shape, extent, slices_in, whole, with_axis
from shardflow.index.dtypes import DType
from shardflow.layouts.table import Row
from shardflow.operations.comparing.measures import WORKING_BYTES, Deviation, Tolerance, measure
from shardflow.operations.comparing.operands import Operand
from shardflow.runtime.arrays import retyped
from shardflow.runtime.budget import Reads, for_reading
from shardflow.runtime.checks import Checks
from shardflow.runtime.on_torch import TorchBackend
from shardflow.runtime.workspace import Workspace
from shardflow.verifier.arithmetic import torch_dtype
from shardflow.verifier.blocks import run_blocks, tiles
from shardflow.verifier.checkpoint import Checkpoint, Piece
from shardflow.verifier.ledger import Ledger
from shardflow.verifier.reading import Wanted, read_blocks
from shardflow.verifier.values import differences

_CACHED_SLAB = 1 << 17


@dataclass(frozen=True)
class MergedTensor:
    """A tensor as it would be on one rank: canonical tensors of one row, side by side along its axis."""

    label: str
    side: Checkpoint
    row: Row
    parts: tuple[str, ...]

    @property
    def dtype(self) -> DType:
        return self.side.arrangement.weights[self.parts[0]].dtype

    @property
    def shape(self) -> Shape:
        shapes, axis = [self.side.arrangement.weights[part].shape for part in self.parts], self.row.axis
        first = shapes[0]
        return (*first[:axis], sum(shape[axis] for shape in shapes), *first[axis + 1 :]) if first else first

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    def pieces(self, box: Box) -> list[Piece]:
        """Of what several ranks hold, the first one's."""
        if len(self.parts) == 1:
            return self._own(self.parts[0], box)
        pieces, before, axis = [], 0, self.row.axis
        for part in self.parts:
            length = self.side.arrangement.weights[part].shape[axis]
            inner = with_axis(box, axis, max(box[axis][0] - before, 0), min(box[axis][1] - before, length))
            for piece in self._own(part, inner):
                start, stop = piece.place.box[axis]
                in_merged = with_axis(piece.place.box, axis, start + before, stop + before)
                pieces.append(Piece(replace(piece.place, box=in_merged), piece.stored))
            before += length
        return pieces

    def _own(self, part: str, box: Box) -> list[Piece]:
        pieces = self.side.pieces(part, box)
        return [p for p in pieces if p.place.row is self.row and p.place.rank == p.place.original]


def merged_tensors(operand: Operand, by_table: bool) -> dict[str, MergedTensor]:
    """By canonical name and in canonical row order, or else by key and as stored."""
    found = _by_canonical_name(operand) if by_table else _by_key(operand)
    if held := next((found[name] for name in operand.tied_names if name in found), None):
        for name in operand.tied_names:
            found.setdefault(name, held if by_table else replace(held, label=name))
    return found


def stand_in(own: dict[str, MergedTensor], ties: dict[str, str], other: dict[str, MergedTensor]) -> None:
    """Adds the tied names that only the other side has."""
    for name, original in ties.items():
        if name in other and name not in own and original in own:
            own[name] = replace(own[original], label=name)


def _by_key(operand: Operand) -> dict[str, MergedTensor]:
    rows = tuple(replace(row, order=None) for row in operand.arrangement.rows)
    side = Checkpoint(replace(operand.arrangement, rows=rows), operand.ranks)
    return {row.key: MergedTensor(row.key, side, row, row.parts) for row in rows}


def _by_canonical_name(operand: Operand) -> dict[str, MergedTensor]:
    side = Checkpoint(operand.arrangement, operand.ranks)
    found: dict[str, MergedTensor] = {}
    for row in operand.arrangement.rows:
        for part in row.parts:
            short = part if row.stack else part.removesuffix(".bias").rpartition(".")[2]
            fused = part if part.startswith(f"{row.key}[") else f"{row.key} ({short})"
            label = row.key if len(row.parts) == 1 else fused
            found.setdefault(
                "head" if row.tied and part == "embedding" else part, MergedTensor(label, side, row, (part,))
            )
    return found


Pair = tuple[MergedTensor, MergedTensor]
_Block = tuple[int, Box]
"""Of the pair at this position."""
_Values = dict[_Block, list[torch.Tensor]]


@dataclass
class PairMeasurer:
    """Both tensors of a pair have one shape. Each side's ledger sees what is read of it."""

    pairs: Sequence[Pair]
    tolerance: Tolerance | None
    ledgers: Sequence[Ledger]

    def run(
        self, reads: Reads, memory: int, backend: TorchBackend, report: Callable[[int], None]
    ) -> dict[int, Deviation]:
        """The deviation of each pair that differs, by its position."""
        # Half of each share is for temporaries: joined strips, reordered rows and the arithmetic.
        share, block = for_reading(memory // 2, 3, reads)
        self._room, self._slab = 2 * block, max(1, min(block // WORKING_BYTES, _CACHED_SLAB))
        self._measured: dict[_Block, Deviation] = {}
        blocks = self._blocks(range(len(self.pairs)))
        run_blocks(blocks, self._room, self._measure_unequal, share, backend, report)
        differing = sorted({number for (number, _), found in self._measured.items() if found.differing})
        # Equal blocks were passed over, but those of a tensor that differs elsewhere count towards its norm.
        total, blocks = sum(a.nbytes for a, _ in self.pairs), self._blocks(differing)
        run_blocks(blocks, self._room, self._measure_all, share, backend, lambda done: report(total))
        deviations: dict[int, Deviation] = defaultdict(Deviation)
        for (number, _), deviation in self._measured.items():
            deviations[number] += deviation
        return {number: deviations[number] for number in differing}

    def _blocks(self, numbers: Iterable[int]) -> Iterator[tuple[_Block, int]]:
        """Those that have not been measured, each with the bytes that it takes."""
        for number in numbers:
            pair = self.pairs[number]
            cost = sum(tensor.dtype.size + tensor.side.working_bytes(tensor.parts[0]) for tensor in pair)
            together = math.lcm(*(tensor.side.rows_together(tensor.parts[0]) for tensor in pair))
            for box in tiles(whole(pair[0].shape), self._room // cost, together):
                if (number, box) not in self._measured:
                    yield (number, box), math.prod(extent(box)) * cost

    def _measure_unequal(self, workspace: Workspace, batch: list[_Block]) -> int:
        with workspace.step():
            values = self._read(workspace, batch, for_ledgers=True)
            self._measure(workspace.run_checked(functools.partial(self._unequal, values)))
        return sum(math.prod(extent(box)) * self.pairs[number][0].dtype.size for number, box in batch)

    def _measure_all(self, workspace: Workspace, batch: list[_Block]) -> int:
        with workspace.step():
            self._measure(self._read(workspace, batch, for_ledgers=False))
        return 0

    def _read(self, workspace: Workspace, batch: list[_Block], for_ledgers: bool) -> _Values:
        wanted = {
            (number, box): [tensor.pieces(box) for tensor in self.pairs[number]] for number, box in batch
        }
        requests = [
            Wanted(piece.stored, ledger if for_ledgers else None)
            for sides in wanted.values()
            for side, ledger in zip(sides, self.ledgers, strict=True)
            for piece in side
        ]
        read = iter(read_blocks(workspace, requests))
        return {
            (number, box): [
                _joined(
                    box,
                    [
                        (p.place.box, _in_dtype(p, p.place.unpack(next(read)())[0], tensor.dtype))
                        for p in side
                    ],
                )
                for side, tensor in zip(sides, self.pairs[number], strict=True)
            ]
            for (number, box), sides in wanted.items()
        }

    def _unequal(self, values: _Values, checks: Checks) -> _Values:
        return {
            (number, box): [a, b]
            for (number, box), (a, b) in values.items()
            if len({tensor.dtype for tensor in self.pairs[number]}) > 1
            or differences(a, b, checks) is not None
        }

    def _measure(self, values: _Values) -> None:
        for (number, box), sides in values.items():
            dtypes = [tensor.dtype for tensor in self.pairs[number]]
            self._measured[number, box] = measure(sides, dtypes, box, self.tolerance, self._slab)


def _in_dtype(piece: Piece, bits: torch.Tensor, dtype: DType) -> torch.Tensor:
    """Dequantised values come in float32."""
    if piece.stored.dtype == dtype:
        return bits
    rounded: torch.Tensor = retyped(bits.view(torch.float32).to(torch_dtype(dtype)), dtype.size)
    return rounded


def _joined(box: Box, pieces: list[tuple[Box, torch.Tensor]]) -> torch.Tensor:
    if len(pieces) == 1:
        return pieces[0][1]
    block = pieces[0][1].new_empty(extent(box))
    for place, tensor in pieces:
        block[slices_in(place, box)] = tensor
    return block
