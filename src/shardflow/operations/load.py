"""One rank's tensors, read straight from a checkpoint or from a state dict in memory."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from shardflow.errors import RequestError
from shardflow.index.boxes import nbytes
from shardflow.mapping.keymap import Arrangement
from shardflow.pipeline import stages
from shardflow.pipeline.job import Job
from shardflow.planning.lazy import Node
from shardflow.planning.plan import divide
from shardflow.planning.planner import rank_tensors
from shardflow.planning.targeting import resolve_target
from shardflow.runtime.budget import Reads
from shardflow.runtime.devices import choose_device
from shardflow.runtime.on_torch import TorchBackend
from shardflow.source.fetched import Source
from shardflow.verifier.source_check import check_source
from shardflow.wording import printable
from shardflow.writer.loading import load_tensors

_GROUP = 64 << 20
"""Bytes of small tensors that an iterator reads at once."""


@dataclass(frozen=True)
class _Loader:
    job: Job
    source: Source
    device: torch.device
    nodes: dict[str, Node]
    warnings: tuple[str, ...]

    def read(self, nodes: dict[str, Node]) -> dict[str, torch.Tensor]:
        with self.job.stage("load"), self.source.pinned():
            return load_tensors(nodes, self.device, self.job.recipe.memory, Reads.of(self.source.all_files))

    def warn(self) -> None:
        for warning in self.warnings:
            warnings.warn(printable(warning), stacklevel=4)  # the caller of shardflow.load


def load_rank(job: Job, rank: int) -> dict[str, torch.Tensor]:
    with job:
        loader = _plan(job, rank)
        tensors = loader.read(loader.nodes)
    loader.warn()
    return tensors


def iterate_rank(job: Job, rank: int) -> Iterator[tuple[str, torch.Tensor]]:
    """A bad request fails here, and not at the first tensor."""
    with contextlib.ExitStack() as on_failure:
        loader = _plan(on_failure.enter_context(job), rank)
        loader.warn()
        tensors = _one_by_one(loader)
        weakref.finalize(tensors, on_failure.pop_all().close)  # also if it is never begun
    return tensors


def _one_by_one(loader: _Loader) -> Iterator[tuple[str, torch.Tensor]]:
    with loader.job:
        most = min(_GROUP, loader.job.recipe.memory)
        for group in divide(loader.nodes, lambda node: nbytes(node.dtype, node.shape), most):
            tensors = loader.read(group)
            for key in group:
                yield key, tensors.pop(key)


def _plan(job: Job, rank: int) -> _Loader:
    device, source = choose_device(job.recipe.device), stages.fetch(job)
    target = resolve_target(source, stages.remap(job, source), job.recipe, "load")
    _check_rank(rank, target.keymap.target)
    with job.stage("load"), source.pinned():
        check_source(source.url, target.keymap, job.recipe.memory, TorchBackend(device))
    return _Loader(job, source, device, rank_tensors(target.keymap, rank), target.warnings)


def _check_rank(rank: object, ranks: Arrangement) -> None:
    if not isinstance(rank, int) or not 0 <= rank < ranks.tp * ranks.pp:
        outer = (("pp", ranks.form.pp), ("ep", ranks.ep_groups))
        mesh = f"tp={ranks.tp}" + "".join(f" and {axis}={size}" for axis, size in outer if size > 1)
        raise RequestError(
            f"there is no rank {rank!r} at {mesh}: ranks count from 0 to {ranks.tp * ranks.pp - 1}"
        )
