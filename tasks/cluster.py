"""The driver's work items as Prefect tasks on a Ray cluster. Ray places them, and reruns a dead worker's."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar
from uuid import UUID

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import TaskRun
from prefect.context import TaskRunContext
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Cancelled, Failed
from prefect.utilities.engine import emit_task_run_state_change_event

from shardflow.cluster.pool import WorkItem
from shardflow.errors import RequestError, ShardflowError, StorageError, is_transient
from shardflow.pipeline.job import Job, Planned, Workers
from shardflow.storage.errors import PermanentError
from shardflow.storage.folder import WritableFolder
from shardflow.storage.urls import scrub
from shardflow.tasks.ray_connection import connect
from shardflow.tasks.running import Handle
from shardflow.wording import one_line

R = TypeVar("R")
_Resources = Mapping[str, float]
"""What a node has, by Ray's names."""
_Options = dict[str, Any]
"""Ray's options for a task."""

_MOST_CPUS = 4
"""For each work item, which has a few threads of its own."""
_RETRIES = 5
_STALL_SECONDS = 120.0
"""Seconds without a result, after which the run looks at the cluster."""
_NEEDS = (
    "Each node needs this version of shardflow[ray], and must reach the Prefect server at PREFECT_API_URL."
)


class _ItemError(Exception):
    """Holds an error and whether it is transient, because its cause does not survive pickling."""


class _CrashError(StorageError):
    """A work item ended in something else than one of our errors."""


@task(cache_policy=NO_CACHE, persist_result=False)
def _run_item(item: Handle[Callable[[], Any]]) -> Any:
    try:
        return Handle(item.record())
    except ShardflowError as error:
        return Failed(message=str(error), data=_ItemError(error, is_transient(error)))


