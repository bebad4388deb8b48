"""Walking every canonical tensor block by block, with both sides read anew."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from shardflow.budget import Reads, for_reading
from shardflow.index import Box, extent, slices_in, whole
from shardflow.recipe import Replicas
from shardflow.verifier import values
from shardflow.verifier.blocks import run_blocks, tiles
from shardflow.verifier.ledger import Ledger
from shardflow.verifier.sides import Piece, Side
from shardflow.verifier.tally import Difference, Tally
from shardflow.workspace import Workspace

_Read = list[tuple[Piece, torch.Tensor]]


@dataclass(frozen=True)
class _Block:
    part: str
    box: Box
    padding_of: Side | None = None


@dataclass(frozen=True)
class Walk:
    """Without an output, only the source's own copies and padding are checked."""

    source: Side
    output: Side | None
    replicas: Replicas
    ledgers: dict[Side, Ledger]
    tally: Tally

    def run(self, memory: int, device: torch.device, report: Callable[[int], None]) -> None:
        reads = Reads.of([tensor.file for side in self._sides() for tensor in side.ranks[0].values()])
        # Half of each share is for temporaries: joined strips, reordered rows, casts and masks.
        share, block = for_reading(memory // 2, 2, reads)
        run_blocks(self._blocks(2 * block), 2 * block, self._check_batch, share, device, report)

    def _sides(self) -> list[Side]:
        return [self.source] if self.output is None else [self.source, self.output]

    def _cost(self, part: str) -> int:
        """Bytes to set aside per element."""
        sizes = [side.arrangement.weights[part].dtype.size for side in self._sides()]
        copies = [side.copies(part) + side.is_joined(part) for side in self._sides()]
        cost = sum(size * number for size, number in zip(sizes, copies, strict=True))
        if self.source.copies(part) > 1:  # means, and the sizes of differences, are taken in float64
            return cost + 8 * copies[0] + 48
        return cost + (sum(sizes) if sizes[0] != sizes[-1] else 0) + 2 * (min(sizes) == 1)

    def _blocks(self, room: int) -> Iterator[tuple[_Block, int]]:
        for part, weight in self.source.arrangement.weights.items():
            cost = self._cost(part)
            together = math.lcm(*(side.rows_together(part) for side in self._sides()))
            regions: list[tuple[Side | None, Box]] = [
                (side, padding)
                for side in self._sides()
                if (padding := side.padding(part, trained_too=side is self.output))
            ]
            if self.output is not None or self.source.copies(part) > 1:
                regions.insert(0, (None, whole(weight.shape)))
            for side, region in regions:
                for box in tiles(region, room // cost, together):
                    yield _Block(part, box, side), math.prod(extent(box)) * cost

    def _check_batch(self, workspace: Workspace, batch: list[_Block]) -> int:
        wanted = [
            {
                side: side.pieces(block.part, block.box)
                for side in self._sides()
                if block.padding_of in (None, side)
            }
            for block in batch
        ]
        reads = [
            (piece.stored, self.ledgers[side].watch(piece.rank, piece.row.key) if self.ledgers else None)
            for sides in wanted
            for side, pieces in sides.items()
            for piece in pieces
        ]
        with workspace.step():
            tensors = iter(workspace.read(reads))
            for block, sides in zip(batch, wanted, strict=True):
                read = {
                    side: [(p, p.unpack(next(tensors))) for p in pieces] for side, pieces in sides.items()
                }
                if block.padding_of is not None:
                    self._check_padding(block.padding_of, read[block.padding_of])
                    continue
                first = [(piece, tensor) for piece, tensor in read[self.source] if not piece.is_copy]
                value = (
                    first[0][1] if len(first) == 1 else torch.cat([t for _, t in first], first[0][0].row.axis)
                )
                self._check_copies(block, value, read[self.source])
                if self.output is not None:
                    self._check_output(block, value, read[self.source], read[self.output])
        return sum(
            piece.stored.nbytes for sides in wanted if self.output for piece in sides.get(self.output, ())
        )

    def _check_padding(self, side: Side, pieces: _Read) -> None:
        kind = self.tally.dirty if side is self.output else self.tally.source_dirty
        for piece, tensor in pieces:
            if (mask := values.differences(tensor, torch.zeros_like(tensor))) is not None:
                self.tally.add(kind, piece.row.key, piece.rank, Difference.of(mask, piece.box))
            if side is self.output:
                self.tally.add_checked(piece.row.key, piece.stored.nbytes)

    def _check_copies(self, block: _Block, value: torch.Tensor, source: _Read) -> None:
        home = source[0][0].row.key
        for piece, tensor in (read for read in source if read[0].is_copy):
            first = value[slices_in(piece.box, block.box)]
            if (mask := values.differences(first, tensor)) is not None:
                found = Difference.of(
                    mask, piece.box, values.largest_gap(first, tensor, mask, piece.stored.dtype)
                )
                if piece.row.key == home:
                    self.tally.add(self.tally.source_drift, home, (piece.rank, piece.original), found)
                else:
                    self.tally.add(self.tally.twin_drift, piece.row.key, home, found)

    def _check_output(self, block: _Block, value: torch.Tensor, source: _Read, output: _Read) -> None:
        first, after = source[0][0], output[0][0].stored.dtype
        copies = [tensor for piece, tensor in source if piece.row is first.row and piece.row.split is None]
        if len(copies) > 1 and self.replicas == "mean" and first.stored.dtype.castable:
            expected = values.after_mean(copies, first.stored.dtype, after)
        else:
            expected = values.after_cast(value, first.stored.dtype, after)
        for piece, tensor in output:
            if (mask := values.differences(expected[slices_in(piece.box, block.box)], tensor)) is not None:
                self.tally.add(self.tally.wrong, piece.row.key, piece.rank, Difference.of(mask, piece.box))
            non_finite = 0 if piece.is_copy else values.count_non_finite(tensor, after)
            self.tally.add_checked(piece.row.key, piece.stored.nbytes, non_finite)
