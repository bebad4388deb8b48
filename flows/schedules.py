"""Schedules for `serve`, from its flags or a file. Their parameters are checked now, not when they fire."""

import contextlib
import hashlib
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule, RRuleSchedule
from pydantic import TypeAdapter, ValidationError

from shardflow.errors import RequestError
from shardflow.flows.audit import audit
from shardflow.flows.parameters import Blocks, Parameters, audit_of, sweep_of
from shardflow.flows.sweep import sweep
from shardflow.operations.sweeping.request import parse_seconds
from shardflow.schema.recipe_file import read_document
from shardflow.storage.urls import public_url
from shardflow.tasks.credentials import block_name
from shardflow.wording import either, suggestion

SLUG_PREFIX = "serve-"
"""Marks the schedules that come from the command line."""

_FLOWS: dict[str, tuple[Callable[..., Any], Callable[[Parameters, Blocks], object]]] = {
    "sweep": (sweep.fn, sweep_of),
    "audit": (audit.fn, audit_of),
}
_KINDS = ("cron", "interval", "rrule")
_PATHS = ("source", "dest", "prefix")
_FIELDS = (*_KINDS, "timezone", "slug", "parameters")


@dataclass(frozen=True)
class FlowPlan:
    """What the command line says of one flow."""

    schedules: list[DeploymentScheduleCreate] = field(default_factory=list)
    named: dict[str, Any] = field(default_factory=dict)
    """The parameters of -p, which win over those saved in the UI."""
    shared: dict[str, Any] = field(default_factory=dict)
    """Those that all its schedules have. They fill in the form where nothing is saved."""


def plan_schedules(
    file: str | None, whens: dict[str, str | None], flags: Sequence[str], timezone: str | None
) -> dict[str, FlowPlan]:
    """By flow. `whens` holds each flow's flag, and `flags` are FLOW.NAME=VALUE."""
    entries = _read(file) if file else {}
    given = _flag_parameters(flags)
    for flow, when in whens.items():
        if when is not None:
            kind = "interval" if parse_seconds(when) is not None else "rrule" if "FREQ=" in when else "cron"
            entries.setdefault(flow, []).append({kind: when})
    plans = {}
    for flow in _FLOWS:
        schedules = [
            _schedule(flow, number, {"timezone": timezone} | entry, given[flow])
            for number, entry in enumerate(_with_slugs(entries.get(flow, [])), 1)
        ]
        if len({schedule.slug for schedule in schedules}) < len(schedules):
            raise RequestError(f"two schedules of {flow} have the same slug")
        named = _typed(flow, given[flow])
        if named and not schedules:
            _check(flow, named)
        plans[flow] = FlowPlan(schedules, named, _shared_parameters(schedules) if schedules else {})
    return plans


