"""Removing releases from one folder, and making sure that nothing else goes with them."""

import contextlib
import functools
import posixpath
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from shardflow.errors import RequestError
from shardflow.layouts import LAYOUTS
from shardflow.operations.sweeping.steps import release_position
from shardflow.operations.sweeping.trees import Trees, address_prefix, named_files
from shardflow.schema.manifest import SUFFIX, FileRecord, Manifest, manifest_names, read_manifest
from shardflow.storage import remote_lease
from shardflow.storage.copying import holds
from shardflow.storage.folder import Folder, Stat
from shardflow.storage.journal import Journal, journal_names, read_journal
from shardflow.storage.publication import Publication, publishing
from shardflow.storage.urls import scheme

_OUR_OWN = ".shardflow"
"""How the names of leases and journals begin."""
_JUST_CHANGED = "another run has just replaced or removed it"


class NotSafeError(Exception):
    """Why a folder is left as it is for now."""


def lease_patience(dest: Folder) -> float:
    """A lease that outlasts its expiry is a living run's."""
    return 1.5 * remote_lease.EXPIRY if dest.remote else 0


@dataclass(frozen=True)
class Removal:
    """What goes of one release."""

    manifest: str
    files: dict[str, Stat]
    """Without the manifest."""
    changed: list[str]
    """Its files that stay, because they are not as they were published."""


