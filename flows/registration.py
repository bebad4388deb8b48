"""Registering a deployment for `serve`, without losing what users saved on it in the UI.

The code owns the entrypoint, the version and the form. The command line owns what it names, for as long as it
names it. All else is the users'. To tell these apart at the next start, `serve` keeps a record of its own
changes in a Prefect block.
"""

import contextlib
import hashlib
import json
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, cast
from uuid import UUID

from prefect import Flow
from prefect.blocks.core import Block
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.objects import DeploymentSchedule
from prefect.client.schemas.responses import DeploymentResponse
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound, PrefectHTTPStatusError
from prefect.runner import Runner
from prefect.types.entrypoint import EntrypointType
from pydantic import BaseModel, Field

from shardflow.errors import RequestError
from shardflow.flows.catalogue import TAGS
from shardflow.flows.schedules import SLUG_PREFIX, FlowPlan
from shardflow.wording import one_line

_SET_AT_EACH_START = {"entrypoint", "version", "parameters", "paused"}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class _Overlay(BaseModel):
    """What users had saved before `serve` laid its parameters over it, so that it can take those back."""

    saved: dict[str, Any] = {}
    digests: list[str] = []
    """Of the parameters as `serve` left them. While it changes them, of those before and after."""

    @classmethod
    def of(cls, saved: dict[str, Any], *results: Mapping[str, Any]) -> "_Overlay":
        return cls(saved=saved, digests=list(map(_digest, results)))

    def is_untouched(self, parameters: Mapping[str, Any]) -> bool:
        return _digest(parameters) in self.digests

    def beneath(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """What users saved. If they have saved the form since, that is all that it showed."""
        return self.saved if self.is_untouched(parameters) else parameters


class _ScheduleRecord(BaseModel):
    timing: str
    """A digest."""
    parameters: _Overlay


class _Record(Block):
    """What `shardflow serve` itself has changed on a deployment. It is not for editing."""

    _block_type_name = "Shardflow Serve"

    has_paused: bool = False
    parameters: _Overlay = _Overlay()
    schedules: dict[str, _ScheduleRecord] = Field(default_factory=dict)
    """By slug."""


def _timing(schedule: DeploymentSchedule | DeploymentScheduleCreate) -> str:
    """An interval's anchor is left out, because it is the time at which the schedule was made."""
    return _digest(schedule.schedule.model_dump(mode="json", exclude={"anchor_date"}))


class Registration:
    """One deployment. Making this changes nothing, so all can be checked before the first is applied."""

    def __init__(self, client: SyncPrefectClient, flow: Flow[..., Any], name: str, plan: FlowPlan) -> None:
        self._client, self._flow, self._name, self._plan = client, flow, name, plan
        self.full_name = f"{flow.name}/{name}"
        self._existing = self._read()
        if self._existing and self._existing.work_pool_name:
            raise RequestError(
                f"{self.full_name} is deployed to the work pool {self._existing.work_pool_name}",
                advice="Serving it would take it from those workers. Delete that deployment first.",
            )
        self._schedules = {each.slug: each for each in self._existing.schedules} if self._existing else {}
        self._record = self._read_record()
        self._saved = self._record.parameters.beneath(self._existing.parameters if self._existing else {})
        self._parameters = plan.shared | self._saved | plan.named
        self._require_complete_schedules()

    def _read(self) -> DeploymentResponse | None:
        try:
            return self._client.read_deployment_by_name(self.full_name)
        except ObjectNotFound:
            return None

    def _read_record(self) -> _Record:
        if self._existing is None:
            return _Record()
        with contextlib.suppress(ValueError):  # there is no such block
            return cast(_Record, _Record.load(self._flow.name))
        # A `serve` that kept no record paused every deployment, and owned its schedules outright.
        schedules = {
            slug: _ScheduleRecord(timing=_timing(each), parameters=_Overlay.of({}, each.parameters))
            for slug, each in self._schedules.items()
            if slug and slug.startswith(SLUG_PREFIX)
        }
        return _Record(has_paused=True, schedules=schedules)

    def _write_record(self) -> None:
        self._record.save(self._flow.name, overwrite=True)

    def _saved_on_schedule(self, slug: str | None) -> dict[str, Any]:
        parameters = self._schedules[slug].parameters if slug in self._schedules else {}
        record = self._record.schedules.get(slug or "")
        return record.parameters.beneath(parameters) if record else parameters

    def _schedule_parameters(self, planned: DeploymentScheduleCreate) -> dict[str, Any]:
        return self._saved_on_schedule(planned.slug) | planned.parameters

    def _require_complete_schedules(self) -> None:
        for number, schedule in enumerate(self._plan.schedules, 1):
            parameters = self._parameters | self._schedule_parameters(schedule)
            if missing := [name for name in self._flow.parameters.required if not parameters.get(name)]:
                raise RequestError(
                    f"cannot use schedule {number} of {self._flow.name}",
                    [f"{name}: required" for name in missing],
                    f"Give it with -p {self._flow.name}.{missing[0]}=…, or save it in the UI.",
                )

    def apply(self, runner: Runner) -> DeploymentResponse:
        """The record is written first, so that a kill at any point loses nothing that users saved."""
        self._record_coming_changes()
        try:
            identity: Any = runner.add_deployment(self._deployment())
        except PrefectHTTPStatusError as error:
            if error.response.status_code != 409:
                raise
            problem = one_line(str(error.response.json().get("detail")), 300)
            advice = "It enforces its parameter schema, so spell each value as its form does."
            raise RequestError(f"cannot update {self.full_name}", [problem], advice) from None
        self._remove_unplanned_schedules(identity, self._plan.schedules)
        for planned in self._plan.schedules:
            self._apply_schedule(identity, planned)
        self._record = _Record(
            parameters=_Overlay.of(self._saved, self._parameters),
            schedules={each.slug or "": self._schedule_record(each) for each in self._plan.schedules},
        )
        self._write_record()
        return self._client.read_deployment(identity)

    def _record_coming_changes(self) -> None:
        now = self._existing.parameters if self._existing else {}
        self._record.parameters = _Overlay.of(self._saved, now, self._parameters)
        for planned in self._plan.schedules:
            old = self._schedules.get(planned.slug)
            record = self._schedule_record(planned, old.parameters if old else {})
            self._record.schedules[planned.slug or ""] = record
        self._write_record()

    def _schedule_record(
        self, planned: DeploymentScheduleCreate, *before: Mapping[str, Any]
    ) -> _ScheduleRecord:
        """`before` is what the schedule holds until it has been updated."""
        saved = self._saved_on_schedule(planned.slug)
        overlay = _Overlay.of(saved, *before, self._schedule_parameters(planned))
        return _ScheduleRecord(timing=_timing(planned), parameters=overlay)

    def _deployment(self) -> RunnerDeployment:
        deployment = RunnerDeployment.from_flow(
            self._flow,
            self._name,
            parameters=self._parameters,
            paused=bool(self._existing and self._existing.paused and not self._record.has_paused),
            tags=TAGS,
            version=version("shardflow"),
            enforce_parameter_schema=False,
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        # Prefect creates a deployment from all fields, but updates only those that count as set.
        deployment.model_fields_set.intersection_update(_SET_AT_EACH_START)
        return deployment

    def _remove_unplanned_schedules(
        self, identity: UUID, planned: Sequence[DeploymentScheduleCreate]
    ) -> None:
        """One that was edited in the UI stays, and is the users' from now on."""
        for slug, record in self._record.schedules.items():
            old = self._schedules.get(slug)
            if old is None or any(each.slug == slug for each in planned):
                continue
            if _timing(old) == record.timing and record.parameters.is_untouched(old.parameters):
                self._client.delete_deployment_schedule(identity, old.id)

    def _apply_schedule(self, identity: UUID, planned: DeploymentScheduleCreate) -> None:
        if old := self._schedules.get(planned.slug):
            parameters = self._schedule_parameters(planned)
            timing = None if _timing(old) == _timing(planned) else planned.schedule
            self._client.update_deployment_schedule(identity, old.id, schedule=timing, parameters=parameters)
        else:
            self._client.create_deployment_schedules(identity, [planned])

    def pause(self) -> None:
        """Until the next start, so that scheduled runs do not pile up. A user's own pause outlasts that."""
        if (deployment := self._read()) and not deployment.paused:
            self._record.has_paused = True
            self._write_record()
            self._client.pause_deployment(deployment.id)
