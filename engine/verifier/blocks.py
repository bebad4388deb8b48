"""Cutting canonical tensors into blocks, and finding a block on the ranks of either side."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import einops
import torch

from shardflow.budget import Share
from shardflow.chunks import Patchwork, needs_joining
from shardflow.index import Box, Rank, Shape, Stored, whole, with_axis
from shardflow.keymap import Arrangement
from shardflow.layouts.table import Row
from shardflow.workers import run_workers
from shardflow.workspace import Workspace

T = TypeVar("T")


def tiles(box: Box, most: int, rows_together: int = 1) -> Iterator[Box]:
    """Cover a box with tiles of about `most` elements, never parting a run of `rows_together` rows."""
    steps: list[int] = []
    room = max(1, most // rows_together)
    for axis in reversed(range(len(box))):
        length = max(1, box[axis][1] - box[axis][0])
        steps.insert(0, min(length, room) if axis else room * rows_together)
        room = max(1, room // length)
    starts = [range(start, stop, step) for (start, stop), step in zip(box, steps, strict=True)]
    for corner in itertools.product(*starts):
        yield tuple(
            (at, min(at + step, stop)) for at, step, (_, stop) in zip(corner, steps, box, strict=True)
        )


def _batched(blocks: Iterable[tuple[T, int]], room: int) -> Iterator[list[T]]:
    """Small blocks go together, up to `room` of their sizes, so that their reads can."""
    batch: list[T] = []
    used = 0
    for block, size in blocks:
        if batch and (used + size > room or len(batch) == 256):
            yield batch
            batch, used = [], 0
        batch.append(block)
        used += size
    yield batch


def run_blocks(
    blocks: Iterable[tuple[T, int]],
    room: int,
    work: Callable[[Workspace, list[T]], int],
    share: Share,
    device: torch.device,
    report: Callable[[int], None],
) -> None:
    """Hands the blocks in batches to workers that have a workspace each. `work` returns the bytes done."""

    def hire(stop: object) -> Callable[[list[T]], int]:
        workspace = Workspace(share, device)
        return lambda batch: work(workspace, batch)

    run_workers(share.workers, _batched(blocks, room), hire, report)


@dataclass(frozen=True)
class Piece:
    """What one rank holds of a block."""

    rank: int
    row: Row
    box: Box
    """In the canonical tensor."""
    stored: Stored | Patchwork

    def unpack(self, tensor: torch.Tensor) -> torch.Tensor:
        order = self.row.order
        return einops.rearrange(tensor, order.to_canonical, **dict(order.sizes)) if order else tensor


class Side:
    """The ranks of the source, or of the output."""

    def __init__(self, arrangement: Arrangement, ranks: Sequence[Rank]) -> None:
        self.arrangement, self.ranks = arrangement, ranks
        self.rows = {part: row for row in arrangement.rows for part in row.parts}

    def is_copied(self, part: str) -> bool:
        return self.rows[part].split is None and len(self.ranks) > 1

    def is_joined(self, part: str) -> bool:
        """From chunks, which takes as much room again."""
        return needs_joining(self.ranks[0][self.rows[part].key])

    def rows_together(self, part: str) -> int:
        order = self.rows[part].order
        return order.period if order else 1

    def _share(self, part: str) -> Shape:
        row, ranks = self.rows[part], len(self.ranks)
        shape = self.arrangement.weights[part].shape
        return tuple((n + ranks - 1) // ranks if axis == row.split else n for axis, n in enumerate(shape))

    def expected_shape(self, row: Row) -> Shape:
        shares = [self._share(part) for part in row.parts]
        return shares[0] if len(shares) == 1 else (sum(share[0] for share in shares), *shares[0][1:])

    def padding(self, part: str) -> Box | None:
        """The box past the canonical tensor's end that the last ranks hold."""
        axis, shape = self.rows[part].split, self.arrangement.weights[part].shape
        if axis is None or (end := self._share(part)[axis] * len(self.ranks)) == shape[axis]:
            return None
        return with_axis(whole(shape), axis, shape[axis], end)

    def pieces(self, part: str, box: Box) -> list[Piece]:
        """In rank order: a strip from each rank that the box reaches, or the box from every rank."""
        row = self.rows[part]
        above = sum(self._share(other)[0] for other in row.parts[: row.parts.index(part)])
        length = 0 if row.split is None else self._share(part)[row.split]
        pieces = []
        for rank, tensors in enumerate(self.ranks):
            held = local = box
            if row.split is not None:
                start, stop = (
                    max(box[row.split][0], rank * length),
                    min(box[row.split][1], (rank + 1) * length),
                )
                if start >= stop:
                    continue
                held = with_axis(box, row.split, start, stop)
                local = with_axis(box, row.split, start - rank * length, stop - rank * length)
            if above:
                local = with_axis(local, 0, local[0][0] + above, local[0][1] + above)
            pieces.append(Piece(rank, row, held, tensors[row.key].view(local)))
        return pieces
