"""A worker's side. It plans for itself from the source's headers, so that only sums and receipts travel."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version

from shardflow import stages
from shardflow.cluster.crew import Brief
from shardflow.errors import RequestError, ShardflowError, VerificationError, storage_errors
from shardflow.executor import Output, groups, write_windows
from shardflow.job import Job, Planned
from shardflow.manifest import FileRecord
from shardflow.preflight import plan_release
from shardflow.storage.checksum import Crc
from shardflow.storage.folder import File, WritableFolder
from shardflow.verifier.comparison import Region
from shardflow.verifier.ledger import Sums
from shardflow.verifier.readback import read_back
from shardflow.verifier.sides import Side
from shardflow.verifier.tally import Tally
from shardflow.verifier.verdicts import full_walk
from shardflow.workspace import choose_device

TOKEN = ".cluster"
"""A file in the staging folder, by which a worker knows that it sees the same one."""
_UNSHARED = "Every worker must reach the source and the destination under the same URLs, with credentials."


@dataclass(frozen=True)
class Share:
    """What one errand did to one file."""

    crc: Crc
    payload_crcs: dict[str, Crc]
    receipts: dict[int, str]


class _Post:
    """A worker's state for one run."""

    def __init__(self, brief: Brief) -> None:
        self.job, self.brief = Job(brief.recipe), brief
        self.written: tuple[Side, dict[str, File]] | None = None
        host = f"the worker on {socket.gethostname()}"
        if (own := version("shardflow")) != brief.version:
            raise RequestError(f"{host} has shardflow {own}, but this machine has {brief.version}")
        self.device = choose_device(brief.recipe.device)
        with contextlib.ExitStack() as attempt:
            attempt.push(self.job)
            try:
                self.planned, self.staging = self._plan()
            except ShardflowError as error:
                problems = [error.headline, *error.problems]
                raise RequestError(f"{host} does not share this run's storage", problems, _UNSHARED) from None
            attempt.pop_all()

    def _plan(self) -> tuple[Planned, WritableFolder]:
        source = stages.fetch(self.job)
        bound = stages.remap(self.job, source)
        with storage_errors():
            planned = plan_release(self.job, source, bound)
            if planned.fingerprint != self.brief.fingerprint:
                raise RequestError(f"it finds other files at {source.url}, or the store tells no versions")
            folder = planned.elsewhere or planned.dest
            if TOKEN not in (staging := folder.child(self.brief.staging)).files():
                raise RequestError(f"it does not see what this machine writes to {folder.url}")
        return planned, staging


_posts: dict[str, _Post] = {}


def _post(brief: Brief) -> _Post:
    if brief.staging not in _posts:
        while _posts:
            _posts.popitem()[1].job.close()
        _posts[brief.staging] = _Post(brief)
    return _posts[brief.staging]


def report_for_duty(brief: Brief) -> str:
    """Returns the kind of device that it will use."""
    return _post(brief).device.type


def write(
    brief: Brief,
    group: int,
    tickets: Sequence[str],
    starts: Sequence[int],
    known: Sequence[Mapping[str, int]] | None,
) -> tuple[list[Share], list[int]]:
    """Some windows of a group of files. Also returns those that it had to hold back."""
    post, budget = _post(brief), brief.budget
    with storage_errors(), contextlib.ExitStack() as cleanup:
        outputs = []
        for number, file in enumerate(groups(post.planned.plan.weights, budget)[group]):
            writer = post.staging.join(file.name, file.blueprint.size, budget.window, tickets[number])
            cleanup.callback(writer.abandon)
            outputs.append(Output(file, writer, known[number] if known else None))
        held = write_windows(outputs, starts, budget, post.device, lambda done: None)
        return [
            Share(
                each.crc,
                {key: crc for key, crc in each.payload_crcs.items() if crc.summed},
                each.writer.leave(),
            )
            for each in outputs
        ], held


def verify(
    brief: Brief, records: Sequence[FileRecord], regions: Sequence[Region]
) -> tuple[Tally, list[Sums]]:
    """What it found, and what it summed of the source and of the output."""
    post = _post(brief)
    source, keymap = post.planned.source, post.planned.target.keymap
    with storage_errors():
        if post.written is None:
            output, files, problems = read_back(post.staging, records, keymap.target, lazily=True)
            if problems:
                raise VerificationError(f"the output does not match {source.url}", problems)
            post.written = output, files
        walk = full_walk(source, keymap, *post.written, records)
        walk.run(brief.recipe.memory, post.device, lambda done: None, regions)
    return walk.tally, [ledger.sums for ledger in walk.ledgers.values()]
