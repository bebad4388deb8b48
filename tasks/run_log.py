"""A run's log, in which an error stands once and in the form's words."""

import logging

from prefect.runtime import flow_run

from shardflow.errors import ShardflowError
from shardflow.tasks.form_words import in_form_words

_FINISHED = "Finished in state "
_our_runs: set[str] = set()
"""The loggers are shared with any other flow in this process."""


def _tidy(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(record.exc_info[1], ShardflowError):
        return False  # a deployment's process raises a failed run's error once more as it exits
    if getattr(record, "flow_run_id", None) in _our_runs:
        message = record.getMessage()
        if message.startswith((f"{_FINISHED}Failed(", f"{_FINISHED}Cancelled(")):
            message = message.partition("(")[0] + "()"
        record.msg, record.args = in_form_words(message), None
    return True


def tidy_the_log() -> None:
    """Of the current flow run and its tasks. Prefect would repeat the message of each one's final state."""
    _our_runs.add(flow_run.id)
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_tidy)
