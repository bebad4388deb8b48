"""The side of the run that holds the lease: it cuts the work into errands, and adds up what they return."""

from __future__ import annotations

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version

from shardflow.cluster import errands
from shardflow.cluster.crew import Brief, Crew
from shardflow.configs import PRESETS
from shardflow.executor import Output, creating, groups, windows
from shardflow.fingerprint import fingerprint
from shardflow.job import Job, Planned
from shardflow.layouts import LAYOUTS
from shardflow.manifest import FileRecord
from shardflow.plan import WeightFile
from shardflow.recipe import Recipe
from shardflow.storage.folder import WritableFolder
from shardflow.storage.urls import scheme
from shardflow.verifier.blocks import batched
from shardflow.verifier.comparison import Walk
from shardflow.wording import count

_ERRANDS_EACH = 4
"""For each worker at least, so that a slow one holds up little."""
_LARGEST_ERRAND = 4 << 30
"""What a killed worker can cost."""
_LEAST_ERRAND = 64 << 20

_Windows = tuple[int, Sequence[int]]
"""A group of files, and where its windows start."""


def muster(job: Job, planned: Planned, staging: WritableFolder) -> tuple[Brief, str]:
    """Has every machine find the source and the staging folder. Also returns their devices, in words."""
    plan, recipe = replace(planned.plan, companions=[]), {**planned.recipe, "companion": []}
    identity = fingerprint(recipe, planned.source, planned.model, planned.target, plan)
    brief = Brief(
        _portable(job.recipe), identity, version("shardflow"), staging.url.rpartition("/")[2], planned.budget
    )
    staging.put(errands.TOKEN, b"")
    devices = _crew(job).on_every_machine(
        "join", functools.partial(errands.report_for_duty, brief), lambda: job.progress.advance("join", 0, 0)
    )
    return brief, ", ".join(f"{kind} on {count(number, 'node')}" for kind, number in Counter(devices).items())


def write_spread(
    job: Job,
    brief: Brief,
    files: Sequence[WeightFile],
    staging: WritableFolder,
    report: Callable[[int], None],
) -> dict[str, int]:
    """As `write_files`. A second round writes the few windows that had to wait for another errand's sums."""
    budget, size = brief.budget, _errand_size(job, sum(file.blueprint.size for file in files))
    first: list[_Windows] = []
    for number, group in enumerate(groups(files, budget)):
        starts, step = windows(group, budget), max(1, size // (budget.window * len(group)))
        first += [(number, starts[at : at + step]) for at in range(0, len(starts), step)]
    with creating(files, staging, budget) as outputs:
        by_group = [outputs[at : at + budget.files] for at in range(0, len(outputs), budget.files)]
        held = _write_round(job, brief, by_group, first, False, report)
        shares = _crew(job).size
        second = [(number, starts[n::shares]) for number, starts in held.items() for n in range(shares)]
        _write_round(job, brief, by_group, [errand for errand in second if errand[1]], True, report)
    return {output.file.name: output.crc.value for output in outputs}


def _write_round(
    job: Job,
    brief: Brief,
    by_group: Sequence[Sequence[Output]],
    work: Sequence[_Windows],
    is_summed: bool,
    report: Callable[[int], None],
) -> dict[int, list[int]]:
    def known(output: Output, starts: Sequence[int]) -> dict[str, int]:
        keys = (
            key for start in starts for key in output.blueprint.crcs_in(start, start + brief.budget.window)
        )
        return {key: output.payload_crcs[key].value for key in keys}

    def alive() -> None:
        report(sum(output.crc.summed for group in by_group for output in group))

    todo = [
        functools.partial(
            errands.write,
            brief,
            number,
            [output.writer.ticket() for output in by_group[number]],
            starts,
            [known(output, starts) for output in by_group[number]] if is_summed else None,
        )
        for number, starts in work
    ]
    held: dict[int, list[int]] = defaultdict(list)
    for position, (shares, waiting) in _crew(job).run("write", todo, alive):
        number = work[position][0]
        held[number] += waiting
        for output, share in zip(by_group[number], shares, strict=True):
            output.crc.absorb(share.crc)
            output.writer.accept(share.receipts)
            for key, crc in () if is_summed else share.payload_crcs.items():
                output.payload_crcs[key].absorb(crc)
    alive()
    return held


def verify_spread(
    job: Job, brief: Brief, records: Sequence[FileRecord], walk: Walk, report: Callable[[int], None]
) -> None:
    """As `Walk.run`."""
    size = _errand_size(job, sum(record.size for record in records))
    todo = [
        functools.partial(errands.verify, brief, records, regions)
        for regions in batched(walk.regions(size // 4), size, most=None)
    ]
    for _, (tally, sums) in _crew(job).run("compare", todo, lambda: report(walk.tally.bytes)):
        walk.tally.absorb(tally)
        for ledger, summed in zip(walk.ledgers.values(), sums, strict=True):
            ledger.absorb(summed)


def _crew(job: Job) -> Crew:
    assert job.crew is not None
    return job.crew


def _errand_size(job: Job, total: int) -> int:
    """Never far below what a worker holds at once."""
    least = min(_LEAST_ERRAND, job.recipe.memory)
    return max(least, min(_LARGEST_ERRAND, total // (_crew(job).size * _ERRANDS_EACH)))


def _portable(recipe: Recipe) -> Recipe:
    """With paths that mean the same in any working directory, and without what stays with this machine."""
    named = {"model": set(PRESETS), "layout": set(LAYOUTS), "source_layout": set(LAYOUTS)}
    paths = {
        field: os.path.join(os.getcwd(), os.path.expanduser(url))
        for field in ("source", "dest", "staging", *named)
        if (url := getattr(recipe, field)) and scheme(url) is None and url.lower() not in named.get(field, ())
    }
    return recipe.model_copy(update=paths | {"companion": (), "cluster": None})
