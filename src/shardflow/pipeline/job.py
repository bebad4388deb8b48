"""One run, and the records that its stages hand on. They stay in one process and hold no tensors."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from shardflow.errors import storage_errors
from shardflow.models.model import Model
from shardflow.planning.plan import Companion, Plan, SmallFile, WeightFile
from shardflow.planning.targeting import Target
from shardflow.progress import Progress, Silent
from shardflow.runtime.budget import WriteBudget
from shardflow.schema.manifest import FileRecord, Findings, Manifest, StoreCheck
from shardflow.schema.recipe import Recipe
from shardflow.source.fetched import Source
from shardflow.storage.aliases import Aliases, remembering
from shardflow.storage.folder import Confirmation, Stat, WritableFolder
from shardflow.storage.publication import Publication
from shardflow.wording import Problem

if TYPE_CHECKING:
    from shardflow.runtime.workspace import Backend
    from shardflow.verifier.evidence import Evidence
    from shardflow.verifier.release_check import ReleaseCheck


class Workers(Protocol):
    """Other machines that have found a run's storage, and write and verify for it."""

    @property
    def devices(self) -> str:
        """Those that have written, in words."""

    def write(
        self, files: Sequence[WeightFile], evidence: Evidence, report: Callable[[int], None]
    ) -> set[Confirmation | None]:
        """As `write_files`. What their verifiers found is added to the evidence."""

    def read_back(self, records: Sequence[FileRecord], progress: Progress) -> list[Problem]:
        """As `checksum_problems`, of the staging folder."""


Cluster = Callable[["Job", "Planned", WritableFolder], Workers]
"""Starts the workers for a plan and its staging folder."""


class Job(contextlib.ExitStack):
    """Owns a run's open files, its lease and its staging folder, and gives them up however it ends."""

    def __init__(
        self,
        recipe: Recipe,
        progress: Progress | None = None,
        cluster: Cluster | None = None,
        state: Mapping[str, object] | None = None,
    ) -> None:
        """A `state` dict in memory stands for the recipe's source."""
        super().__init__()
        self.state = state
        self.recipe, self.progress, self.cluster = recipe, progress or Silent(), cluster
        self.aliases: Aliases = {}
        self.seconds: dict[str, float] = {}
        self.publication: Publication | None = None
        """Once it has taken the lease. After the job, this tells what was cleaned up."""

    @property
    def own_share(self) -> Recipe:
        """For what this process computes. With a cluster, the device is the workers'."""
        return self.recipe.model_copy(update={"device": "cpu"}) if self.cluster else self.recipe

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        with storage_errors(), remembering(self.aliases):
            yield
        self.seconds[name] = round(time.monotonic() - start, 3)


@dataclass(frozen=True)
class Planned:
    source: Source
    model: Model | None
    target: Target
    plan: Plan
    dest: WritableFolder
    elsewhere: WritableFolder | None
    """Where the files are written and verified, if not in the destination."""
    budget: WriteBudget
    recipe: dict[str, Any]
    fingerprint: str
    left_behind: Mapping[str, str] = field(default_factory=dict)
    """Why, for each file or folder beside the weights that is not published."""


@dataclass(frozen=True)
class DestinationChanges:
    """What publishing would do to the destination."""

    published: Manifest | None = None
    """The same release, if it is there and whole."""
    write: list[SmallFile] = field(default_factory=list)
    keep: list[SmallFile] = field(default_factory=list)
    retire: dict[str, Stat] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    copy: list[Companion] = field(default_factory=list)
    """The companions that do not lie there already."""
    carry: list[Companion] = field(default_factory=list)
    """The same of the carried files, where nothing is in their way."""
    carried_already: list[Companion] = field(default_factory=list)

    @property
    def copies(self) -> list[Companion]:
        return [*self.copy, *self.carry]


@dataclass(frozen=True)
class Written:
    publication: Publication
    folder: WritableFolder
    check: ReleaseCheck
    """It has seen every window, and has yet to give its verdict."""
    confirmed: set[Confirmation | None]
    """By the weights' writers."""
    versions: dict[str, Stat]
    """Of the staged files when their writers had finished."""
    backend: Backend
    """This process's."""
    warnings: tuple[str, ...]
    workers: Workers | None = None
    """If a cluster wrote them."""

    @property
    def device(self) -> str:
        return self.workers.devices if self.workers else self.backend.name


@dataclass(frozen=True)
class Staged:
    planned: Planned
    changes: DestinationChanges
    files: tuple[FileRecord, ...]
    written: Written | None = None
    """None in a dry run, and where the release is already there."""
    recovered: bool = False
    """The release is there because this run finished a dead one's commit."""

    @property
    def status(self) -> Literal["published", "already-published", "planned"]:
        if self.changes.published:
            return "already-published"
        return "published" if self.written else "planned"


@dataclass(frozen=True)
class Verified:
    staged: Staged
    findings: Findings | None
    store_check: StoreCheck | None
