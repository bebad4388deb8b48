"""The engine's errands as Prefect tasks on a Ray cluster. Ray places them, and reruns a dead worker's."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext
from prefect.settings import PREFECT_API_URL, temporary_settings

from shardflow.cluster.crew import Errand
from shardflow.errors import RequestError, ShardflowError, StorageError
from shardflow.storage.errors import PermanentError
from shardflow.storage.urls import scrub
from shardflow.tasks.running import Handle, is_transient
from shardflow.wording import one_line

R = TypeVar("R")

_MOST_CPUS = 4
"""For each errand, which has a few threads of its own."""
_RETRIES = 5
_NEEDS = (
    "Each node needs this version of shardflow[ray], and must reach the Prefect server at PREFECT_API_URL."
)
_LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""No reports to Ray's makers, and, despite its name, only the loopback address on any system."""


@dataclass(frozen=True)
class _Failed:
    """An error's cause does not survive pickling, so whether to try again is decided where it arose."""

    error: ShardflowError
    transient: bool


@task(cache_policy=NO_CACHE, persist_result=False)
def _run_errand(errand: Handle[Errand[Any]]) -> Handle[Any]:
    try:
        return Handle(errand.record())
    except ShardflowError as error:
        return Handle(_Failed(error, is_transient(error)))


class RayCrew(contextlib.ExitStack):
    """Connects when it is first needed, so that a dry run or a finished release starts nothing."""

    def __init__(self, address: str, device: str) -> None:
        super().__init__()
        self._address, self._device = address, device

    @functools.cached_property
    def _runner(self) -> Any:
        for name, value in _LOCAL.items() if self._address == "local" else ():
            os.environ.setdefault(name, value)
        try:
            from prefect_ray import RayTaskRunner
        except ImportError:
            advice = "Install shardflow with its extra: pip install '.[ray]' in a clone."
            raise RequestError("--cluster needs prefect-ray", advice=advice) from None
        options = {"address": self._address, "log_to_driver": False, "logging_level": logging.ERROR}
        options |= {"include_dashboard": False} if self._address == "local" else {}
        runner = RayTaskRunner(init_kwargs=options)
        runner.logger.setLevel(logging.WARNING)
        try:
            with _keeping_sigterm():
                return self.enter_context(runner)
        except (OSError, RuntimeError, ValueError) as error:
            cause = one_line(scrub(str(error)), 300)
            raise StorageError(f"cannot reach the Ray cluster at {self._address}: {cause}") from None

    @functools.cached_property
    def _nodes(self) -> dict[str, dict[str, float]]:
        """The resources of those that can work."""
        assert self._runner is not None
        import ray

        needed = "GPU" if self._device.startswith("cuda") else "CPU"
        alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]
        if nodes := {name: has for name, has in alive.items() if has.get(needed) and has.get("CPU")}:
            return nodes
        raise RequestError(f"the Ray cluster at {self._address} has no running node with a {needed}")

    @functools.cached_property
    def _resources(self) -> dict[str, int]:
        """A GPU is reserved only where every node has one, or the others would get no work."""
        nodes = self._nodes.values()
        gpus = int(self._device != "cpu" and all(node.get("GPU") for node in nodes))
        cpus = min(node["CPU"] // (node["GPU"] if gpus else 1) for node in nodes)
        return {"num_cpus": int(max(1, min(_MOST_CPUS, cpus))), "num_gpus": gpus}

    @property
    def size(self) -> int:
        cpus, gpus = self._resources["num_cpus"], self._resources["num_gpus"]
        return sum(
            int(min(node["CPU"] // cpus, node["GPU"] if gpus else node["CPU"]))
            for node in self._nodes.values()
        )

    def on_every_machine(self, name: str, errand: Errand[R], alive: Callable[[], None]) -> list[R]:
        nodes = self._nodes
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        places = [NodeAffinitySchedulingStrategy(node, soft=True) for node in nodes]
        try:
            return [result for _, result in self._run(name, [(errand, place) for place in places], alive)]
        except _CrashError as crash:
            raise RequestError(f"a worker cannot start: {crash}", advice=_NEEDS) from None

    def run(
        self, name: str, errands: Sequence[Errand[R]], alive: Callable[[], None]
    ) -> Iterator[tuple[int, R]]:
        try:
            yield from self._run(name, [(errand, "DEFAULT") for errand in errands], alive)
        except _CrashError as crash:
            raise StorageError(f"the cluster could not finish a piece of the work: {crash}") from None

    def _run(
        self, name: str, errands: Sequence[tuple[Errand[R], object]], alive: Callable[[], None]
    ) -> Iterator[tuple[int, R]]:
        import ray

        pending = {}
        try:
            for position, (errand, place) in enumerate(errands):
                future = self._submit(name, errand, place)
                pending[future.wrapped_future] = position, future
            while pending:
                alive()
                for finished in ray.wait(list(pending), timeout=0.2)[0]:
                    position, future = pending.pop(finished)
                    yield position, _result(future)
        finally:  # none may still write when the staging folder is removed
            for unwanted in pending:
                ray.cancel(unwanted, force=True)
            if pending:
                ray.wait(list(pending), num_returns=len(pending), timeout=10)

    def _submit(self, name: str, errand: Errand[Any], place: object) -> Any:
        from prefect_ray.context import remote_options

        context = TaskRunContext.get()
        assert context is not None
        # By default Ray would end a GPU's process after each errand, and its plan with it.
        options = self._resources | {"max_retries": _RETRIES, "max_calls": 0, "scheduling_strategy": place}
        # Without the address of a temporary server, each worker would start its own.
        with (
            temporary_settings(set_defaults={PREFECT_API_URL: str(context.client.api_url)}),
            remote_options(**options),
            context.model_copy(update={"parameters": {}}),  # they would travel too, and hold open files
        ):
            return self._runner.submit(_run_errand.with_options(name=name), {"errand": Handle(errand)})


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray would take it over, and a cancelled run would then count as crashed."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


class _CrashError(Exception):
    """An errand ended in something else than one of our errors."""


def _result(future: Any) -> Any:
    try:
        outcome = future.result().record
    except Exception as error:
        last = scrub(str(getattr(error, "cause", None) or error)).strip()
        raise _CrashError(one_line(f"{type(error).__name__}: {last}", 400)) from None
    if isinstance(outcome, _Failed):
        raise outcome.error from (None if outcome.transient else PermanentError())
    return outcome
