"""Carrying out `keep`: confirming the releases that stay, and then removing the older ones."""

import functools
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from shardflow.errors import ShardflowError, storage_errors
from shardflow.operations.sweeping.assessment import Assessor
from shardflow.operations.sweeping.backlog import Backlog
from shardflow.operations.sweeping.kept import KeptReleases
from shardflow.operations.sweeping.releases import Foreign, Releases
from shardflow.operations.sweeping.removal import NotSafeError, Removal, Remover
from shardflow.operations.sweeping.retention import Policy, RunPlan, Step, plan_run
from shardflow.operations.sweeping.steps import release_position
from shardflow.operations.sweeping.trees import Trees
from shardflow.schema.manifest import manifest_names
from shardflow.schema.results import Pruned, PruneOutcome
from shardflow.storage.errors import PermanentError
from shardflow.storage.folder import each_file
from shardflow.storage.journal import journal_names
from shardflow.storage.local_lease import LEASE_FILE
from shardflow.wording import count, some

_WATCHED = 5
"""How many of a series' kept steps are looked at again just before each removal."""


@dataclass(frozen=True)
class Pruning:
    releases: tuple[Pruned, ...] = ()
    warnings: tuple[str, ...] = ()


def interrupted_folders(trees: Trees) -> list[str]:
    """Those in which a run is at work, or died."""
    return [folder for folder, files in trees.published.folders.items() if journal_names(files)]


def finish_prunings(trees: Trees) -> Pruning:
    """Those that earlier sweeps began, whether or not this one has `keep`."""
    pruner = _Pruner(trees)
    return Pruning(tuple(each for folder in interrupted_folders(trees) for each in pruner.finish(folder)))


def prune_releases(backlog: Backlog) -> Pruning:
    """The backlog's view only picks the runs. What goes is decided from a new listing and the manifests."""
    if (policy := backlog.policy) is None:
        return Pruning()
    plans, warnings = {}, []
    for run, releases in backlog.releases_by_run().items():
        plans[run] = plan = plan_run(policy, releases.own, backlog.steps.get(run, ()))
        warnings += _restart_warnings(run, plan) + _foreign_warnings(plan, releases.foreign)
        warnings += _lone_warnings(plan)
    if backlog.trees.request.recipe.dry_run:
        return Pruning(tuple(_Pruner(backlog.trees).preview(plans.values())), tuple(warnings))
    untidy = {release_position(folder).run for folder in _abandoned_folders(backlog.trees, plans)}
    if not (runs := untidy | {run for run, plan in plans.items() if plan.doomed}):
        return Pruning((), tuple(warnings))
    with storage_errors():
        trees = backlog.trees.relisted()
        pruner, plans = _Pruner(trees), {}
        for run, releases in Releases(trees, Assessor(trees).assess).by_run(runs).items():
            plans[run] = pruner.confirmed_plan(policy, releases.own, backlog.steps.get(run, ()))
            warnings += _restart_warnings(run, plans[run])
        pruner.prune(plans)
    return Pruning(tuple(pruner.records), tuple(dict.fromkeys([*warnings, *pruner.warnings])))


