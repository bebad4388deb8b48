"""How our work becomes a task, and how its errors become states."""

import functools
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.exceptions import TerminationSignal
from prefect.states import Cancelled, Completed, Failed

from shardflow.errors import ShardflowError, is_transient
from shardflow.tasks.form_words import in_form_words

P = ParamSpec("P")
R = TypeVar("R")

RETRY_DELAYS = [5.0, 20.0]


class Handle(Generic[R]):
    """A record that Prefect only hands on. It draws an edge for it, but cannot look inside: it would
    take seconds to walk a large index, and could come across a credential."""

    def __init__(self, record: R) -> None:
        self.record = record


class CancelledError(ShardflowError):
    """Someone cancelled a run that has no process of its own for Prefect to stop."""

    exit_code = 130  # as after Ctrl-C


class BusyError(ShardflowError):
    """A living run holds the destination, and this one need not wait for it."""


def state_of(error: ShardflowError) -> State[Any]:
    """Our message is the state's own, with no traceback in the log. A caller in Python gets the error."""
    message = in_form_words(str(error))
    if isinstance(error, BusyError):
        return Completed(name="Skipped", message=message, data=error)
    return (Cancelled if isinstance(error, CancelledError) else Failed)(message=message, data=error)


def _worth_retrying(task: Task[..., Any], run: TaskRun, state: State[Any]) -> bool:
    return is_transient(state.data)


def as_task(work: Callable[P, R]) -> Callable[P, R]:
    """Nothing of it is cached or persisted."""

    @functools.wraps(work)
    def attempt(*arguments: P.args, **keywords: P.kwargs) -> R | State[Any]:
        try:
            return work(*arguments, **keywords)
        except ShardflowError as error:
            return state_of(error)
        except TerminationSignal as stop:  # Prefect would call the task crashed. `call` raises it again
            return Cancelled(message="the run was told to stop", data=stop)

    definition: Any = task(
        retries=len(RETRY_DELAYS),
        retry_delay_seconds=RETRY_DELAYS,
        retry_condition_fn=_worth_retrying,
        cache_policy=NO_CACHE,
        persist_result=False,
        task_run_name=work.__name__,
    )(attempt)

    @functools.wraps(work)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        result: R = definition(*arguments, **keywords, return_state=True).result(raise_on_failure=False)
        if isinstance(result, BaseException):
            raise result
        return result

    return call
