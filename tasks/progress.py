"""A run's progress, shown live in the Prefect UI."""

import contextlib
import math
import time
from typing import Self
from uuid import UUID

import httpx
from prefect import get_run_logger
from prefect.artifacts import create_progress_artifact
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactUpdate
from prefect.context import FlowRunContext
from prefect.exceptions import PrefectException

from shardflow.progress import LeaseWait, Lines, Progress, progress_text
from shardflow.tasks.running import BusyError, CancelledError

_EVERY = 2.0

SERVER_TROUBLE = (httpx.HTTPError, PrefectException)
"""A server that is restarting must not cost a conversion."""


class FlowProgress:
    """A progress artifact for each stage that lasts, beside lines in the log or the caller's own display."""

    def __init__(self, display: Progress | None = None, lease_timeout: float = math.inf) -> None:
        """`lease_timeout` is how long to wait for another run's lease."""
        context = FlowRunContext.get()
        assert context is not None
        assert context.flow_run is not None
        assert isinstance(context.client, SyncPrefectClient)
        self._client, self._run = context.client, context.flow_run
        self._display = display or Lines(get_run_logger().info, every=30)
        self._lease_timeout = lease_timeout
        self._wait: LeaseWait | None = None
        self._stage, self._done = "", 0
        self._started = self._shown = time.monotonic()
        self._artifacts: dict[str, UUID] = {}
        self._percents: dict[str, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        """A bar must not go on promising a speed and a time left."""
        for stage, percent in self._percents.items():
            if error and percent < 100:
                with contextlib.suppress(*SERVER_TROUBLE):
                    self._show(stage, percent, f"{stage}: stopped at {percent:.0f}%")

    def advance(self, stage: str, done: int, total: int) -> None:
        self._display.advance(stage, done, total)
        now = time.monotonic()
        if stage != self._stage or done < self._done:
            self._stage, self._done, self._started, self._shown = stage, 0, now, now
        ended, self._done = self._done < done == total, done
        if stage == "wait" and self._wait and now - self._started >= self._lease_timeout:
            raise BusyError(f"left to {self._wait.holder}, which is writing to {self._wait.url}")
        if now - self._shown >= _EVERY or (ended and stage in self._artifacts):
            with contextlib.suppress(*SERVER_TROUBLE):
                if total:
                    text = progress_text(stage, done, total, now - self._started)
                    self._show(stage, 100 * done / total, text)
                self._raise_if_cancelled()
            self._shown = time.monotonic()

    def note(self, event: str | LeaseWait) -> None:
        if isinstance(event, LeaseWait):
            self._wait = event
        self._display.note(event)

    def _show(self, stage: str, percent: float, text: str) -> None:
        self._percents[stage] = percent
        if stage in self._artifacts:
            self._client.update_artifact(
                self._artifacts[stage], ArtifactUpdate(data=percent, description=text)
            )
        else:
            created: object = create_progress_artifact(percent, description=text)
            assert isinstance(created, UUID)
            self._artifacts[stage] = created

    def _raise_if_cancelled(self) -> None:
        """Prefect signals a deployment's process. A subflow, or a flow called from Python, must ask."""
        if self._run.deployment_id is None and self._stage != "publish":
            state = self._client.read_flow_run(self._run.id).state
            if state is not None and (state.is_cancelling() or state.is_cancelled()):
                raise CancelledError("the run was cancelled")