def _with_slugs(entries: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """A schedule is known by its paths, so that what was saved on it never moves to its neighbour."""
    seen = Counter[str]()
    for entry in entries:
        paths = [
            str(value)
            for name, value in sorted(entry.get("parameters", {}).items(), key=str)
            if name in _PATHS
        ]
        start = f"{hashlib.sha256(repr(paths).encode()).hexdigest()[:8]}-" if paths else ""
        seen[start] += 1
        yield entry | {"slug": entry.get("slug") or f"{start}{seen[start]}"}


def _shared_parameters(schedules: list[DeploymentScheduleCreate]) -> dict[str, Any]:
    """Prefect lays a schedule's parameters over the deployment's, so only what all share may stand there."""
    first, *others = (schedule.parameters for schedule in schedules)
    shared = {
        name: value for name, value in first.items() if all(other.get(name) == value for other in others)
    }
    shared.pop("keep", None)  # a run that was started by hand must not delete what nobody asked it to
    return shared


def _read(url: str) -> dict[str, list[dict[str, Any]]]:
    document, shown = read_document(url, "schedule file"), public_url(url)
    if not isinstance(document, dict) or not document:
        raise RequestError(f"{shown} must list schedules under {either(_FLOWS)}")
    entries = {flow: listed if isinstance(listed, list) else [listed] for flow, listed in document.items()}
    for flow, listed in entries.items():
        if flow not in _FLOWS:
            raise RequestError(f"{shown}: expected {either(_FLOWS)}, found {flow}{suggestion(flow, _FLOWS)}")
        if not all(
            isinstance(entry, dict) and isinstance(entry.get("parameters", {}), dict) for entry in listed
        ):
            raise RequestError(f"{shown}: each schedule of {flow} needs fields, such as cron and parameters")
    return entries


def _flag_parameters(flags: Sequence[str]) -> dict[str, dict[str, Any]]:
    """A name that is repeated makes a list."""
    given: dict[str, dict[str, list[str]]] = {flow: {} for flow in _FLOWS}
    for flag in flags:
        target, divider, value = flag.partition("=")
        flow, _, name = target.partition(".")
        if not divider or flow not in _FLOWS or not name:
            raise RequestError(f"--param: expected {either(f'{flow}.NAME=VALUE' for flow in _FLOWS)}")
        given[flow].setdefault(name, []).append(value)
    return {
        flow: {name: values if len(values) > 1 else values[0] for name, values in parameters.items()}
        for flow, parameters in given.items()
    }


def _schedule(
    flow: str, number: int, entry: dict[str, Any], flags: dict[str, Any]
) -> DeploymentScheduleCreate:
    headline = f"cannot use schedule {number} of {flow}"
    problems = [f"{name}: unknown field{suggestion(name, _FIELDS)}" for name in entry if name not in _FIELDS]
    kinds = [kind for kind in _KINDS if entry.get(kind) is not None]
    if problems or len(kinds) != 1:
        raise RequestError(headline, problems or [f"give exactly one of {either(_KINDS)}"])
    parameters = _typed(flow, entry.get("parameters", {})) | _typed(flow, flags)
    try:
        _check(flow, parameters)
        schedule = _when(kinds[0], entry[kinds[0]], entry["timezone"] or "UTC")
        slug = f"{SLUG_PREFIX}{entry['slug']}"
        return DeploymentScheduleCreate(schedule=schedule, parameters=parameters, slug=slug, active=True)
    except RequestError as error:
        raise RequestError(headline, [error.headline, *error.problems], error.advice) from None
    except ValidationError as error:
        faults = [f"{f['loc'][0]}: {f['msg'].removeprefix('Value error, ')[:120]}" for f in error.errors()]
        raise RequestError(headline, faults) from None


def _when(kind: str, when: Any, zone: str) -> CronSchedule | IntervalSchedule | RRuleSchedule:
    if kind == "cron":
        return CronSchedule(cron=when, timezone=zone)
    if kind == "rrule":
        return RRuleSchedule(rrule=when, timezone=zone)
    if not (seconds := parse_seconds(when)):
        raise RequestError(f"interval: expected seconds, or a time such as 10m, found {when!r}")
    return IntervalSchedule(interval=timedelta(seconds=seconds), timezone=zone)


def _typed(flow: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """Files and flags give text, whereas the form expects numbers, switches and lists."""
    signature, typed = inspect.signature(_FLOWS[flow][0]).parameters, {}
    for key, value in parameters.items():
        if (name := key.replace("-", "_")) not in signature:
            raise RequestError(f"{flow} has no parameter {key}{suggestion(name, signature)}")
        if value in (None, ""):  # most likely a template's variable was not set
            raise RequestError(f"{flow} is given no value for {key}")
        adapter = TypeAdapter(signature[name].annotation)
        if adapter.json_schema().get("type") == "array" and isinstance(value, str):
            value = [value]
        seconds = parse_seconds(value) if name == "min_age" else None
        typed[name] = value if seconds is None else seconds
        with contextlib.suppress(ValidationError):  # the request's own check says it better
            typed[name] = adapter.validate_python(typed[name])
    return typed


def _check(flow: str, parameters: dict[str, Any]) -> None:
    """Blocks may be made later, so only their names are looked at. A missing path may be saved in the UI."""
    function, check = _FLOWS[flow]
    signature = inspect.signature(function).parameters
    defaults = {name: "." if p.default is p.empty else p.default for name, p in signature.items()}
    check(defaults | parameters, lambda parameter, name: dict.fromkeys(block_name(parameter, name)))
