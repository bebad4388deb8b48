"""The convert flow. Its parameters are flat, and named like the command's options."""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from prefect import get_run_logger
from prefect.exceptions import TerminationSignal
from prefect.runtime import flow_run
from prefect.settings import get_current_settings

from shardflow.errors import ShardflowError, StorageError
from shardflow.flows import form
from shardflow.flows.definition import service_flow
from shardflow.flows.ending import Failure, completed, ending_in_a_state
from shardflow.flows.parameters import URLS, recipe_of, short_name
from shardflow.operations.sweeping.recency import recency
from shardflow.pipeline.job import Job
from shardflow.progress import Progress
from shardflow.schema.recipe import Recipe
from shardflow.schema.results import Conversion
from shardflow.schema.summaries import describe_conversion
from shardflow.source.layout_files import layout_name
from shardflow.storage.urls import public_url
from shardflow.tasks.cluster import RayPool
from shardflow.tasks.events import announce
from shardflow.tasks.form_words import keep_as_written
from shardflow.tasks.progress import FlowProgress
from shardflow.tasks.reports import cancellation_report, conversion_report, failure_report
from shardflow.tasks.running import CancelledError
from shardflow.tasks.stages import fetch, publish, remap, shard, verify
from shardflow.wording import count, printable


@dataclass(frozen=True)
class Caller:
    """What a caller in this process hands over beside the parameters, which Prefect stores in clear."""

    recipe: Recipe | None = None
    display: Progress | None = None
    root: str | None = None
    """The destination of the sweep that calls."""
    lease_timeout: float = math.inf


_caller: ContextVar[Caller | None] = ContextVar("caller", default=None)


@contextlib.contextmanager
def called_by(caller: Caller) -> Iterator[None]:
    token = _caller.set(caller)
    try:
        yield
    finally:
        _caller.reset(token)


def _current_caller() -> Caller:
    """Outside the flow's own code, which Ray pickles with the globals that it names."""
    return _caller.get() or Caller()


def _run_name() -> str:
    file, layout, tp = (flow_run.parameters.get(name) for name in ("layout_file", "layout", "tp"))
    layout = layout_name(str(file or "").strip() or str(layout or ""))
    return printable(
        f"{short_name('source')} → {'' if layout in (None, '', 'auto') else f'{layout} '}tp {tp or 1}"
    )


@service_flow("convert", _run_name)
@ending_in_a_state
@form.with_options(
    form.required_url("source", "Source", "The checkpoint: a file, a folder or any rank's file."),
    form.required_url("dest", "Destination", "The folder to publish into."),
    *form.CONVERSION_FIELDS,
)
def convert(parameters: dict[str, Any]) -> Conversion:
    """Fetch, remap, shard, verify and publish one checkpoint."""
    caller = _current_caller()
    recipe = caller.recipe or recipe_of(parameters)
    progress = FlowProgress(caller.display, caller.lease_timeout)
    pool = RayPool(recipe.cluster, recipe.device, progress.note) if recipe.cluster else None
    job = Job(recipe, progress, pool.start if pool else None)
    try:
        with progress, pool or contextlib.nullcontext(), job:
            staged = shard(job, remap(job, fetch(job)))
            result = publish(job, verify(job, staged)).record
    except (CancelledError, TerminationSignal) as stop:
        raise Failure(stop, cancellation_report(job.publication, job.seconds)) from None
    except ShardflowError as error:
        raise Failure(error, failure_report(error, job.seconds)) from None
    keep_as_written(result.usage.splitlines())  # another program may have flags of the same names
    # An earlier attempt may have died between its commit and its event.
    repeated = result.status == "already-published" and (staged.record.recovered or flow_run.run_count > 1)
    if result.status == "published" or repeated:
        announce(result, recency(result, job.recipe.dest_option, caller.root))
    if caller.display is None:
        _log(result)
    report = conversion_report(result, staged.record.planned.target.keymap.target)
    return completed(result, report, f"; {count(len(result.warnings), 'warning')}" if result.warnings else "")


def _log(result: Conversion) -> None:
    get_run_logger().info("%s", describe_conversion(result))
    for warning in result.warnings:
        get_run_logger().warning("%s", printable(warning))


def run_here(recipe: Recipe, progress: Progress) -> Conversion:
    """Run the flow in this process, with nothing secret among its recorded parameters."""
    parameters = recipe.model_dump(mode="json", exclude_unset=True, exclude=form.STORAGE_OPTIONS)
    for field in parameters.keys() & URLS:
        urls = parameters[field]
        parameters[field] = public_url(urls) if isinstance(urls, str) else list(map(public_url, urls))
    try:
        with called_by(Caller(recipe, progress)):
            result: Conversion = convert(parameters.pop("source"), parameters.pop("dest", ""), **parameters)
        return result
    except RuntimeError as error:
        if not str(error).startswith(("Failed to reach API", "Timed out while attempting to connect")):
            raise
        server = public_url(get_current_settings().api.url or "the temporary Prefect server")
        advice = "Start it, unset PREFECT_API_URL, or leave out --prefect."
        raise StorageError(f"cannot reach {server}", advice=advice) from error
