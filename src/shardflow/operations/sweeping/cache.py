"""What earlier sweeps found out, kept in one object so that a sweep need not ask a store about each step.

An entry's key is a digest of all that the finding rests on, with the size and version of each file. So
after any change the entry is simply not found. Losing the cache costs only time, and nothing is ever
removed on its word.
"""

import contextlib
import functools
import hashlib
import json
import posixpath
from importlib.metadata import version

from pydantic import BaseModel, ValidationError

from shardflow.errors import ShardflowError
from shardflow.layouts import LAYOUTS, SETTINGS_FILES
from shardflow.operations.sweeping.assessment import Assessment, Assessor
from shardflow.operations.sweeping.finding import Checkpoint
from shardflow.operations.sweeping.steps import position
from shardflow.operations.sweeping.trees import Trees, named_files
from shardflow.pipeline.fingerprint import shaping_options
from shardflow.schema.manifest import manifest_names
from shardflow.source.sidecars import is_sidecar
from shardflow.storage.folder import Stat

FOLDER = ".shardflow-cache"
_REVISION = 1
"""Raise this when the same files would be assessed otherwise."""
_LARGEST = 256 << 20


class Entries(BaseModel):
    releases: dict[str, Assessment] = {}
    passed_over: dict[str, str] = {}
    """Why, for each checkpoint whose headers showed that it is none to convert."""


def parse_entries(data: bytes) -> Entries:
    """A damaged cache is an empty one. Its first line is a digest of the rest."""
    digest, _, body = data.partition(b"\n")
    with contextlib.suppress(ValidationError):
        if digest == hashlib.sha256(body).hexdigest().encode():
            return Entries.model_validate_json(body)
    return Entries()


def entries_to_bytes(entries: Entries) -> bytes:
    body = entries.model_dump_json(exclude_defaults=True).encode()
    return hashlib.sha256(body).hexdigest().encode() + b"\n" + body


class Cache:
    """Only a remote destination has one. On a disk a manifest is quickly read, and its time proves little."""

    def __init__(self, trees: Trees, assessor: Assessor) -> None:
        self._trees, self._assessor, self._recipe = trees, assessor, trees.request.recipe
        self._name = f"{_digest(trees.source.url, trees.request.glob)}"
        self._request = self._request_digest() if trees.dest.remote else None
        self._found, self._used = self._read() if self._request else Entries(), Entries()
        self._sidecars = functools.cache(self._sidecars_around)
        self._state = functools.cache(lambda folder: _versions(trees.saved_below(folder)))

    def assess(self, folder: str, manifest: str, checkpoint: Checkpoint | None) -> Assessment:
        key = self._release_key(folder, manifest, checkpoint)
        if found := self._recall(key) or self._recall(self._with_sidecars(key, checkpoint)):
            return found
        assessment = self._assessor.assess(folder, manifest, checkpoint)
        if checkpoint and checkpoint.path in self._assessor.opened:
            key = self._with_sidecars(key, checkpoint)
        if key and not assessment.sidecars_changed:  # which is also said where the store failed to answer
            self._used.releases[key] = assessment
        return assessment

    def why_passed_over(self, checkpoint: Checkpoint) -> str | None:
        why = self._found.passed_over.get(self._checkpoint_key(checkpoint) or "")
        if why is not None:
            self.pass_over(checkpoint, why)
        return why

    def pass_over(self, checkpoint: Checkpoint, why: str) -> None:
        if key := self._checkpoint_key(checkpoint):
            self._used.passed_over[key] = why

    def save(self) -> None:
        """With only what this sweep used, so that it never outgrows the trees."""
        if self._used != self._found and not self._recipe.dry_run:
            with contextlib.suppress(OSError):
                self._trees.dest.child(FOLDER).put(self._name, entries_to_bytes(self._used))

    def _read(self) -> Entries:
        try:
            return parse_entries(self._trees.dest.child(FOLDER).open(self._name).read(0, _LARGEST))
        except OSError:
            return Entries()

    def _recall(self, key: str | None) -> Assessment | None:
        if key is None or key not in self._found.releases:
            return None
        return self._used.releases.setdefault(key, self._found.releases[key])

    def _request_digest(self) -> str | None:
        """None where an option names what cannot be read. Whoever needs it will say so."""
        try:
            model, inputs = self._assessor.stated_model, self._assessor.inputs
        except (ShardflowError, OSError):
            return None
        if not all(file.identity for each in inputs for file in each.files):
            return None
        options = shaping_options(self._recipe) | {"require_finite": self._recipe.require_finite}
        records = [each.model_dump(mode="json") for each in inputs]
        return _digest(_REVISION, version("shardflow"), self._name, options, model, records)

    def _release_key(self, folder: str, manifest: str, checkpoint: Checkpoint | None) -> str | None:
        if self._request is None:
            return None
        release = _versions(self._trees.published_below(folder))
        if checkpoint is None:
            return _key(self._request, folder, manifest, release)
        newer = self._assessor.has_newer_sidecars(checkpoint, manifest)
        state = self._state(_step_folder(checkpoint)) if self._recipe.training_state else ""
        source = _key(checkpoint.path, _versions(checkpoint.files), newer, state)
        return _key(self._request, folder, manifest, release, source)

    def _checkpoint_key(self, checkpoint: Checkpoint) -> str | None:
        if self._request is None:
            return None
        beside = {} if checkpoint.position.in_name else self._trees.saved.folders.get(checkpoint.folder, {})
        manifests = {name: beside[name] for name in manifest_names(beside)}
        return _key(self._request, checkpoint.path, _versions(checkpoint.files | manifests))

    def _with_sidecars(self, key: str | None, checkpoint: Checkpoint | None) -> str | None:
        """The key for an assessment that had to open the checkpoint, and so rests on more files."""
        if key is None or checkpoint is None:
            return None
        return _key(key, self._sidecars(checkpoint.folder), self._option_files)

    def _sidecars_around(self, folder: str) -> str | None:
        """In the folder, inside it, and in the one around it, which is where DeepSpeed's lie."""
        around = self._trees.saved.folders.get(posixpath.dirname(folder), {})
        return _versions(_sidecars_among(around | self._trees.saved_below(folder)))

    @functools.cached_property
    def _option_files(self) -> str | None:
        layouts = [self._recipe.layout, self._recipe.source_layout]
        urls = [*self._recipe.companion, *(name for name in layouts if name and name not in LAYOUTS)]
        try:
            return _versions(named_files(urls, self._recipe))
        except OSError:
            return None


def _step_folder(checkpoint: Checkpoint) -> str:
    """All of a step's training state lies below it."""
    around = posixpath.dirname(checkpoint.folder)
    return around if position(f"{around}/model").step is not None else checkpoint.folder


def _sidecars_among(files: dict[str, Stat]) -> dict[str, Stat]:
    names = {path: posixpath.basename(path) for path in files}
    return {path: files[path] for path, name in names.items() if is_sidecar(name) or name in SETTINGS_FILES}


def _versions(files: dict[str, Stat]) -> str | None:
    """None where the store does not tell a file's version, so that a change could go unseen."""
    if not all(stat.identity for stat in files.values()):
        return None
    return _digest({name: (stat.size, stat.identity) for name, stat in files.items()})


def _key(*facts: object) -> str | None:
    return None if None in facts else _digest(*facts)


def _digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
