"""What a sweep has to do for each checkpoint. Decided from listings, manifests and headers, never weights."""

import contextlib
import functools
import hashlib
import json
import math
import posixpath
import time
from collections import defaultdict
from dataclasses import dataclass

from shardflow.errors import IncompleteError, NoWeightsError, RequestError, ShardflowError, storage_errors
from shardflow.layouts import LAYOUTS
from shardflow.layouts.hf import HF
from shardflow.mapping.mapper import map_source
from shardflow.operations.sweeping.finding import Checkpoint, find_checkpoints
from shardflow.operations.sweeping.request import SweepRequest
from shardflow.operations.sweeping.steps import position
from shardflow.pipeline import stages
from shardflow.pipeline.fingerprint import changed_options, shaping_options
from shardflow.pipeline.job import Job
from shardflow.pipeline.preflight import plan_release
from shardflow.schema.manifest import (
    SUFFIX,
    FileRecord,
    InputRecord,
    Manifest,
    SourceFile,
    manifest_names,
    read_manifest,
)
from shardflow.schema.results import Outcome, Swept
from shardflow.source.file_names import names_a_share
from shardflow.source.inputs import read_inputs
from shardflow.source.record import input_records
from shardflow.source.sidecars import stated_digest
from shardflow.storage.folder import Folder, Stat, Tree, WritableFolder, each_file
from shardflow.storage.journal import journal_names
from shardflow.storage.locate import locate_folder, locate_writable

_REJECTED = ".shardflow-rejected"


@dataclass(frozen=True)
class CheckpointStatus:
    checkpoint: Checkpoint
    outcome: Outcome | None
    """None where it is to be converted."""
    detail: str = ""


