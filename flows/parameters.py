"""From a flow's parameters, as a form or a command line sends them, to the engine's request."""

import posixpath
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from prefect.context import FlowRunContext
from prefect.runtime import flow_run

from shardflow.errors import RequestError
from shardflow.flows.form import BLOCKS, STORAGE_OPTIONS, TEXT_OPTIONS, UNSET
from shardflow.operations.sweeping.request import SweepRequest, sweep_request
from shardflow.schema.recipe import OPTIONS, Recipe
from shardflow.storage.urls import public_url, scheme
from shardflow.tasks.credentials import storage_options
from shardflow.wording import printable

Parameters = Mapping[str, Any]
Blocks = Callable[[str, object], dict[str, Any]]
"""Gives the storage options behind a parameter's value."""

_LAYOUT_FILES = {"layout_file": "layout", "source_layout_file": "source_layout"}
_URL_OPTIONS = [name for name, option in OPTIONS.items() if option.secret and name not in STORAGE_OPTIONS]
URLS = ("source", "dest", "a", "b", "prefix", *_LAYOUT_FILES, *_URL_OPTIONS)
_TEXTS = (*URLS, *TEXT_OPTIONS, "glob")
_LISTS = [name for name, option in OPTIONS.items() if option.repeats]


def fields_of(parameters: Parameters, blocks: Blocks = storage_options) -> dict[str, Any]:
    """Without what was left empty, and with each block's options in place of its name."""
    tidied = {name: _tidied(name, value) for name, value in parameters.items()}
    fields = {name: value for name, value in tidied.items() if value not in (None, "", [], UNSET.get(name))}
    if exposed := [name for name in URLS if _holds_secret(fields.get(name))]:
        raise RequestError(
            "Prefect stores parameters in clear, so a URL among them must hold no password or query",
            exposed,
            "Replace that credential, and give it through a block or the worker's environment.",
        )
    if _is_relative(fields.get("dest")) and _works_in_a_temporary_folder():
        raise RequestError("dest must be absolute: a worker's own folder is removed when the run ends")
    for file, layout in _LAYOUT_FILES.items():
        if file in fields and layout in fields:
            raise RequestError("the request is not valid", [f"{file}: leave {layout} at auto to use it"])
        fields |= {layout: fields.pop(file)} if file in fields else {}
    return {
        BLOCKS.get(name, name): blocks(name, value) if name in BLOCKS else value
        for name, value in fields.items()
    }


def _tidied(name: str, value: object) -> object:
    """Pasted text often has white space around it. `-p name=100` arrives as a number."""
    if name in _LISTS and isinstance(value, str | list | tuple):
        rows = [value] if isinstance(value, str) else value
        return [entry for row in rows for entry in _entries(row)]
    if name in _TEXTS and type(value) is int:
        return str(value)
    return value.strip() if isinstance(value, str) else value


def _entries(row: object) -> list[object]:
    """One for each line. The form sends a row that was never touched as None."""
    if type(row) in (str, int):
        return [line.strip() for line in str(row).splitlines() if line.strip()]
    return [] if row is None else [row]


def _holds_secret(url: object) -> bool:
    """An S3 version is the one query that is none."""
    if isinstance(url, list):
        return any(map(_holds_secret, url))
    return isinstance(url, str) and public_url(url) not in (url, re.sub(r"\?versionId=[^&]*$", "", url))


def _is_relative(url: object) -> bool:
    return isinstance(url, str) and scheme(url) is None and not url.startswith(("/", "~"))


def _works_in_a_temporary_folder() -> bool:
    context = FlowRunContext.get()
    is_on_a_worker = bool(context and context.flow_run and context.flow_run.work_pool_name)
    return is_on_a_worker and Path.cwd().is_relative_to(Path(tempfile.gettempdir()).resolve())


def recipe_of(parameters: Parameters, blocks: Blocks = storage_options) -> Recipe:
    return Recipe(**fields_of(parameters, blocks))


def sweep_of(parameters: Parameters, blocks: Blocks = storage_options) -> SweepRequest:
    fields = fields_of(parameters, blocks)
    glob, latest, min_age, keep = (fields.pop(name, None) for name in ("glob", "latest", "min_age", "keep"))
    # An emptied field must not let through what the default would stop.
    return sweep_request(Recipe(**{"require_finite": True} | fields), glob, latest, min_age, keep)


def audit_of(parameters: Parameters, blocks: Blocks = storage_options) -> Recipe:
    fields = fields_of(parameters, blocks)
    return Recipe(source=fields.pop("prefix", None), **fields)


def short_name(parameter: str) -> str:
    """The end of a URL among the current run's parameters, to name the run by."""
    url = public_url(str(flow_run.parameters.get(parameter) or "").strip() or "nothing").rstrip("/")
    folder, name = posixpath.split(url.rpartition("://")[2])
    return printable(posixpath.join(posixpath.basename(folder), name))[-60:]
