"""Holding one release against what a sweep asks for. Its checkpoint may be gone."""

import contextlib
import functools
import posixpath
import re
from collections.abc import Iterator
from datetime import datetime

from shardflow.errors import RequestError, ShardflowError
from shardflow.layouts import LAYOUTS
from shardflow.layouts.hf import HF
from shardflow.mapping.mapper import map_source
from shardflow.operations.sweeping.finding import Checkpoint, path_matches
from shardflow.operations.sweeping.trees import Trees
from shardflow.pipeline import stages
from shardflow.pipeline.fingerprint import changed_options
from shardflow.pipeline.job import Job
from shardflow.pipeline.preflight import plan_release
from shardflow.schema.manifest import SUFFIX, InputRecord, Manifest, Record, SourceFile, read_manifest
from shardflow.schema.recipe import Recipe
from shardflow.source.candidates import candidates, stem
from shardflow.source.inputs import read_inputs
from shardflow.source.record import input_records
from shardflow.source.sidecars import stated_digest
from shardflow.storage.folder import Stat


class Assessment(Record):
    """All that a sweep needs to know of a release."""

    is_whole: bool = True
    """Each of its files is there, at its size."""
    source_changed: bool = False
    sidecars_changed: bool = False
    other_recipe: str = ""
    """How it differs from what is asked for now, in words that follow "it was published"."""
    checkpoint_name: str = ""
    """Empty unless it has the place and the name that this sweep gives to the checkpoint it was made from."""
    matches_glob: bool = True
    saved: float | None = None
    """When its checkpoint was written, if that is known."""
    created: float = 0

    @property
    def conflict(self) -> str:
        if self.source_changed:
            return "it has changed since it was published"
        return f"it was published {self.other_recipe}" if self.other_recipe else ""