def slots(nodes: Iterable[_Resources], device: str) -> list[_Options]:
    """What each of the work items that can run at once reserves. The nodes take turns in the list."""
    able = [(node["CPU"], 0 if device == "cpu" else node.get("GPU", 0)) for node in nodes]
    each = max(1, min(_MOST_CPUS, *(int(cpus // (gpus or 1)) for cpus, gpus in able)))
    by_node = [
        [{"num_cpus": each, "num_gpus": int(gpus > 0)}] * int(min(cpus // each, gpus or cpus))
        for cpus, gpus in able
    ]
    return [slot for turn in itertools.zip_longest(*by_node) for slot in turn if slot]


class RayPool(contextlib.ExitStack):
    """Connects when it is first needed, so that a dry run or a finished release starts nothing."""

    def __init__(self, address: str, device: str, note: Callable[[str], None]) -> None:
        super().__init__()
        self._address, self._device, self._note = address, device, note

    def start(self, job: Job, planned: Planned, staging: WritableFolder) -> Workers:
        from shardflow.cluster.driver import start_driver  # imports torch

        return start_driver(self, job, planned, staging)

    @functools.cached_property
    def _runner(self) -> Any:
        return connect(self._address, self)

    def _nodes(self, error: type[ShardflowError] = StorageError) -> dict[str, _Resources]:
        """Those that can work now."""
        assert self._runner is not None
        import ray

        needed = "GPU" if self._device == "cuda" else "CPU"
        alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]
        if nodes := {name: has for name, has in alive.items() if has.get(needed) and has.get("CPU")}:
            return nodes
        raise error(f"the Ray cluster at {self._address} has no running node with a {needed}")

    def _slots(self) -> list[_Options]:
        return slots(self._nodes().values(), self._device)

    @property
    def size(self) -> int:
        return len(self._slots())

    def on_every_machine(self, name: str, item: Callable[[], R], alive: Callable[[], None]) -> list[R]:
        nodes = self._nodes(RequestError)
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # With any reservation, Ray would wait for a busy node for ever.
        everywhere = [
            (item, {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=True)})
            for node in nodes
        ]
        try:
            return [result for _, result in self._run(name, everywhere, alive)]
        except _CrashError as crash:
            raise RequestError("a worker cannot start", crash.problems, _NEEDS) from None

    def run(
        self, name: str, items: Sequence[WorkItem[R]], alive: Callable[[], None]
    ) -> Iterator[tuple[int, R]]:
        placed = [
            (functools.partial(item, self._device if slot["num_gpus"] else "cpu"), slot)
            for item, slot in zip(items, itertools.cycle(self._slots()))
        ]
        return self._run(name, placed, alive)

    def _run(
        self, name: str, items: Sequence[tuple[Callable[[], R], _Options]], alive: Callable[[], None]
    ) -> Iterator[tuple[int, R]]:
        import ray

        pending = {}
        try:
            for position, (item, options) in enumerate(items):
                future = self._submit(name, item, options)
                pending[future.wrapped_future] = position, future
            last_result = time.monotonic()
            while pending:
                alive()
                for finished in ray.wait(list(pending), timeout=0.2)[0]:
                    position, future = pending.pop(finished)
                    yield position, _result(future)
                    last_result = time.monotonic()
                if time.monotonic() - last_result > _STALL_SECONDS:
                    self._diagnose_stall([items[position][1] for position, _ in pending.values()])
                    last_result = time.monotonic()
        finally:  # none may still write when the staging folder is removed
            for unwanted in pending:
                ray.cancel(unwanted, force=True)
            if pending:
                ray.wait(list(pending), num_returns=len(pending), timeout=10)
            for _, future in pending.values():
                _record_as_cancelled(name, future.task_run_id)

    def _diagnose_stall(self, waiting: Sequence[_Options]) -> None:
        """Ray keeps a task that no node can run, in case one joins."""
        nodes = self._nodes().values()
        for cpus, gpus in {(options["num_cpus"], options.get("num_gpus", 0)) for options in waiting}:
            if not any(node["CPU"] >= cpus and node.get("GPU", 0) >= gpus for node in nodes):
                raise StorageError(f"the Ray cluster at {self._address} has lost the nodes for this work")
        self._note(f"no task has finished for {_STALL_SECONDS:g} s; the cluster may be busy with other work")

    def _submit(self, name: str, item: Callable[[], Any], options: _Options) -> Any:
        from prefect_ray.context import remote_options

        context = TaskRunContext.get()
        assert context is not None
        # Without the address of a temporary server, each worker would start its own.
        with (
            temporary_settings(set_defaults={PREFECT_API_URL: str(context.client.api_url)}),
            remote_options(**options, max_retries=_RETRIES),
            context.model_copy(update={"parameters": {}}),  # they would travel too, and hold open files
        ):
            return self._runner.submit(_run_item.with_options(name=name), {"item": Handle(item)})


def _record_as_cancelled(name: str, identity: UUID) -> None:
    """A killed worker cannot say so itself. This is an event, like the worker's own, because the server
    orders those by their time, and may not have heard of the task yet."""
    run = TaskRun(id=identity, name=name, task_key=_run_item.task_key, dynamic_key=str(identity))
    emit_task_run_state_change_event(run, None, Cancelled(message="the run no longer needs it"))


def _result(future: Any) -> Any:
    """What Ray raises, such as a worker's death, may pass. What a work item raised by mistake will not."""
    try:
        outcome = future.result(raise_on_failure=False)
    except Exception as error:
        raise _crash(error) from None
    if isinstance(outcome, _ItemError):
        ours, transient = outcome.args
        raise ours from (None if transient else PermanentError())
    if isinstance(outcome, BaseException):
        raise _crash(outcome) from PermanentError()
    return outcome.record


def _crash(error: BaseException) -> _CrashError:
    last = scrub(str(getattr(error, "cause", None) or error)).strip()
    problem = one_line(f"{type(error).__name__}: {last}", 400)
    return _CrashError("the cluster could not finish a piece of the work", [problem])
