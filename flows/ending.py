"""How a flow ends: with a report, and with a state whose message says what happened."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, cast

from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
from prefect.exceptions import TerminationSignal
from prefect.runtime import flow_run
from prefect.states import Completed

from shardflow.errors import ShardflowError
from shardflow.flows.form import flag_labels
from shardflow.tasks.form_words import in_form_words, keep_as_written, naming_fields
from shardflow.tasks.markdown import Report
from shardflow.tasks.progress import SERVER_TROUBLE
from shardflow.tasks.reports import failure_report
from shardflow.tasks.run_log import tidy_the_log
from shardflow.tasks.running import CancelledError, state_of

P = ParamSpec("P")
R = TypeVar("R")

_STOPPED = "The run was stopped. In a sweep, each conversion's own report says what it cleaned up."


def _attach(report: Report) -> None:
    with contextlib.suppress(*SERVER_TROUBLE):
        text = in_form_words(report.text)
        create_markdown_artifact(text, key=f"{flow_run.flow_name}-report", description=report.title)


def completed(result: R, report: Report, remark: str = "") -> R:
    """Prefect takes the state, and hands the result to a caller in Python."""
    _attach(report)
    return cast(R, Completed(data=result, message=report.title + remark))


class Failure(Exception):
    """An error, or Prefect's signal to stop, with a report that says more than that does."""

    def __init__(self, error: ShardflowError | TerminationSignal, report: Report) -> None:
        self.error, self.report = error, report


@contextlib.contextmanager
def _speaking_to_the_forms_user() -> Iterator[None]:
    context = FlowRunContext.get()
    assert context is not None
    assert context.flow is not None
    tidy_the_log()
    with naming_fields(flag_labels(context.flow.parameters.properties)):
        keep_as_written(flow_run.parameters.values())
        yield


def _end_early(cause: ShardflowError | TerminationSignal, report: Report) -> State[Any]:
    if isinstance(cause, TerminationSignal):
        _attach(report)
        raise cause  # only Prefect knows whether it sent the signal, and so which state is right
    state = state_of(cause)
    if state.is_failed():
        get_run_logger().error("%s", cause)
    if not state.is_completed():
        _attach(report)
    return state


def ending_in_a_state(body: Callable[P, R]) -> Callable[P, R]:
    """For a flow's function: our errors become its final state, and never a traceback in its log."""

    @functools.wraps(body)
    def run(*arguments: P.args, **keywords: P.kwargs) -> R:
        with _speaking_to_the_forms_user():
            try:
                return body(*arguments, **keywords)
            except Failure as failure:
                cause, report = failure.error, failure.report
            except (CancelledError, TerminationSignal) as stop:
                cause, report = stop, Report("Cancelled", {"": _STOPPED})
            except ShardflowError as error:
                cause, report = error, failure_report(error, {})
            return cast(R, _end_early(cause, report))

    return run
