"""Which rank of a mesh saves which chunk of each tensor, as it would with FSDP over tensor parallelism."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from shardflow.index.boxes import Box, Shape, extent, nbytes, whole, with_axis
from shardflow.index.chunks import shard_of
from shardflow.index.dtypes import PICKLED, DType
from shardflow.layouts.table import Row
from shardflow.mapping.keymap import Arrangement
from shardflow.parallel_dims import ParallelDims

_Held = Iterator[tuple[Box, range]]
"""Chunks, each with ranks that hold it."""


def is_sharded(dtype: DType, shape: Shape) -> bool:
    return bool(shape) and dtype != PICKLED


def deal_chunks(arrangement: Arrangement, mesh: ParallelDims) -> dict[int, list[tuple[str, Box]]]:
    """A chunk that several ranks hold is saved once, by the one with the least to write so far.

    Those come last, so that up to there all files have the same structure and one read feeds them all."""
    groups = arrangement.ep_groups
    mesh = replace(mesh, dp_replicate=mesh.dp_replicate * groups, world_size=-1)
    dealt: dict[int, list[tuple[str, Box]]] = defaultdict(list)
    load = [0] * mesh.world_size

    def deal(key: str, dtype: DType, chunks: _Held) -> None:
        holders: dict[tuple[int, ...], tuple[Box, list[int]]] = {}
        for box, ranks in chunks:
            holders.setdefault(tuple(start for start, _ in box), (box, []))[1].extend(ranks)
        for box, candidates in holders.values():
            rank = min(candidates, key=load.__getitem__)
            dealt[rank].append((key, box))
            load[rank] += nbytes(dtype, extent(box))

    for row in sorted(arrangement.rows, key=lambda row: mesh.tp > 1 and row.stored_split is None):
        dtype, shape = arrangement.weights[row.parts[0]].dtype, arrangement.stored_shape(row)
        everyone = iter([(whole(shape), _stage(mesh, row.stages[0]))])
        if row.dealt and row.split is not None:
            deal(row.key, dtype, _expert_chunks(row, shape, mesh, groups))
        else:
            deal(row.key, dtype, _chunks(row, shape, mesh) if is_sharded(dtype, shape) else everyone)
    for each in arrangement.constants:
        deal(each.key, each.dtype, iter([(whole(each.shape), _stage(mesh, each.stage))]))
    return dict(sorted(dealt.items()))


def _stage(mesh: ParallelDims, stage: int) -> range:
    size = mesh.world_size // mesh.pp
    return range(stage * size, (stage + 1) * size)


def _expert_chunks(row: Row, shape: Shape, mesh: ParallelDims, groups: int) -> _Held:
    """Each expert is saved by itself, since a loader reads a whole chunk for any piece of it. Consecutive
    experts lie on one of the expert-parallel groups, and TP cuts each fused part."""
    split, axis, experts = row.stored_split or 0, len(row.leading) - 1, row.leading[-1]
    for layer, stage in enumerate(row.stages):
        ranks = _stage(mesh, stage)
        size, full = (
            len(ranks) // groups,
            with_axis(whole(shape), 0, layer, layer + 1) if axis else whole(shape),
        )
        for expert, part, rank in itertools.product(range(experts), range(row.fused), range(mesh.tp)):
            box = shard_of(with_axis(full, axis, expert, expert + 1), split, row.fused, part)
            first = expert * groups // experts * size
            yield shard_of(box, split, mesh.tp, rank), ranks[first + rank : first + size : mesh.tp]


def _chunks(row: Row, shape: Shape, mesh: ParallelDims) -> _Held:
    """Stacked layers are saved one by one. TP cuts each fused part, and then FSDP cuts rows."""
    shards, split, by_layer = mesh.dp_shard * mesh.cp, row.stored_split, len(row.stages) > 1
    parts = row.fused if row.is_cut_by_part and mesh.tp > 1 else 1
    for layer, stage in enumerate(row.stages):
        full = with_axis(whole(shape), 0, layer, layer + 1) if by_layer else whole(shape)
        for part in range(parts):
            for shard in range(shards):
                for rank in range(mesh.tp):
                    box = (
                        full
                        if split is None
                        else shard_of(shard_of(full, split, parts, part), split, mesh.tp, rank)
                    )
                    box = shard_of(box, int(by_layer), shards, shard)
                    for axis, (start, stop) in enumerate(box):
                        if start == stop:  # torch places an empty chunk at the tensor's end
                            box = with_axis(box, axis, shape[axis], shape[axis])
                    yield box, _stage(mesh, stage)[shard * mesh.tp + rank :: shards * mesh.tp]