class Remover:
    """A folder is given by its path in the destination."""

    def __init__(self, trees: Trees, needed: Collection[str]) -> None:
        """The files at the `needed` addresses stay, whichever release lists them."""
        self._trees, self._dest, self._recipe = trees, trees.dest, trees.request.recipe
        self._root, self._needed = address_prefix(trees.dest), needed

    def preview(self, folder: str, manifests: Sequence[str]) -> list[Removal]:
        """Takes no lease, and judges files by their sizes alone."""
        return self._removals(folder, manifests, self._trees.published.folders[folder], reading=False)

    @contextlib.contextmanager
    def holding(self, folder: str) -> Iterator[Publication]:
        """The folder's lease, with what dead conversions left there settled. If no release remains, the lease
        and the folder go too."""
        home, deadline = self._dest.child(folder), time.monotonic() + lease_patience(self._dest)

        def waiting(holder: str) -> None:
            if time.monotonic() >= deadline:
                raise NotSafeError(f"another run is writing there: {holder}")

        if self._is_linked(folder):
            raise NotSafeError("its folder is a link, and nothing is changed through one")
        try:
            with publishing(home, waiting, self._inputs, memory=self._recipe.memory) as publication:
                yield publication
                if not manifest_names(home.files()):
                    publication.lease.erase_on_release()
        finally:  # another sweep may have emptied it
            self._dest.remove_if_empty(folder)

    def examine(self, folder: str, manifests: Sequence[str]) -> tuple[list[Removal], dict[str, Stat]]:
        """Under the lease: what goes of each release, and all those files in the order of their removal."""
        present, listed = self._dest.child(folder).files(), self._trees.published.folders[folder]
        if any(present.get(name) != listed[name] for name in manifests):
            raise NotSafeError(_JUST_CHANGED)
        removals = self._removals(folder, manifests, present, reading=True)
        retire = {each.manifest: present[each.manifest] for each in removals}
        return removals, retire | {name: stat for each in removals for name, stat in each.files.items()}

    def unfinished(self, folder: str, files: Iterable[str]) -> list[Journal]:
        """The prunings that were begun there."""
        journals = (read_journal(self._dest.child(folder), name) for name in journal_names(files))
        return [journal for journal in journals if journal and journal.state == "pruning"]

    def remains(self, folder: str, journal: Journal) -> tuple[list[str], Removal]:
        """The manifests that a dead pruning has removed, and what it has yet to remove.

        Its word is not enough to remove a manifest. A release that still has one is judged anew."""
        manifests = manifest_names(journal.retire)
        if not manifests or any(release_position(folder, each).step is None for each in manifests):
            raise NotSafeError(f"{journal.file} is not a sweep's. Check the folder's files, then remove it")
        present = self._dest.child(folder).files_with(journal.retire)
        listed = self._listed(folder, self._neighbours(folder, present, journal.retire, going=()))
        names = [name for name in journal.retire if name in present and self._may_go(folder, name, listed)]
        self._refuse_inputs(folder, names)
        files = {
            name: present[name]
            for name in names
            if present[name].identity and present[name] == Stat(*journal.retire[name])
            if not self._is_linked(posixpath.join(folder, name))
        }
        gone = [name for name in manifests if name not in present]
        return gone, Removal(manifests[0], files, [name for name in names if name not in files])

    def _removals(
        self, folder: str, manifests: Sequence[str], present: dict[str, Stat], reading: bool
    ) -> list[Removal]:
        if any(self._is_linked(posixpath.join(folder, name)) for name in manifests):
            raise NotSafeError("its manifest is a link, and nothing is changed through one")
        try:
            releases = {name: self._manifest(posixpath.join(folder, name)) for name in manifests}
        except FileNotFoundError:
            raise NotSafeError(_JUST_CHANGED) from None
        owned = [file.name for release in releases.values() for file in release.files if not file.kept]
        self._refuse_inputs(folder, [*manifests, *owned])
        present = present | self._dest.child(folder).nested(owned)
        listed = self._listed(folder, self._neighbours(folder, present, owned, going=manifests))
        removals = []
        # A release that borrows a sidecar goes before its owner, so that no crash leaves the file ownerless.
        for name in sorted(releases, key=lambda name: not any(file.kept for file in releases[name].files)):
            there = [file for file in releases[name].files if not file.kept and file.name in present]
            records = [file for file in there if self._may_go(folder, file.name, listed)]
            changed = [
                file.name
                for file in records
                if not self._is_intact(folder, file, present[file.name], reading)
            ]
            files = {file.name: present[file.name] for file in records if file.name not in changed}
            removals.append(Removal(name, files, changed))
        return removals

    def _is_intact(self, folder: str, file: FileRecord, stat: Stat, reading: bool) -> bool:
        if stat.size != file.size or not file.checksum or self._is_linked(posixpath.join(folder, file.name)):
            return False
        home = self._dest.child(folder)
        return not reading or holds(home, file.name, file.size, file.checksum, self._recipe.memory)

    def _may_go(self, folder: str, name: str, listed: Collection[str]) -> bool:
        path = posixpath.join(folder, name)
        if name.endswith(SUFFIX) or posixpath.basename(name).startswith(_OUR_OWN):
            return False
        return self._root + path not in listed and self._root + path not in self._needed

    def _is_linked(self, path: str) -> bool:
        return self._dest.address_of(path) != self._root + path

    def _manifest(self, path: str) -> Manifest:
        folder, name = posixpath.split(path)
        with contextlib.closing(self._dest.child(folder)) as home:
            try:
                return read_manifest(home, name)
            except RequestError as error:
                raise NotSafeError(f"{error.headline}, so nothing tells which files it needs") from None

    def _neighbours(
        self, folder: str, present: Iterable[str], names: Iterable[str], going: Collection[str]
    ) -> dict[str, Manifest]:
        """By path, the remaining releases that could list one of these files: beside, around and inside."""
        paths = [posixpath.join(folder, name) for name in manifest_names(present) if name not in going]
        for outer in _parents(folder):
            files = self._trees.published.folders.get(outer, {})
            paths += [posixpath.join(outer, name) for name in manifest_names(files)]
        for inner in {
            posixpath.join(folder, parent) for name in names for parent in _parents(name) if parent
        }:
            with contextlib.suppress(NotADirectoryError):
                paths += [f"{inner}/{name}" for name in manifest_names(self._dest.child(inner).files())]
        found = {}
        for path in paths:
            with contextlib.suppress(FileNotFoundError):  # it was pruned a moment ago
                found[path] = self._manifest(path)
        return found

    def _listed(self, folder: str, releases: dict[str, Manifest]) -> set[str]:
        """The addresses of their files."""
        for path, release in releases.items():
            if f"{release.source.url}/".startswith(self._dest.url_of(f"{folder}/")):
                raise NotSafeError(f"it is the source of {path}")
        return {
            self._dest.address_of(posixpath.join(posixpath.dirname(path), file.name))
            for path, release in releases.items()
            for file in release.files
        }

    def _refuse_inputs(self, folder: str, names: Iterable[str]) -> None:
        for name in names:
            if self._root + posixpath.join(folder, name) in self._inputs:
                raise NotSafeError(f"{name} is part of what this sweep reads, which is never changed")

    @functools.cached_property
    def _inputs(self) -> set[str]:
        """The address of every file in the source, and of every file that an option names."""
        recipe, source = self._recipe, self._trees.source
        addresses = set(map(source.address_of, self._trees.saved_below("")))
        layouts = [name for name in (recipe.layout, recipe.source_layout) if name not in LAYOUTS]
        for url in (recipe.model, *layouts, *recipe.companion, *recipe.average_with, *recipe.adapter):
            if url and scheme(url) not in ("hf", "http", "https"):
                with contextlib.suppress(FileNotFoundError):  # a preset is no file
                    addresses.update(named_files([url], recipe))
        return addresses


def _parents(path: str) -> list[str]:
    """The folders that lead to it, with an empty name for the outermost."""
    return ["/".join(parent.parts) for parent in PurePosixPath(path).parents]
