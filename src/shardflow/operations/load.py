"""One rank's state dict, read straight from a checkpoint."""

import warnings

import torch

from shardflow.errors import RequestError
from shardflow.mapping.keymap import Arrangement
from shardflow.pipeline import stages
from shardflow.pipeline.job import Job
from shardflow.planning.planner import rank_tensors
from shardflow.planning.targeting import resolve_target
from shardflow.runtime.budget import Reads
from shardflow.runtime.devices import choose_device
from shardflow.runtime.on_torch import TorchBackend
from shardflow.schema.recipe import Recipe
from shardflow.verifier.source_check import check_source
from shardflow.wording import printable
from shardflow.writer.loading import load_tensors


def load_rank(recipe: Recipe, rank: int) -> dict[str, torch.Tensor]:
    target_device = choose_device(recipe.device)
    with Job(recipe) as job:
        source = stages.fetch(job)
        target = resolve_target(source, stages.remap(job, source), recipe, "load")
        _check_rank(rank, target.keymap.target)
        with job.stage("load"), source.pinned():
            check_source(source.url, target.keymap, recipe.memory, TorchBackend(target_device))
            nodes = rank_tensors(target.keymap, rank)
            tensors = load_tensors(nodes, target_device, recipe.memory, Reads.of(source.all_files))
    for warning in target.warnings:
        warnings.warn(printable(warning), stacklevel=3)  # the caller of shardflow.load
    return tensors


def _check_rank(rank: object, ranks: Arrangement) -> None:
    if not isinstance(rank, int) or not 0 <= rank < ranks.tp * ranks.pp:
        outer = (("pp", ranks.form.pp), ("ep", ranks.ep_groups))
        mesh = f"tp={ranks.tp}" + "".join(f" and {axis}={size}" for axis, size in outer if size > 1)
        raise RequestError(
            f"there is no rank {rank!r} at {mesh}: ranks count from 0 to {ranks.tp * ranks.pp - 1}"
        )
