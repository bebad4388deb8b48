"""Filling the tensors of a stretch of several files, so that one read of the source feeds them all."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shardflow.errors import RequestError
from shardflow.formats.blueprint import Blueprint, Payload
from shardflow.index.boxes import Box, extent, flat_boxes, nbytes
from shardflow.planning.lazy import crop
from shardflow.planning.plan import WeightFile
from shardflow.planning.planner import OutputTensor
from shardflow.planning.tiling import tiled
from shardflow.runtime.raw_blocks import RawBlocks
from shardflow.runtime.windows import Window
from shardflow.runtime.workspace import Workspace
from shardflow.writer.evaluation import Fill, evaluate


@dataclass(frozen=True, slots=True)
class _Batch:
    """The same box of tensors of one kind, with their offsets in the stretch."""

    box: Box
    tensors: list[OutputTensor]
    offsets: list[int]


def fill_tensors(
    workspace: Workspace, windows: Sequence[tuple[WeightFile, Window]], start: int, stop: int
) -> RawBlocks:
    """Between these offsets of each file. Returns the source's bytes as they were read."""
    try:
        return _fill(workspace, windows, start, stop, together=True)
    except RequestError:  # a batch's error names its first tensor, whichever was at fault
        return _fill(workspace, windows, start, stop, together=False)


def _fill(
    workspace: Workspace, windows: Sequence[tuple[WeightFile, Window]], start: int, stop: int, together: bool
) -> RawBlocks:
    batches: dict[Blueprint, list[_Batch]] = {}
    fills, stretches = [], []
    for file, window in windows:
        if file.blueprint not in batches:
            batches[file.blueprint] = list(_batches(file, start, stop, together))
        host = window.array(start, stop)
        stretches.append((twin := workspace.twin(host), host))
        for batch in batches[file.blueprint]:
            node = crop(file.planner.tree(batch.tensors[0], file.rank), batch.box)
            node = node if batch.tensors[0].sources else tiled(node, workspace.tile)
            sources = [tensor.sources for tensor in batch.tensors] if len(batch.tensors) > 1 else []
            fills.append(Fill(node, twin, batch.offsets, sources))

    def download() -> None:
        for twin, host in stretches:
            workspace.download(twin, host)

    raw = evaluate(workspace, fills, download)
    workspace.wait()
    return raw


def _batches(file: WeightFile, start: int, stop: int, together: bool) -> Iterator[_Batch]:
    """Each tensor's whole rows, and the broken ones at either end of the stretch."""
    alike: dict[tuple[object, Box | None, int, int], list[tuple[OutputTensor, int]]] = defaultdict(list)
    for segment, inner, offset, length in file.blueprint.clip(start, stop):
        if isinstance(segment, Payload):
            tensor = file.tensors[segment.key]
            kind = tensor.kind if together else tensor.key
            alike[kind, tensor.chunk, inner, length].append((tensor, offset - start))
    for (_, _, inner, length), members in alike.items():
        tensors, skipped = [tensor for tensor, _ in members], 0
        dtype = tensors[0].dtype
        for box in flat_boxes(tensors[0].shape, inner // dtype.size, (inner + length) // dtype.size):
            yield _Batch(box, tensors, [offset + skipped for _, offset in members])
            skipped += nbytes(dtype, extent(box))