class _Pruner:
    def __init__(self, trees: Trees) -> None:
        self._trees, self._dest, self._kept = trees, trees.dest, KeptReleases(trees)
        self._remover = Remover(trees, self._kept.addresses)
        self.records: list[Pruned] = []
        self.warnings: list[str] = []

    def preview(self, plans: Iterable[RunPlan]) -> list[Pruned]:
        def preview(folder: str, manifests: list[str]) -> list[Pruned]:
            return [
                self._record(folder, each, "planned") for each in self._remover.preview(folder, manifests)
            ]

        return self._in_each_folder([step for plan in plans for step in plan.doomed], preview)

    def confirmed_plan(self, policy: Policy, releases: list[Step], checkpoints: Sequence[Step]) -> RunPlan:
        """A release that proves damaged does not count, so an older one stays in its place."""
        plan = plan_run(policy, releases, checkpoints)
        refusals = {each.manifest: each for each in self.preview([plan]) if each.outcome != "planned"}
        if len(refusals) == len(plan.doomed):  # nothing can go, so no weights need be read
            self.records += refusals.values()
            return replace(plan, doomed=[])
        while damaged := self._kept.first_damaged(plan):
            self.warnings.append(f"{damaged.path} is damaged or unreadable, so it does not count for keep")
            releases = [replace(each, is_complete=False) if each is damaged else each for each in releases]
            plan = plan_run(policy, releases, checkpoints)
        return plan

    def prune(self, plans: dict[str, RunPlan]) -> None:
        watched = {
            kept[0][0].series: [step for group in kept[:_WATCHED] for step in group]
            for plan in plans.values()
            for kept in plan.replacements
        }
        doomed = [step for plan in plans.values() for step in plan.doomed]
        replacements = {step.path: watched[step.series] for step in doomed}

        def prune(folder: str, manifests: list[str]) -> list[Pruned]:
            with self._remover.holding(folder) as publication:
                removals, retire = self._remover.examine(folder, manifests)
                # A long pruning must not go on once the newer releases have been taken away.
                newer = (step for name in manifests for step in replacements[posixpath.join(folder, name)])
                if changed := self._kept.first_changed(newer):
                    raise NotSafeError(f"the newer release {changed.path} has just changed")
                publication.prune(retire)
            return [self._record(folder, each, "pruned") for each in removals]

        self.records += self._in_each_folder(doomed, prune)
        for folder in _abandoned_folders(self._trees, plans):
            self.records += self._guarded(folder, [""], functools.partial(self._tidy, folder))

    def finish(self, folder: str) -> list[Pruned]:
        def finish() -> list[Pruned]:
            try:
                journals = self._remover.unfinished(folder, self._trees.published.folders[folder])
            except PermanentError as error:  # it may as well be a conversion's, and no business of ours
                raise NotSafeError(str(error)) from None
            if not journals or self._trees.request.recipe.dry_run:
                remains = [self._remover.remains(folder, journal) for journal in journals]
                return [each for left in remains for each in self._finished(folder, *left, "planned")]
            records = []
            with self._remover.holding(folder) as publication:
                for journal in self._remover.unfinished(folder, self._dest.child(folder).files()):
                    gone, removal = self._remover.remains(folder, journal)
                    publication.finish_pruning(journal, removal.files if gone else ())
                    records += self._finished(folder, gone, removal, "pruned")
            return records

        return self._guarded(folder, [""], finish)

    def _finished(self, folder: str, gone: list[str], rest: Removal, outcome: PruneOutcome) -> list[Pruned]:
        """A journal does not say whose each file is, so all count for the first release."""
        removals = [replace(rest, manifest=name) for name in gone[:1]]
        removals += [Removal(name, {}, []) for name in gone[1:]]
        return [self._record(folder, each, outcome) for each in removals]

    def _tidy(self, folder: str) -> list[Pruned]:
        """Taking the lease clears away what a dead run left."""
        with self._remover.holding(folder):
            return []

    def _in_each_folder(
        self, steps: Sequence[Step], work: Callable[[str, list[str]], list[Pruned]]
    ) -> list[Pruned]:
        folders = defaultdict(list)
        for step in steps:
            folders[step.folder].append(step.manifest)

        def guarded(folder: str) -> list[Pruned]:
            return self._guarded(folder, folders[folder], functools.partial(work, folder, folders[folder]))

        return [record for records in each_file(self._dest, guarded, list(folders)) for record in records]

    def _guarded(self, folder: str, manifests: list[str], work: Callable[[], list[Pruned]]) -> list[Pruned]:
        """Whatever goes wrong in one folder leaves the others their turn."""
        outcome: PruneOutcome
        try:
            with storage_errors():
                return work()
        except NotSafeError as error:
            outcome, why = "left", str(error)
        except ShardflowError as error:
            outcome, why = "failed", str(error)
        records = (self._record(folder, Removal(name, {}, []), outcome) for name in manifests)
        return [record.model_copy(update={"detail": why}) for record in records]

    def _record(self, folder: str, removal: Removal, outcome: PruneOutcome) -> Pruned:
        path = posixpath.join(folder, removal.manifest)
        return Pruned(
            manifest=self._dest.url_of(path).rstrip("/"),
            step=release_position(folder, removal.manifest).step,
            outcome=outcome,
            bytes=sum(stat.size for stat in removal.files.values()),
            detail=f"not removed, because changed: {some(removal.changed)}" if removal.changed else "",
        )


def _abandoned_folders(trees: Trees, plans: dict[str, RunPlan]) -> list[str]:
    """Those of old steps in which a run left its lease or its staged files, and no release. No sweep would
    ever publish there again."""
    found = []
    for folder, files in trees.published.folders.items():
        if not manifest_names(files) and (LEASE_FILE in files or journal_names(files)):
            place = release_position(folder)
            limit = plans[place.run].oldest_kept if place.run in plans else None
            found += [folder] if limit and place.order < limit else []
    return found


def _restart_warnings(run: str, plan: RunPlan) -> list[str]:
    if plan.restart is None:
        return []
    lower, higher = plan.restart
    return [
        f"nothing is pruned in {run}, because its steps go backwards in time: {lower.folder} came after "
        f"{higher.folder}. If the run was restarted, move or remove its earlier checkpoints and releases"
    ]


def _lone_warnings(plan: RunPlan) -> list[str]:
    if not plan.alone:
        return []
    paths = some(sorted(step.path for step in plan.alone))
    return [
        f"keep does not prune {count(len(plan.alone), 'release')}, because no name shows a later step of the "
        f"same model: {paths}"
    ]


def _foreign_warnings(plan: RunPlan, releases: Iterable[Foreign]) -> list[str]:
    """Of those that are old enough to go, if only they counted."""
    paths = defaultdict(list)
    for release in releases:
        if plan.oldest_kept and release.position.order < plan.oldest_kept:
            paths[release.why].append(release.path)
    return [
        f"keep does not prune {count(len(each), 'older release')} published {why}: {some(sorted(each))}"
        for why, each in paths.items()
    ]