class Assessor:
    """Reads manifests, and a checkpoint's headers only where its manifest cannot tell."""

    def __init__(self, trees: Trees) -> None:
        self._trees, self._recipe = trees, trees.request.recipe
        self.opened: set[str] = set()
        """The checkpoints whose headers and sidecars an assessment rests on."""

    @functools.cached_property
    def stated_model(self) -> str:
        return stated_digest(self._recipe)

    @functools.cached_property
    def inputs(self) -> tuple[InputRecord, ...]:
        with contextlib.ExitStack() as folders:
            return input_records(*read_inputs(self._recipe, folders.callback))

    def assess(self, folder: str, manifest: str, checkpoint: Checkpoint | None) -> Assessment:
        with contextlib.closing(self._trees.dest.child(folder)) as home:
            release = read_manifest(home, manifest)
        source_changed = checkpoint is not None and self._has_changed(checkpoint, release)
        origin = None if source_changed else checkpoint
        other_recipe = self._other_recipe(release, origin)
        is_whole = all(self._size(posixpath.join(folder, file.name)) == file.size for file in release.files)
        sidecars_changed = False
        if origin and is_whole and not other_recipe and self.has_newer_sidecars(origin, manifest):
            sidecars_changed = not self._is_same(origin, release)
        return Assessment(
            is_whole=is_whole,
            source_changed=source_changed,
            sidecars_changed=sidecars_changed,
            other_recipe=other_recipe,
            checkpoint_name=self._checkpoint_name(folder, manifest, release, checkpoint),
            matches_glob=self._matches_glob(release, checkpoint),
            saved=_saved(release, origin),
            created=_created(release, self._trees.dest.url_of(posixpath.join(folder, manifest))),
        )

    def has_newer_sidecars(self, checkpoint: Checkpoint, manifest: str) -> bool:
        published = self._trees.published.folders[checkpoint.dest][manifest].modified
        return bool(published and checkpoint.described and checkpoint.described > published)

    def _size(self, path: str) -> int | None:
        folder, name = posixpath.split(path)
        stat = self._trees.published.folders.get(folder, {}).get(name)
        return stat.size if stat else None

    def _has_changed(self, checkpoint: Checkpoint, release: Manifest) -> bool:
        # DeepSpeed's files are recorded as seen from the folder of their run.
        step = posixpath.basename(self._trees.source.url_of(checkpoint.folder).rstrip("/"))
        files = {f"{step}/{name}": stat for name, stat in checkpoint.files.items()} | checkpoint.files
        now = [(file, files.get(file.name)) for file in release.source.files]
        state = (file for each in release.inputs if each.role == "training state" for file in each.files)
        now += [(file, self._trees.state_file(checkpoint, file.name)) for file in state]
        return not all(_unchanged(file, stat) for file, stat in now)

    def _source_path(self, release: Manifest) -> str | None:
        root = self._trees.source.url_of("")
        return release.source.url.removeprefix(root) if release.source.url.startswith(root) else None

    def _checkpoint_name(
        self, folder: str, manifest: str, release: Manifest, checkpoint: Checkpoint | None
    ) -> str:
        if (path := self._source_path(release)) is None:
            return ""
        parent, last = posixpath.split(path)
        # A source is recorded as its folder, as its only file, or as the name that its ranks share.
        if folder == path:
            names = ["model", last]
        elif folder == parent:
            names = [stem(last), last, *(each.name for each in candidates([last]))]
        else:
            names = [name for name in (stem(last), last) if folder == posixpath.join(parent, name)]
        if names and checkpoint:
            return checkpoint.name
        return next((name for name in names if manifest in manifests_of(name, self._recipe)), "")

    def _matches_glob(self, release: Manifest, checkpoint: Checkpoint | None) -> bool:
        glob, path = self._trees.request.glob, self._source_path(release)
        if glob is None or path is None:
            return True
        if checkpoint:
            return path_matches(checkpoint.path, glob)
        suffixes = {"", *(posixpath.splitext(file.name)[1] for file in release.source.files[:1])}
        return any(path_matches(path.removesuffix(suffix) + suffix, glob) for suffix in suffixes)

    def _other_recipe(self, release: Manifest, checkpoint: Checkpoint | None) -> str:
        if changed := changed_options(self._recipe, release):
            return f"with another {' and '.join(changed)}"
        inputs = [each.files for each in release.inputs if each.role != "training state"]
        if inputs != [each.files for each in self.inputs]:
            return "with another version of an adapter, or of a checkpoint to average"
        has_rules = release.declaration and self._recipe.layout
        if has_rules and checkpoint and not self._same_rules(checkpoint, release):
            return f"before {release.layout} last changed"
        if self._wants_other_names(checkpoint, release):
            return "with other names, which --layout hf changes"
        if release.stated_model is not None and not self._same_model(checkpoint, release):
            return "with another model"
        if release.verification.non_finite and self._recipe.require_finite:
            return "with NaN or infinity, which require_finite forbids"
        return ""

    @contextlib.contextmanager
    def _job(self, checkpoint: Checkpoint, **changes: object) -> Iterator[Job]:
        self.opened.add(checkpoint.path)
        source = self._trees.urls(checkpoint)[0]
        with Job(self._recipe.model_copy(update={"source": source} | changes)) as job:
            yield job

    def _wants_other_names(self, checkpoint: Checkpoint | None, release: Manifest) -> bool:
        """Only where `hf` is newly named does it take the checkpoint itself to tell."""
        if not release.layout == release.source.layout == HF.name or release.model is not None:
            return False
        if self._recipe.layout is None:
            return release.family is not None
        if release.layout_was_named is not False:
            return False
        if checkpoint is None:
            return True
        with self._job(checkpoint) as job:
            return map_source(stages.fetch(job), job.recipe).identity.family is not None

    def _same_rules(self, checkpoint: Checkpoint, release: Manifest) -> bool:
        """The file may name fields of a config, so it is read along with the checkpoint."""
        with self._job(checkpoint) as job:
            layout = stages.fetch(job).stated_target
        return layout is not None and layout.declaration == release.declaration

    def _same_model(self, checkpoint: Checkpoint | None, release: Manifest) -> bool:
        """Another `model` may still make the same release, which the headers are enough to tell."""
        if release.stated_model == self.stated_model:
            return True
        return checkpoint is not None and self._fingerprint(checkpoint) == release.fingerprint

    def _is_same(self, checkpoint: Checkpoint, release: Manifest) -> bool:
        """In spite of newer sidecars. If not, its own run says why."""
        with contextlib.suppress(ShardflowError):
            return self._fingerprint(checkpoint) == release.fingerprint
        return False

    def _fingerprint(self, checkpoint: Checkpoint) -> str:
        with self._job(checkpoint, dest=self._trees.urls(checkpoint)[1], overwrite=False) as job:
            source = stages.fetch(job)
            return plan_release(job, source, stages.remap(job, source)).fingerprint


def manifests_of(name: str, recipe: Recipe) -> list[str]:
    """What the manifest of a checkpoint with this name may be called. Some layouts add to the name."""
    rules = [layout.own_rules for layout in LAYOUTS.values()]
    merged = (each.merged_name(name, recipe.layout_option) for each in rules if each)
    return [each + SUFFIX for each in (name, *merged)]


def _saved(release: Manifest, checkpoint: Checkpoint | None) -> float | None:
    """An older manifest lacks the time, but on a disk a file's identity is its time."""
    if release.source_modified is not None:
        return release.source_modified
    times = [re.fullmatch(r"mtime:([0-9]{16,19})", file.identity) for file in release.source.files]
    if times and all(times):
        return max(int(time[1]) for time in times if time) / 1e9
    return checkpoint.saved if checkpoint else None


def _created(release: Manifest, url: str) -> float:
    try:
        return datetime.fromisoformat(release.created).timestamp()
    except (ValueError, OverflowError):
        raise RequestError(f"{url} is not a valid manifest", ["created: expected a time"]) from None


def _unchanged(recorded: SourceFile, now: Stat | None) -> bool:
    """Some drivers name a version in one way in a listing, and in another for a single file."""
    if now is None or now.size != recorded.size:
        return False
    return (
        now.identity == recorded.identity
        or now.identity.partition(":")[0] != recorded.identity.partition(":")[0]
    )
