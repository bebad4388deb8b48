"""The sweep flow: a convert subflow for each finished checkpoint that has no release, then the pruning."""

import logging
from typing import Any

from prefect import get_run_logger

from shardflow.errors import CorruptError, NonFiniteError, RequestError
from shardflow.flows import form
from shardflow.flows.convert import Caller, called_by, convert
from shardflow.flows.definition import service_flow
from shardflow.flows.ending import Failure, completed, ending_in_a_state
from shardflow.flows.parameters import short_name, sweep_of
from shardflow.operations.sweeping.backlog import Backlog
from shardflow.operations.sweeping.finding import Checkpoint
from shardflow.operations.sweeping.pruning import Pruning, interrupted_folders
from shardflow.operations.sweeping.removal import lease_patience
from shardflow.operations.sweeping.request import SweepRequest
from shardflow.schema.recipe import Recipe
from shardflow.schema.results import Conversion, Outcome, Sweep, Swept
from shardflow.storage.urls import scrub
from shardflow.tasks.operations import find, finish_pruning, prune
from shardflow.tasks.running import BusyError, Handle
from shardflow.tasks.sweep_report import sweep_report
from shardflow.wording import count, one_line, printable, some

_LATEST = "Consider only so many of each training run's newest checkpoints. Empty takes all."
_MIN_AGE = "Seconds for which a checkpoint must not have changed."
_KEEP = (
    "Keep only so many of each training run's newest releases, and delete the older ones. Empty keeps all."
)
_LOGGED = 20


@service_flow("sweep", lambda: f"sweep {short_name('source')}")
@ending_in_a_state
@form.with_options(
    form.required_url("source", "Source", "The folder below which trainers save checkpoints."),
    form.required_url("dest", "Destination", "Each checkpoint is published at its relative path below this."),
    form.field("latest", "Latest", _LATEST, form.COUNT),
    form.field("glob", "Glob", "Consider only paths that match, such as step-*000."),
    form.field("min_age", "Minimum age", _MIN_AGE, form.NUMBER, 120),
    form.option_field("require_finite", default=True),
    *form.CONVERSION_FIELDS,
    form.field("keep", "Releases to keep", _KEEP, form.COUNT),
)
def sweep(parameters: dict[str, Any]) -> Sweep:
    """Convert each finished checkpoint below a folder that is not yet published."""
    request = sweep_of(parameters)
    backlog = find(Handle(request))
    finished = finish_pruning(backlog).record if interrupted_folders(backlog.trees) else Pruning()
    checkpoints = _unreadable(backlog) + _convert_all(backlog, request, parameters)
    pruning = prune(backlog).record if request.keep else Pruning()
    result = Sweep(
        source=backlog.source.url,
        dest=backlog.dest.url,
        checkpoints=tuple(checkpoints),
        pruned=finished.releases + pruning.releases,
        warnings=(*_idle_filters(request, backlog), *pruning.warnings),
    )
    _log(result)
    report = sweep_report(result)
    broken = [(c.source, c.detail) for c in checkpoints if c.outcome == "failed"]
    broken += [(release.manifest, release.detail) for release in result.pruned if release.outcome == "failed"]
    if broken:
        problems = [f"{url}: {one_line(why, 300)}" for url, why in broken]
        raise Failure(RequestError(report.title, problems), report)
    return completed(result, report)


def _convert_all(backlog: Backlog, request: SweepRequest, parameters: dict[str, Any]) -> list[Swept]:
    records = []
    for status in filter(None, map(backlog.reconsider, backlog.statuses)):
        if status.outcome:
            records.append(backlog.record(status, status.outcome, status.detail))
        else:
            records.append(backlog.record(status, *_convert(status.checkpoint, backlog, request, parameters)))
    return records


def _idle_filters(request: SweepRequest, backlog: Backlog) -> list[str]:
    if request.glob and not backlog.statuses and (found := len(backlog.search.checkpoints)):
        return [f"the glob matches none of {count(found, 'checkpoint')}"]
    stepless = [s.checkpoint.path for s in backlog.statuses if s.checkpoint.position.step is None]
    limits = {"latest": request.latest, "keep": request.keep}
    return [
        f"{name} does not apply where no step is found: {some(stepless)}"
        for name, limit in limits.items()
        if limit and stepless
    ]


def _log(result: Sweep) -> None:
    """A few lines of each kind. The report has more."""
    root = f"{result.source.rstrip('/')}/"
    waiting = [c for c in result.checkpoints if c.outcome == "waiting"]
    stayed = [release for release in result.pruned if release.detail and release.outcome != "failed"]
    for level, lines in (
        (logging.INFO, [f"{c.source.removeprefix(root)} waits: {c.detail}" for c in waiting]),
        (logging.INFO, [f"pruned {each.manifest}" for each in result.pruned if each.outcome == "pruned"]),
        (logging.WARNING, [f"pruning {release.manifest}: {release.detail}" for release in stayed]),
        (logging.WARNING, result.warnings),
    ):
        for line in lines[:_LOGGED]:
            get_run_logger().log(level, "%s", printable(one_line(line, 600)))
        if len(lines) > _LOGGED:
            get_run_logger().log(level, "and %s more", f"{len(lines) - _LOGGED:,}")


def _unreadable(backlog: Backlog) -> list[Swept]:
    """What the search could not take for a checkpoint."""
    search, url_of = backlog.search, backlog.source.url_of
    reasons: dict[Outcome, dict[str, str]] = {"failed": search.problems, "passed-over": search.passed_over}
    return [
        Swept(source=printable(url_of(path)), dest="", step=None, outcome=outcome, detail=printable(why))
        for outcome, paths in reasons.items()
        for path, why in paths.items()
    ]


def _convert(
    checkpoint: Checkpoint, backlog: Backlog, request: SweepRequest, parameters: dict[str, Any]
) -> tuple[Outcome, str, tuple[str, ...]]:
    """Whatever goes wrong here, even a bug, leaves the other checkpoints their turn."""
    urls = dict(zip(("source", "dest"), backlog.urls(checkpoint), strict=True))
    recorded = {name: parameters[name] for name in parameters if name in convert.parameters.properties}
    recipe: Recipe = request.recipe.model_copy(update=urls)
    # A living run that holds the lease is doing this very work.
    caller = Caller(recipe, root=backlog.dest.url, lease_timeout=lease_patience(backlog.dest))
    try:
        with called_by(caller):
            state: Any = convert(**recorded | urls, return_state=True)
            ended = state.result(raise_on_failure=False)
    except Exception as error:  # the subflow could not even be started
        return "failed", scrub(f"{type(error).__name__}: {error}"), ()
    if isinstance(ended, Conversion):
        return ended.status, "", ended.warnings
    if isinstance(ended, NonFiniteError | CorruptError):
        backlog.reject(checkpoint, ended)
    return "waiting" if isinstance(ended, BusyError) else "failed", str(ended), ()
