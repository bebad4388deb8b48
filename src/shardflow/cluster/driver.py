"""The side of the run that holds the lease: it hands out work items, and adds up what they return."""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from shardflow.cluster import worker
from shardflow.cluster.pool import RunSpec, WorkerPool
from shardflow.layouts import LAYOUTS
from shardflow.models.configs import PRESETS
from shardflow.pipeline.fingerprint import fingerprint
from shardflow.pipeline.job import Job, Planned
from shardflow.planning.plan import WeightFile
from shardflow.progress import Progress
from shardflow.schema.checksums import presence_problems
from shardflow.schema.manifest import FileRecord
from shardflow.schema.recipe import Recipe
from shardflow.storage.checksum import Crc, mismatch
from shardflow.storage.folder import Confirmation, WritableFolder
from shardflow.storage.urls import scheme
from shardflow.verifier.evidence import Evidence
from shardflow.wording import Problem, count
from shardflow.writer.executor import Output, creating, groups, windows

_ITEMS_EACH = 4
"""For each worker at least, so that a slow one holds up little."""
_LARGEST_ITEM = 4 << 30
"""What a killed worker can cost."""
_LEAST_ITEM = 64 << 20

_Windows = tuple[int, Sequence[int]]
"""A group of files, and where its windows start."""


def start_driver(pool: WorkerPool, job: Job, planned: Planned, staging: WritableFolder) -> Driver:
    """Has every machine find the source, and write to the staging folder."""
    plan, recipe = replace(planned.plan, companions=[]), {**planned.recipe, "companion": []}
    identity = fingerprint(recipe, planned.source, planned.model, planned.target, plan)
    name = staging.url.rpartition("/")[2]
    spec = RunSpec(
        _portable(job.recipe),
        identity,
        worker.headers(plan),
        worker.build(),
        name,
        staging.uploads,
        planned.budget,
        job.aliases,
    )
    staging.put(worker.TOKEN, b"")
    machines = pool.on_every_machine(
        "join", functools.partial(worker.join, spec), lambda: job.progress.advance("join", 0, 0)
    )
    return Driver(pool, spec, staging, len(machines))


@dataclass
class Driver:
    """Hands out the work to a pool that has found the run's storage."""

    pool: WorkerPool
    spec: RunSpec
    staging: WritableFolder
    machines: int
    _kinds: set[str] = field(default_factory=set)
    _confirmed: set[Confirmation | None] = field(default_factory=set)

    @property
    def devices(self) -> str:
        """Those that have written, in words."""
        return f"{' and '.join(sorted(self._kinds))} on {count(self.machines, 'node')}"

    def write(
        self, files: Sequence[WeightFile], evidence: Evidence, report: Callable[[int], None]
    ) -> set[Confirmation | None]:
        """As `write_files`. A second round writes the few windows that had to wait for others' sums."""
        budget, size = self.spec.budget, self._item_size(sum(file.blueprint.size for file in files))
        first: list[_Windows] = []
        for number, group in enumerate(groups(files, budget)):
            starts, step = windows(group, budget), max(1, size // (budget.window * len(group)))
            first += [(number, starts[at : at + step]) for at in range(0, len(starts), step)]

        def alive() -> None:
            report(sum(stop - start for file in evidence.files.values() for start, stop, _ in file.checked))

        with creating(files, self.staging, budget) as outputs:
            held, shares = self._write_round(outputs, first, False, evidence, alive), self.pool.size
            second = [(number, starts[n::shares]) for number, starts in held.items() for n in range(shares)]
            self._write_round(outputs, [item for item in second if item[1]], True, evidence, alive)
        return self._confirmed

    def _write_round(
        self,
        outputs: Sequence[Output],
        work: Sequence[_Windows],
        is_summed: bool,
        evidence: Evidence,
        alive: Callable[[], None],
    ) -> dict[int, list[int]]:
        by_group, window = groups(outputs, self.spec.budget), self.spec.budget.window

        def known(output: Output, starts: Sequence[int]) -> dict[str, int]:
            """A sum that is incomplete gives a wrong CRC, which the verifier refuses."""
            keys = (key for start in starts for key in output.blueprint.crcs_in(start, start + window))
            return {key: output.crc_of(key) or 0 for key in keys}

        todo = [
            functools.partial(
                worker.write,
                self.spec,
                number,
                [output.writer.ticket() for output in by_group[number]],
                starts,
                [known(output, starts) for output in by_group[number]] if is_summed else None,
            )
            for number, starts in work
        ]
        held: dict[int, list[int]] = defaultdict(list)
        for position, written in self.pool.run("write", todo, alive):
            number = work[position][0]
            held[number] += written.held
            self._kinds.add(written.device)
            evidence.absorb(written.evidence)
            for output, part in zip(by_group[number], written.parts, strict=True):
                self._confirmed.add(part.confirmed)
                output.writer.accept(part.receipts)
                if not is_summed:
                    output.crcs.absorb(part.payload_crcs)
        alive()
        return held

    def read_back(self, records: Sequence[FileRecord], progress: Progress) -> list[Problem]:
        """As `checksum_problems`, of the staging folder."""
        if problems := presence_problems(self.staging.files_with(record.name for record in records), records):
            return problems
        total, crcs = sum(record.size for record in records), {each.name: Crc(each.size) for each in records}
        size = self._item_size(total)
        work = [(each.name, start, start + size) for each in records for start in range(0, each.size, size)]
        todo = [functools.partial(worker.read_back, self.spec, *stretch) for stretch in work]

        def alive() -> None:
            progress.advance("verify", sum(crc.summed for crc in crcs.values()), total)

        for position, crc in self.pool.run("read back", todo, alive):
            crcs[work[position][0]].absorb(crc)
        faults = (mismatch(each.name, each.checksum or "", crcs[each.name].value) for each in records)
        return list(filter(None, faults))

    def _item_size(self, total: int) -> int:
        """Never far below what a worker holds at once."""
        least = min(_LEAST_ITEM, self.spec.recipe.memory)
        return max(least, min(_LARGEST_ITEM, total // (self.pool.size * _ITEMS_EACH)))


def _portable(recipe: Recipe) -> Recipe:
    """With paths that mean the same in any working directory, and without what stays with this machine."""
    named = {"model": set(PRESETS), "layout": set(LAYOUTS), "source_layout": set(LAYOUTS)}
    paths: dict[str, object] = {
        name: _absolute(url)
        for name in ("source", "dest", "staging", *named)
        if (url := getattr(recipe, name)) and url.lower() not in named.get(name, ())
    }
    paths |= {name: tuple(map(_absolute, getattr(recipe, name))) for name in ("average_with", "adapter")}
    return recipe.model_copy(update=paths | {"companion": (), "cluster": None, "device": "cpu"})


def _absolute(url: str) -> str:
    return url if scheme(url) else os.path.join(os.getcwd(), os.path.expanduser(url))
