"""A sweep without Prefect, over tiny checkpoints on a disk."""

import os
import time

import torch

import shardflow
from shardflow.operations.sweeping.backlog import Backlog
from shardflow.operations.sweeping.pruning import finish_prunings, prune_releases
from shardflow.operations.sweeping.request import sweep_request
from shardflow.schema.results import Sweep
from shardflow.storage.journal import Journal
from shardflow.storage.local import LocalFolder
from tests.checkpoints import save

MANIFEST = "model.shardflow.json"
_LONG_AGO = time.time() - 100_000


def sweep(source, dest, keep=None, glob=None, latest=None, **options):
    """The flow's steps, in its order."""
    recipe = shardflow.Recipe(source=source, dest=dest, **options)
    backlog = Backlog(sweep_request(recipe, glob, latest, 0, keep))
    finished, checkpoints = finish_prunings(backlog.trees), []
    for status in filter(None, map(backlog.reconsider, backlog.statuses)):
        outcome, detail = status.outcome, status.detail
        if outcome is None:
            try:
                outcome = shardflow.convert(*backlog.urls(status.checkpoint), **options).status
            except shardflow.ShardflowError as error:
                outcome, detail = "failed", str(error)
        checkpoints.append(backlog.record(status, outcome, detail))
    pruning = prune_releases(backlog)
    return Sweep(
        source=backlog.source.url,
        dest=backlog.dest.url,
        checkpoints=checkpoints,
        pruned=finished.releases + pruning.releases,
        warnings=pruning.warnings,
    )


def train(runs, *steps, pattern="step-{}/model.pt", start=0):
    """Saves each step a second after the one before, beginning `start` seconds into the run."""
    for number, step in enumerate(steps):
        path = save(
            {"weight": torch.full((64,), float(number if isinstance(step, str) else step))},
            runs / pattern.format(step),
        )
        os.utime(path, (_LONG_AGO + start + number,) * 2)


def plant_journal(folder, *files):
    stats = LocalFolder(str(folder)).files_with(files)
    retire = {name: (stats[name].size, stats[name].identity) if name in stats else (1, "") for name in files}
    journal = Journal([], None, state="pruning", retire=retire)
    (folder / journal.file).write_bytes(journal.to_bytes())
    return folder / journal.file


def outcomes(result):
    return {checkpoint.step: checkpoint.outcome for checkpoint in result.checkpoints}


def pruned(result):
    return {release.step: release.outcome for release in result.pruned}


def names(folder):
    return sorted(os.listdir(folder))