class Backlog:
    """The two trees as one sweep found them."""

    def __init__(self, request: SweepRequest) -> None:
        recipe = request.recipe
        self._request, self._started = request, time.time()
        with storage_errors():
            self.source: Folder = locate_folder(recipe.source, recipe.source_option)
            self.dest: WritableFolder = locate_writable(recipe.dest or "", recipe.dest_option)
            root_has_step = position(f"{posixpath.basename(self.source.url)}/model").step is not None
            self.search = find_checkpoints(self._without_output(self.source.tree()), root_has_step)
            self._published = self.dest.tree().folders
            self._rejected = self.dest.child(_REJECTED).files()
            runs: dict[str, list[Checkpoint]] = defaultdict(list)
            for checkpoint in sorted(
                self.search.checkpoints, key=lambda c: (c.position.order, c.path), reverse=True
            ):
                if request.glob is None or checkpoint.matches(request.glob):
                    runs[checkpoint.position.run].append(checkpoint)
            self.statuses = self._judge_all([runs[run] for run in sorted(runs)])

    def urls(self, checkpoint: Checkpoint) -> tuple[str, str]:
        return self.source.url_of(checkpoint.path).rstrip("/"), self.dest.url_of(checkpoint.dest).rstrip("/")

    def record(
        self, status: CheckpointStatus, outcome: Outcome, detail: str, warnings: tuple[str, ...] = ()
    ) -> Swept:
        (source, dest), step = self.urls(status.checkpoint), status.checkpoint.position.step
        return Swept(source=source, dest=dest, step=step, outcome=outcome, detail=detail, warnings=warnings)

    def reject(self, checkpoint: Checkpoint, error: ShardflowError) -> None:
        """Remember a fault that only reading the weights showed, so that later sweeps need not read them."""
        with contextlib.suppress(OSError):
            self.dest.child(_REJECTED).put(self._verdict_name(checkpoint), str(error).encode())

    def _without_output(self, tree: Tree) -> Tree:
        root, output = (folder.address_of("").rstrip("/") + "/" for folder in (self.source, self.dest))
        if root == output:
            raise RequestError(
                "a sweep cannot publish into its own source", advice="A folder inside it will do."
            )

        def foreign(path: str) -> bool:
            return not output.startswith(root) or not f"{root}{path}/".startswith(output)

        folders = {path: files for path, files in tree.folders.items() if foreign(path)}
        return Tree(folders, {path: why for path, why in tree.unreadable.items() if foreign(path)})

    def _judge_all(self, runs: list[list[Checkpoint]]) -> list[CheckpointStatus]:
        latest = self._request.latest
        # A step that was published counts even after its source has gone, or old ones would be backfilled.
        finished: dict[str, set[tuple[int, int]]] = defaultdict(set)
        for folder, files in self._published.items() if latest else ():
            for name in manifest_names(files):
                place = position(posixpath.join(folder, name.removesuffix(SUFFIX)))
                finished[place.run].add(place.order)

        def judge(checkpoints: list[Checkpoint]) -> list[CheckpointStatus]:
            statuses, newest = [], sorted(finished[checkpoints[0].position.run])[-(latest or 1) :]
            for checkpoint in checkpoints:
                older = len(newest) == latest and checkpoint.position.order < newest[0]
                if status := CheckpointStatus(checkpoint, "older") if older else self._judge(checkpoint):
                    statuses.append(status)
                    if status.outcome not in ("waiting", "older", "passed-over"):
                        newest = sorted({*newest, checkpoint.position.order})[-(latest or 1) :]
            return statuses

        groups = runs if latest else [[checkpoint] for run in runs for checkpoint in run]
        slowest = self.source if self.source.remote else self.dest
        return [status for group in each_file(slowest, judge, groups) for status in group]

    def _judge(self, checkpoint: Checkpoint) -> CheckpointStatus | None:
        """None for what turns out to hold no weights."""
        request, present = self._request, self._published.get(checkpoint.dest, {})
        conflict = None
        name = next((each for each in self._manifest_names(checkpoint) if each in present), "")
        if (listed := present.get(name)) and not journal_names(present):
            try:
                release = self._manifest(checkpoint, name)
                conflict = self._conflict(checkpoint, release)
                described_since = (checkpoint.described or 0) > (listed.modified or math.inf)
                is_whole = all(self._is_there(checkpoint, file) for file in release.files)
                if is_whole and not conflict and (not described_since or self._is_same(checkpoint, release)):
                    return CheckpointStatus(checkpoint, "already-published")
            except RequestError as error:
                conflict = error.headline
        if request.min_age and checkpoint.modified is None:
            return CheckpointStatus(
                checkpoint, "failed", "its store does not tell when it changed. Set min_age to 0"
            )
        if request.min_age and (age := self._started - (checkpoint.modified or 0)) < request.min_age:
            return CheckpointStatus(
                checkpoint, "waiting", f"it changed {max(age, 0):.0f} s ago, within min_age"
            )
        if conflict is not None and not request.recipe.overwrite:
            return CheckpointStatus(checkpoint, "failed", f"{conflict}. Set overwrite to replace the release")
        if (name := self._verdict_name(checkpoint)) in self._rejected:
            with contextlib.closing(self.dest.child(_REJECTED)) as verdicts:
                verdict = verdicts.open(name).read(0, 1 << 16).decode(errors="replace")
            return CheckpointStatus(
                checkpoint, "failed", f"{verdict}\nAn earlier sweep found that; see {verdicts.url_of(name)}"
            )
        return self._judge_headers(checkpoint)

    def _judge_headers(self, checkpoint: Checkpoint) -> CheckpointStatus | None:
        try:
            alone = {"source": self.urls(checkpoint)[0], "dest": None}
            with Job(self._request.recipe.model_copy(update=alone)) as job:
                source = stages.fetch(job)
                if source.manifest and source.manifest.source.url.startswith(self.source.url_of("")):
                    return CheckpointStatus(checkpoint, "passed-over", "a release of another checkpoint here")
                is_lone = len(source.files) == 1 and not source.numbered
                is_a_share = is_lone and names_a_share(checkpoint.folder, checkpoint.label)
                if is_a_share or source.name != checkpoint.name:
                    advice = "Convert it on its own, or pass over it with glob"
                    return CheckpointStatus(
                        checkpoint, "failed", f"it seems to be one rank of several. {advice}"
                    )
                stages.remap(job, source)
        except IncompleteError as error:
            return CheckpointStatus(checkpoint, "waiting", str(error))
        except NoWeightsError:
            return None
        except ShardflowError:
            pass  # its own run will say so
        return CheckpointStatus(checkpoint, None)

    def _is_there(self, checkpoint: Checkpoint, file: FileRecord) -> bool:
        folder, name = posixpath.split(posixpath.join(checkpoint.dest, file.name))
        return (there := self._published.get(folder, {}).get(name)) is not None and there.size == file.size

    def _manifest_names(self, checkpoint: Checkpoint) -> list[str]:
        """Some layouts add to the name of merged ranks."""
        rules, options = [layout.own_rules for layout in LAYOUTS.values()], self._request.recipe.layout_option
        merged = (each.merged_name(checkpoint.name, options) for each in rules if each)
        return [name + SUFFIX for name in (checkpoint.name, *merged)]

    def _manifest(self, checkpoint: Checkpoint, name: str) -> Manifest:
        with contextlib.closing(self.dest.child(checkpoint.dest)) as folder:
            return read_manifest(folder, name)

    def _conflict(self, checkpoint: Checkpoint, release: Manifest) -> str | None:
        # DeepSpeed's files are recorded as seen from the folder of their run.
        step = posixpath.basename(self.source.url_of(checkpoint.folder).rstrip("/"))
        files = {f"{step}/{name}": stat for name, stat in checkpoint.files.items()} | checkpoint.files
        if not all(_unchanged(file, files.get(file.name)) for file in release.source.files):
            return "it has changed since it was published"
        if changed := changed_options(self._request.recipe, release):
            return f"it was published with another {' and '.join(changed)}"
        if [each.files for each in release.inputs if each.role != "training state"] != [
            each.files for each in self._inputs
        ]:
            return "it was published with another version of an adapter, or of a checkpoint to average"
        if release.declaration and self._request.recipe.layout and not self._same_rules(checkpoint, release):
            return f"it was published before {release.layout} last changed"
        if self._wants_other_names(checkpoint, release):
            return "it was published with other names, which --layout hf changes"
        if release.stated_model is not None and not self._same_model(checkpoint, release):
            return "it was published with another model"
        if release.verification.non_finite and self._request.recipe.require_finite:
            return "it was published with NaN or infinity, which require_finite forbids"
        return None

    def _wants_other_names(self, checkpoint: Checkpoint, release: Manifest) -> bool:
        """Only where `hf` is newly named does it take the checkpoint itself to tell."""
        recipe = self._request.recipe
        if not release.layout == release.source.layout == HF.name or release.model is not None:
            return False
        if recipe.layout is None:
            return release.family is not None
        if release.layout_was_named is not False:
            return False
        with Job(recipe.model_copy(update={"source": self.urls(checkpoint)[0]})) as job:
            return map_source(stages.fetch(job), job.recipe).identity.family is not None

    def _same_rules(self, checkpoint: Checkpoint, release: Manifest) -> bool:
        """The file may name fields of a config, so it is read along with the checkpoint."""
        with Job(self._request.recipe.model_copy(update={"source": self.urls(checkpoint)[0]})) as job:
            layout = stages.fetch(job).stated_target
        return layout is not None and layout.declaration == release.declaration

    @functools.cached_property
    def _stated_model(self) -> str:
        return stated_digest(self._request.recipe)

    @functools.cached_property
    def _inputs(self) -> tuple[InputRecord, ...]:
        with contextlib.ExitStack() as folders:
            return input_records(*read_inputs(self._request.recipe, folders.callback))

    def _same_model(self, checkpoint: Checkpoint, release: Manifest) -> bool:
        """Another `model` may still make the same release, which the headers are enough to tell."""
        return (
            release.stated_model == self._stated_model or self._fingerprint(checkpoint) == release.fingerprint
        )

    def _is_same(self, checkpoint: Checkpoint, release: Manifest) -> bool:
        """In spite of newer sidecars. If not, its own run says why."""
        with contextlib.suppress(ShardflowError):
            return self._fingerprint(checkpoint) == release.fingerprint
        return False

    def _fingerprint(self, checkpoint: Checkpoint) -> str:
        urls = dict(zip(("source", "dest"), self.urls(checkpoint), strict=True))
        with Job(self._request.recipe.model_copy(update=urls | {"overwrite": False})) as job:
            source = stages.fetch(job)
            return plan_release(job, source, stages.remap(job, source)).fingerprint

    def _verdict_name(self, checkpoint: Checkpoint) -> str:
        recipe = self._request.recipe
        files = {
            posixpath.join(checkpoint.folder, n): (s.size, s.identity) for n, s in checkpoint.files.items()
        }
        inputs = [each.model_dump(mode="json") for each in self._inputs]
        facts = json.dumps([files, shaping_options(recipe), recipe.require_finite, *inputs], sort_keys=True)
        return hashlib.sha256(facts.encode()).hexdigest()[:32] + ".txt"


def _unchanged(recorded: SourceFile, now: Stat | None) -> bool:
    """Some drivers name a version in one way in a listing, and in another for a single file."""
    if now is None or now.size != recorded.size:
        return False
    return (
        now.identity == recorded.identity
        or now.identity.partition(":")[0] != recorded.identity.partition(":")[0]
    )
