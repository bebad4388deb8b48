"""What the four flows have in common: their settings, how a run gets its name, and the form's schema."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import coolname.data
from prefect import Flow, flow
from prefect.context import FlowRunContext
from prefect.utilities.callables import parameter_schema

from shardflow.flows.form import signature_for_the_schema

R = TypeVar("R")

_MODEL_NAMES = {"llama", "alpaca", "vicuna", "falcon", "orca", "mamba", "dolphin", "hermes", "phoenix"}
"""Prefect could draw tiny-llama, but it is far likelier that someone typed it."""
_WORD_LISTS: dict[str, Any] = coolname.data.config
_RANDOM_WORDS = {word for each in _WORD_LISTS.values() for word in each.get("words", ())}


def is_random_name(name: str) -> bool:
    """Prefect does not record whether a name was given, so its own are told by their two words."""
    words = name.split("-")
    return len(words) == 2 and set(words) <= _RANDOM_WORDS - _MODEL_NAMES


def _name_of_this_run(describe: Callable[[], str]) -> str:
    context = FlowRunContext.get()
    assert context is not None
    assert context.flow_run is not None
    run = context.flow_run
    could_be_typed = run.deployment_id is not None and not run.auto_scheduled
    return run.name if could_be_typed and run.name.strip() and not is_random_name(run.name) else describe()


def service_flow(name: str, describe: Callable[[], str]) -> Callable[[Callable[..., R]], Flow[..., R]]:
    """In place of Prefect's `flow`. `describe` names each run that nobody has named."""

    def decorate(function: Callable[..., R]) -> Flow[..., R]:
        made = flow(
            name=name,
            flow_run_name=lambda: _name_of_this_run(describe),
            persist_result=False,
            validate_parameters=False,
        )(function)
        # Prefect deploys the schema of the flow's signature, and binds arguments to that of its function.
        vars(made)["__signature__"] = signature_for_the_schema(inspect.signature(function))
        made.parameters = parameter_schema(made)
        return made

    return decorate
