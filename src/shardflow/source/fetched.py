"""What the fetch stage gives the others: a checkpoint's pinned files, its index, and what lies around it."""

import contextlib
from collections.abc import Iterator, Set
from dataclasses import dataclass, field

from shardflow.errors import ShardflowError
from shardflow.formats.metadata import NO_METADATA, Metadata
from shardflow.index.entries import Index
from shardflow.layouts.layout import Layout
from shardflow.models.lora import LoraSettings
from shardflow.schema.manifest import Manifest
from shardflow.source.sidecars import (
    Description,
    Sidecar,
)
from shardflow.source.state_files import SavedTraining
from shardflow.storage.folder import File, Folder, Stat
from shardflow.storage.urls import scheme


@dataclass(frozen=True)
class Surroundings:
    """The folder in which a checkpoint's config would lie."""

    folder: Folder
    files: list[str]
    is_named: bool
    """The user named one of its files, and no manifest stands behind that."""


@dataclass(frozen=True)
class Adapter:
    """A peft LoRA."""

    url: str
    config: File
    settings: LoraSettings
    weights: "Source | None"
    may_be_inside: bool
    """Its config was named, so weights inside the source come before those beside it."""
    sidecars: dict[str, Sidecar]
    """The tokenizer that it was trained with."""


@dataclass(frozen=True)
class Source:
    url: str
    """Its folder's, or its only file's. Safe to show."""
    name: str
    format: str
    files: list[File]
    """The weight files, in rank order."""
    ranks: list[Index]
    numbered: bool
    count_is_certain: bool
    """False where nothing so far rules out that the last ranks are missing."""
    manifest: Manifest | None
    pp: int = 1
    """The stages that `ranks` were joined from."""
    stage_copies: Set[str] = frozenset()
    """The entries that repeat a tensor of an earlier stage or expert-parallel rank."""
    ep: int = 1
    """The expert-parallel ranks that each stage was joined from, where they had files of their own."""
    virtual_stages: int = 1
    savers: int | None = None
    """For DCP's safetensors, which are read as one rank: how many ranks have files."""
    addresses: Set[str] = frozenset()
    """Every file that belongs to it, none of which may ever be changed."""
    description: Description = field(default_factory=Description)
    checksums: dict[File, str] = field(default_factory=dict)
    """What its manifest records."""
    warnings: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()
    """The files or folders beside it that hold its training state."""
    resume_warnings: tuple[str, ...] = ()
    """That a release made without those cannot resume training."""
    stated_source: Layout | None = None
    stated_target: Layout | None = None
    """--source-layout and --layout."""
    metadata: Metadata = NO_METADATA
    surroundings: Surroundings | None = None
    ignored: tuple[str, ...] = ()
    """Other weights in its folder."""
    averaged: tuple["Source", ...] = ()
    adapters: tuple[Adapter, ...] = ()
    location: str = ""
    """Of a checkpoint to average: the file or folder that was named, by which it can be found again."""
    training: SavedTraining | None = None
    """With --training-state. `ranks` then has only the weights."""

    @property
    def inputs(self) -> list["Source"]:
        """The other checkpoints whose tensors are read."""
        return [*self.averaged, *(each.weights for each in self.adapters if each.weights)]

    @property
    def all_files(self) -> list[File]:
        state = self.training.files if self.training else ()
        return [*(file for each in (self, *self.inputs) for file in each.files), *state]

    def owns(self, address: str, name: str, stat: Stat) -> bool:
        """A web address says nothing of the bucket behind it, so there a file is known by its ETag."""
        return address in self.addresses or (
            scheme(self.url) in ("http", "https")
            and any((file.name, Stat(file.size, file.identity)) == (name, stat) for file in self.files)
        )

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """Fails if the files have changed by the end. A change also explains any fault found on the way."""
        try:
            yield
        except ShardflowError:
            self._check_unchanged()
            raise
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        for file in self.all_files:
            file.check_unchanged()
