"""Checking a source's padding, and what it holds more than once: replicas, ties and copies of chunks."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from shardflow.index.chunks import Chunk, Chunked
from shardflow.index.dtypes import DType
from shardflow.index.entries import Rank
from shardflow.index.stored import Stored
from shardflow.index.tensors import on_disk
from shardflow.runtime.arrays import Array
from shardflow.runtime.budget import Reads, for_reading
from shardflow.runtime.checks import Checks
from shardflow.runtime.workspace import Backend, Workspace
from shardflow.verifier import values
from shardflow.verifier.addressing import Box, block_of, box_at, element_count, full_box, shape_of
from shardflow.verifier.blocks import run_blocks, tiles
from shardflow.verifier.checkpoint import Checkpoint, Place
from shardflow.verifier.ledger import Ledger
from shardflow.verifier.reading import Wanted, part_of, read_blocks
from shardflow.verifier.tally import Difference, Tally

_MEASURING = 48
"""Bytes per element for the size of a difference."""
_Held = list[tuple[Place, Array]]
"""What the ranks hold of a block, with its bits in canonical order."""


@dataclass(frozen=True)
class _Block:
    part: str
    box: Box
    is_padding: bool


@dataclass(frozen=True)
class _ChunkBlock:
    key: str
    chunk: Chunk
    copy: Stored
    box: Box
    """In the chunk."""


def check_replicas_and_padding(
    source: Checkpoint, ledger: Ledger | None, tally: Tally, memory: int, backend: Backend
) -> None:
    areas = []
    for part, weight in source.arrangement.weights.items():
        if source.copies(part) > 1:
            areas.append(_Block(part, full_box(weight.shape), False))
        if padding := source.padding(part):
            areas.append(_Block(part, padding, True))
    if not areas:
        return
    # Half of the memory is for temporaries: reordered rows and masks.
    share, _ = for_reading(memory // 2, 2, Reads.of([tensor.file for tensor in source.ranks[0].values()]))

    def blocks() -> Iterator[tuple[_Block, int]]:
        for area in areas:
            size = source.ranks[0][source.home(area.part)[0].key].dtype.size
            cost = size * source.copies(area.part) + source.working_bytes(area.part) + _MEASURING
            for box in tiles(area.box, share.arena // cost, source.rows_together(area.part)):
                yield _Block(area.part, box, area.is_padding), element_count(box) * cost

    def check(workspace: Workspace, batch: list[_Block]) -> int:
        pieces = [source.pieces(block.part, block.box) for block in batch]
        with workspace.step():
            read = iter(read_blocks(workspace, [Wanted(p.stored, ledger) for own in pieces for p in own]))
            held = [[(p.place, p.place.unpack(next(read)())) for p in own] for own in pieces]
            tally.absorb(workspace.run_checked(functools.partial(_compare, source, batch, held)))
        return 0

    run_blocks(blocks(), share.arena, check, share, backend, lambda done: None)


def check_chunk_copies(
    rank: Rank, tally: Tally, memory: int, backend: Backend, alive: Callable[[], None]
) -> None:
    copies = [
        (key, chunk, copy)
        for key, held in rank.items()
        for tensor in on_disk(held)
        if isinstance(tensor, Chunked) and tensor.has_copies
        for chunk in tensor.chunks
        for copy in chunk.copies
    ]
    if not copies:
        return
    _, _, any_copy = copies[0]
    share, _ = for_reading(memory // 2, 2, Reads.of([any_copy.file]))

    def blocks() -> Iterator[tuple[_ChunkBlock, int]]:
        for key, chunk, copy in copies:
            cost = 2 * copy.dtype.size + _MEASURING
            for box in tiles(full_box(copy.shape), share.arena // cost):
                yield _ChunkBlock(key, chunk, copy, box), element_count(box) * cost

    def check(workspace: Workspace, batch: list[_ChunkBlock]) -> int:
        wanted = [block_of(stored, each.box) for each in batch for stored in (each.chunk.stored, each.copy)]
        with workspace.step():
            arrays = [bits() for bits in read_blocks(workspace, list(map(Wanted, wanted)))]
            tally.absorb(workspace.run_checked(functools.partial(_compare_chunks, batch, arrays)))
        return 0

    run_blocks(blocks(), share.arena, check, share, backend, lambda done: alive())


def _compare(source: Checkpoint, batch: Sequence[_Block], by_block: Sequence[_Held], checks: Checks) -> Tally:
    tally = Tally()
    for block, held in zip(batch, by_block, strict=True):
        if not block.is_padding:
            home, _ = source.home(block.part)
            _compare_copies(held, source.ranks[0][home.key].dtype, tally, checks)
            continue
        for place, bits in held:
            if (mask := values.not_zero(bits, checks)) is not None:
                tally.add(
                    tally.nonzero_source_padding, place.row.key, place.rank, Difference.of(mask, place.box)
                )
    return tally


def _compare_copies(held: _Held, dtype: DType, tally: Tally, checks: Checks) -> None:
    """Other ranks' replicas, and the tensors that are tied to this one."""
    originals = [(place, bits) for place, bits in held if not place.is_copy]
    for place, bits in held:
        for first, first_bits in originals if place.is_copy else ():
            box = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(place.box, first.box, strict=True))
            if any(start >= stop for start, stop in box):
                continue
            original, copy = part_of(first_bits, first.box, box), part_of(bits, place.box, box)
            if (found := _difference(original, copy, box, dtype, checks)) is None:
                continue
            if place.row.key == first.row.key:
                tally.add(tally.unequal_replicas, place.row.key, (place.rank, place.original), found)
            else:
                tally.add(tally.unequal_tied, place.row.key, first.row.key, found)


def _compare_chunks(batch: Sequence[_ChunkBlock], arrays: Sequence[Array], checks: Checks) -> Tally:
    tally = Tally()
    for block, original, copy in zip(batch, arrays[::2], arrays[1::2], strict=True):
        corner = [outer + inner for (outer, _), (inner, _) in zip(block.chunk.box, block.box, strict=True)]
        if found := _difference(
            original, copy, box_at(corner, shape_of(block.box)), block.copy.dtype, checks
        ):
            tally.add(
                tally.unequal_chunks, block.key, (block.copy.file.name, block.chunk.stored.file.name), found
            )
    return tally


def _difference(original: Array, copy: Array, box: Box, dtype: DType, checks: Checks) -> Difference | None:
    if (mask := values.differences(original, copy, checks)) is None:
        return None
    from shardflow.verifier.arithmetic import largest_gap  # it imports torch

    return Difference.of(mask, box, largest_gap(original, copy, mask, dtype))
