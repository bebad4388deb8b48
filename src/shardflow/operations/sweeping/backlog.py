"""What a sweep has to do for each checkpoint. Decided from listings, manifests and headers, never weights."""

import contextlib
import hashlib
import json
import posixpath
import time
from collections import defaultdict
from dataclasses import dataclass

from shardflow.errors import IncompleteError, NoWeightsError, RequestError, ShardflowError, storage_errors
from shardflow.operations.sweeping.assessment import Assessor, manifests_of
from shardflow.operations.sweeping.cache import Cache
from shardflow.operations.sweeping.finding import Checkpoint, path_matches
from shardflow.operations.sweeping.releases import Releases, RunReleases
from shardflow.operations.sweeping.request import SweepRequest
from shardflow.operations.sweeping.retention import NewerSteps, Policy, Step, step_of
from shardflow.operations.sweeping.steps import position
from shardflow.operations.sweeping.trees import list_trees
from shardflow.pipeline import stages
from shardflow.pipeline.fingerprint import shaping_options
from shardflow.pipeline.job import Job
from shardflow.schema.manifest import SUFFIX, manifest_names
from shardflow.schema.results import Outcome, Swept
from shardflow.source.file_names import names_a_share
from shardflow.storage.folder import each_file
from shardflow.storage.journal import journal_names

_REJECTED = ".shardflow-rejected"
_NO_WEIGHTS = "no weights"


@dataclass(frozen=True)
class CheckpointStatus:
    checkpoint: Checkpoint
    outcome: Outcome | None
    """None where it is to be converted."""
    detail: str = ""
    superseded: bool = False
    """`keep` has no room for it, provided that the newer checkpoints get their releases."""


