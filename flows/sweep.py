"""The sweep flow: one convert subflow for each finished checkpoint that is not yet published."""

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
from shardflow.operations.sweeping.request import SweepRequest
from shardflow.schema.recipe import Recipe
from shardflow.schema.results import Conversion, Outcome, Sweep, Swept
from shardflow.storage.remote_lease import EXPIRY
from shardflow.storage.urls import scrub
from shardflow.tasks.operations import find
from shardflow.tasks.reports import sweep_report
from shardflow.tasks.running import BusyError, Handle
from shardflow.wording import count, one_line, printable, some

_LATEST = "Consider only so many of each training run's newest checkpoints. Empty takes all."
_MIN_AGE = "Seconds for which a checkpoint must not have changed."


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
)
def sweep(parameters: dict[str, Any]) -> Sweep:
    """Convert each finished checkpoint below a folder that is not yet published."""
    request = sweep_of(parameters)
    backlog = find(Handle(request))
    _warn_of_idle_filters(request, backlog)
    checkpoints = _unreadable(backlog)
    for status in backlog.statuses:
        outcome, detail, warnings = (
            (status.outcome, status.detail, ())
            if status.outcome
            else _convert(status.checkpoint, backlog, request, parameters)
        )
        if outcome == "waiting":
            get_run_logger().info("%s", printable(f"{status.checkpoint.path} waits: {one_line(detail, 300)}"))
        checkpoints.append(backlog.record(status, outcome, detail, warnings))
    result = Sweep(source=backlog.source.url, dest=backlog.dest.url, checkpoints=tuple(checkpoints))
    report = sweep_report(result)
    if broken := [f"{c.source}: {one_line(c.detail, 300)}" for c in checkpoints if c.outcome == "failed"]:
        raise Failure(RequestError(report.title, broken), report)
    return completed(result, report)


def _warn_of_idle_filters(request: SweepRequest, backlog: Backlog) -> None:
    warn = get_run_logger().warning
    if request.glob and not backlog.statuses and (found := len(backlog.search.checkpoints)):
        warn("the glob matches none of %s", count(found, "checkpoint"))
    stepless = [s.checkpoint.path for s in backlog.statuses if s.checkpoint.position.step is None]
    if request.latest and stepless:
        warn("%s", printable(f"latest does not apply where no step is found: {some(stepless)}"))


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
    # A lease that outlasts its expiry is a living run's, which is doing this very work.
    caller = Caller(recipe, root=backlog.dest.url, lease_timeout=1.5 * EXPIRY if backlog.dest.remote else 0)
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
