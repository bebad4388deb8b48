"""One rank's tensors, streamed straight into memory on a device."""

import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from shardflow.index.boxes import flat_boxes
from shardflow.planning.lazy import Node, as_stored, crop, expansion
from shardflow.planning.tiling import tiled
from shardflow.runtime.budget import Reads, for_reading
from shardflow.runtime.on_torch import TorchBackend
from shardflow.runtime.workers import run_workers
from shardflow.storage.buffers import prefer_huge_pages
from shardflow.storage.folder import read_ranges
from shardflow.writer.evaluation import Fill, evaluate
from shardflow.writer.numerics import torch_dtype

_Batch = list[tuple[str, int, int]]
"""Keys, each with a start and a stop among its row-major elements."""


def load_tensors(
    nodes: dict[str, Node], device: torch.device, memory: int, reads: Reads
) -> dict[str, torch.Tensor]:
    """`memory` bounds the buffers; the result comes on top."""
    share, block = for_reading(memory, expansion(nodes.values()), reads)
    backend = TorchBackend(device)
    tensors = {
        key: torch.empty(node.shape, dtype=torch_dtype(node.dtype), device=device)
        for key, node in nodes.items()
    }
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # the caller's stream may still be using the memory that they got
    else:
        for tensor in tensors.values():
            prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)

    def make_worker(stop: threading.Event) -> Callable[[_Batch], int]:
        workspace = backend.workspace(share)

        def load_batch(batch: _Batch) -> int:
            with workspace.step(), torch.inference_mode():
                fills = [fill for key, *ends in batch for fill in _fills(nodes[key], tensors[key], *ends)]
                fills = [replace(fill, node=tiled(fill.node, workspace.tile)) for fill in fills]
                evaluate(workspace, _read_straight(fills) if device.type == "cpu" else fills)
            return 0

        return load_batch

    run_workers(share.workers, _batches(nodes, block), make_worker, lambda done: None, backend)
    return tensors


def _batches(nodes: dict[str, Node], block: int) -> Iterator[_Batch]:
    """About `block` bytes each, so that small tensors share their reads."""
    batch: _Batch = []
    room = block
    for key, node in nodes.items():
        start, total = 0, math.prod(node.shape)
        while start < total:
            if room < node.dtype.size:
                yield batch
                batch, room = [], block
            stop = min(total, start + room // node.dtype.size)
            batch.append((key, start, stop))
            start, room = stop, room - (stop - start) * node.dtype.size
    yield batch


def _fills(node: Node, tensor: torch.Tensor, start: int, stop: int) -> Iterator[Fill]:
    memory = tensor.view(-1).view(torch.uint8)
    for box in flat_boxes(node.shape, start, stop):
        yield Fill(part := crop(node, box), memory, [start * node.dtype.size])
        start += math.prod(part.shape)


def _read_straight(fills: list[Fill]) -> list[Fill]:
    """What lies in a file just as it is wanted goes through no buffer. Returns the rest."""
    requests, rest = [], []
    for fill in fills:
        if stored := as_stored(fill.node):
            (offset,) = fill.offsets
            requests.append((stored.file, stored.offset, fill.memory.numpy().data[offset:][: stored.nbytes]))
        else:
            rest.append(fill)
    read_ranges(requests)
    return rest
