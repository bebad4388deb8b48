"""Which rank of a mesh saves which chunk of each tensor, as it would with FSDP over tensor parallelism."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from shardflow.chunks import shard_of
from shardflow.dtypes import PICKLED, DType
from shardflow.formats.blueprint import Contents
from shardflow.index import Box, Shape, extent, nbytes, whole, with_axis
from shardflow.parallel_dims import ParallelDims


def is_sharded(dtype: DType, shape: Shape) -> bool:
    return bool(shape) and dtype != PICKLED


def deal_chunks(
    contents: Contents, splits: dict[str, int | None], mesh: ParallelDims
) -> dict[int, dict[str, Box]]:
    """A chunk that several ranks hold is saved once, by the one with the least to write so far.

    Those come last, so that up to there all files have the same structure and one read feeds them all."""
    dealt: dict[int, dict[str, Box]] = defaultdict(dict)
    load = [0] * mesh.world_size
    for key in sorted(contents, key=lambda key: mesh.tp > 1 and splits[key] is None):
        dtype, shape = contents[key]
        chunks = _chunks(whole(shape), splits[key], mesh) if is_sharded(dtype, shape) else None
        holders: dict[tuple[int, ...], tuple[Box, list[int]]] = {}
        for box, ranks in chunks or [(whole(shape), list(range(mesh.world_size)))]:
            holders.setdefault(tuple(start for start, _ in box), (box, []))[1].extend(ranks)
        for box, ranks in holders.values():
            rank = min(ranks, key=load.__getitem__)
            dealt[rank][key] = box
            load[rank] += nbytes(dtype, extent(box))
    return dict(sorted(dealt.items()))


def _chunks(full: Box, split: int | None, mesh: ParallelDims) -> Iterator[tuple[Box, list[int]]]:
    """TP cuts first, then FSDP cuts dim 0 over dp_shard and cp."""
    shards, group = mesh.dp_shard * mesh.cp, mesh.dp_shard * mesh.cp * mesh.tp
    for shard in range(shards):
        for part in range(mesh.tp):
            box = shard_of(full if split is None else shard_of(full, split, mesh.tp, part), 0, shards, shard)
            for axis, (start, stop) in enumerate(box):
                if start == stop:  # torch places an empty chunk at the tensor's end
                    box = with_axis(box, axis, full[axis][1], full[axis][1])
            yield box, list(range(shard * mesh.tp + part, mesh.world_size, group))