class Backlog:
    """The two trees as one sweep found them, and what it has published since."""

    def __init__(self, request: SweepRequest) -> None:
        self._request, self._started = request, time.time()
        with storage_errors():
            self.trees = trees = list_trees(request)
            self.source, self.dest, self.search = trees.source, trees.dest, trees.search
            self._published, self._rejected = trees.published.folders, self.dest.child(_REJECTED).files()
            self._assessor = Assessor(trees)
            self._cache = Cache(trees, self._assessor)
            self._releases = Releases(trees, self._cache.assess)
            runs = self._runs()
            # A store's times are whole seconds, and so is what it tells of its clock.
            slack = 2.0 if self.source.remote else 1e-6
            self.policy = Policy(request.keep, slack) if request.keep else None
            self._by_run = self._releases.by_run() if request.keep else {}
            self.steps = {run: list(map(step_of, runs[run])) for run in runs} if request.keep else {}
            """With `keep`, the checkpoints of each run."""
            self._made: list[Step] = []
            self._recorded = self._newer_steps()
            self.statuses = self._judge_all(list(runs.values()))
            self._cache.save()

    def urls(self, checkpoint: Checkpoint) -> tuple[str, str]:
        return self.trees.urls(checkpoint)

    def reconsider(self, status: CheckpointStatus) -> CheckpointStatus | None:
        """An older checkpoint gets its turn if a newer one has failed. Ask and `record` in their order."""
        if self._recorded is None or self._recorded.supersede(step_of(status.checkpoint)):
            return status
        try:
            with storage_errors():
                return self._judge(status.checkpoint) if status.superseded else status
        except ShardflowError as error:
            return CheckpointStatus(status.checkpoint, "failed", str(error))

    def record(
        self, status: CheckpointStatus, outcome: Outcome, detail: str, warnings: tuple[str, ...] = ()
    ) -> Swept:
        is_made = status.outcome is None and outcome in ("published", "already-published", "planned")
        is_anothers_work = status.outcome is None and outcome == "waiting"
        if self._recorded and (is_made or is_anothers_work):
            self._recorded.add(step_of(status.checkpoint))
            self._made += [step_of(status.checkpoint)] if is_made else []
        (source, dest), step = self.urls(status.checkpoint), status.checkpoint.position.step
        return Swept(source=source, dest=dest, step=step, outcome=outcome, detail=detail, warnings=warnings)

    def releases_by_run(self) -> dict[str, RunReleases]:
        """Those that were found, and those that have been recorded since."""
        made = {(step.folder, step.name): step for step in self._made if step.position.step is not None}
        runs: dict[str, RunReleases] = defaultdict(RunReleases)
        for run, found in self._by_run.items():
            runs[run] = RunReleases([s for s in found.own if (s.folder, s.name) not in made], found.foreign)
        for step in made.values():
            runs[step.position.run].own.append(step)
        return dict(sorted(runs.items()))

    def reject(self, checkpoint: Checkpoint, error: ShardflowError) -> None:
        """Remember a fault that only reading the weights showed, so that later sweeps need not read them."""
        with contextlib.suppress(OSError):
            self.dest.child(_REJECTED).put(self._verdict_name(checkpoint), str(error).encode())

    def _runs(self) -> dict[str, list[Checkpoint]]:
        """The checkpoints that the glob takes, newest first."""
        glob, runs = self._request.glob, defaultdict(list)
        for each in sorted(self.search.checkpoints, key=lambda c: (c.position.order, c.path), reverse=True):
            if glob is None or path_matches(each.path, glob):
                runs[each.position.run].append(each)
        return dict(sorted(runs.items()))

    def _newer_steps(self) -> NewerSteps | None:
        releases = (step for run in self._by_run.values() for step in run.own)
        return NewerSteps(self.policy, releases) if self.policy else None

    def _judge_all(self, runs: list[list[Checkpoint]]) -> list[CheckpointStatus]:
        latest, expected = self._request.latest, self._newer_steps()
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
                status = (
                    CheckpointStatus(checkpoint, "older") if older else self._judge_kept(checkpoint, expected)
                )
                if status:
                    statuses.append(status)
                    if status.superseded or status.outcome not in ("waiting", "older", "passed-over"):
                        newest = sorted({*newest, checkpoint.position.order})[-(latest or 1) :]
            return statuses

        groups = runs if latest or expected else [[checkpoint] for run in runs for checkpoint in run]
        slowest = self.source if self.source.remote else self.dest
        return [status for group in each_file(slowest, judge, groups) for status in group]

    def _judge_kept(self, checkpoint: Checkpoint, expected: NewerSteps | None) -> CheckpointStatus | None:
        """What would be pruned at once is not made, nor even opened."""
        if expected is None:
            return self._judge(checkpoint)
        if expected.supersede(step := step_of(checkpoint)):
            return CheckpointStatus(checkpoint, "older", superseded=True)
        if (status := self._judge(checkpoint)) and status.outcome is None:
            expected.add(step)
        return status

    def _judge(self, checkpoint: Checkpoint) -> CheckpointStatus | None:
        """None for what turns out to hold no weights."""
        request, present = self._request, self._published.get(checkpoint.dest, {})
        conflict = ""
        name = next((each for each in manifests_of(checkpoint.name, request.recipe) if each in present), "")
        if name and not journal_names(present):
            try:
                release = self._releases.assess(checkpoint.dest, name)
                conflict = release.conflict
                if release.is_whole and not conflict and not release.sidecars_changed:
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
        if conflict and not request.recipe.overwrite:
            return CheckpointStatus(checkpoint, "failed", f"{conflict}. Set overwrite to replace the release")
        if (name := self._verdict_name(checkpoint)) in self._rejected:
            with contextlib.closing(self.dest.child(_REJECTED)) as verdicts:
                verdict = verdicts.open(name).read(0, 1 << 16).decode(errors="replace")
            return CheckpointStatus(
                checkpoint, "failed", f"{verdict}\nAn earlier sweep found that; see {verdicts.url_of(name)}"
            )
        if (why := self._cache.why_passed_over(checkpoint)) is not None:
            status = CheckpointStatus(checkpoint, "passed-over", why)
        elif (status := self._judge_headers(checkpoint)).outcome == "passed-over":
            self._cache.pass_over(checkpoint, status.detail)
        return None if status.detail == _NO_WEIGHTS else status

    def _judge_headers(self, checkpoint: Checkpoint) -> CheckpointStatus:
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
            return CheckpointStatus(checkpoint, "passed-over", _NO_WEIGHTS)
        except ShardflowError:
            pass  # its own run will say so
        return CheckpointStatus(checkpoint, None)

    def _verdict_name(self, checkpoint: Checkpoint) -> str:
        recipe = self._request.recipe
        files = {
            posixpath.join(checkpoint.folder, n): (s.size, s.identity) for n, s in checkpoint.files.items()
        }
        inputs = [each.model_dump(mode="json") for each in self._assessor.inputs]
        facts = json.dumps([files, shaping_options(recipe), recipe.require_finite, *inputs], sort_keys=True)
        return hashlib.sha256(facts.encode()).hexdigest()[:32] + ".txt"
