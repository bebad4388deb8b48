"""The flows' parameters as the run form shows them. They are checked by the recipe, not by these types."""

import functools
from collections.abc import Callable
from inspect import Parameter, signature
from typing import Annotated, Any, TypeVar

from pydantic import Field, WithJsonSchema

from shardflow.layouts import LAYOUTS
from shardflow.schema.options import set_parameters
from shardflow.schema.recipe import OPTIONS, Recipe, options_of

R = TypeVar("R")

FLOW_SETTINGS: dict[str, Any] = {"persist_result": False, "validate_parameters": False}

# Each is one plain control, where a union with None would be a row of tabs.
_TEXT: dict[str, Any] = {"type": "string"}
_LIST = {"type": "array", "items": _TEXT}
COUNT = {"type": "integer", "minimum": 1}
NUMBER = {"type": "number", "minimum": 0}
_PYTHON_TYPES = {
    "string": str | int | None,
    "boolean": bool,
    "integer": int | None,
    "number": float | str | None,
    "array": dict[str, str] | list[str] | str | None,
}

_SCHEMAS = {name: s.get("anyOf", [s])[0] for name, s in Recipe.model_json_schema()["properties"].items()}
_CHOICES = {name: schema.get("enum") for name, schema in _SCHEMAS.items()}
_CHOICES |= {"layout": [*LAYOUTS], "source_layout": [*LAYOUTS], "device": ["auto", "cpu", "cuda"]}
UNSET = {name: "auto" for name, option in OPTIONS.items() if _CHOICES[name] and option.default is None}
"""A list of choices cannot be left empty, so this entry stands for None."""
UNSET |= {"dtype": "keep", "quantize": "no"}
TEXT_OPTIONS = [name for name in OPTIONS if _SCHEMAS[name]["type"] == "string" and not _CHOICES[name]]

STORAGE_OPTIONS = {"source_option", "dest_option"}
"""Never parameters, because Prefect stores those in clear. The names of blocks take their place."""
_URL = "A path on the worker, or a URL such as s3://bucket/key."
BLOCK = (
    "The name of a Prefect block: secret/NAME, aws-credentials/NAME or minio-credentials/NAME. "
    "Never the secret itself. Empty uses the worker's environment."
)
_RELEASED_ORDER = """
    source dest a b prefix atol rtol tp layout latest glob min_age format model name dtype source_credentials
    dest_credentials a_credentials b_credentials credentials dry_run overwrite require_finite companion
    dp_shard dp_replicate cp world_size keep_dtype select drop rename default_remap source_layout source_tp
    layout_option split replicate replicas max_file_size device memory staging pp layout_file
    source_layout_file cluster
""".split()  # noqa: SIM905
"""Callers may give parameters by position."""


def field(name: str, title: str, description: str, control: Any = _TEXT, default: Any = None) -> Parameter:
    # Prefect overwrites a field's own title with the parameter's name.
    label = Field(description=description, json_schema_extra={"title": title})
    kind: Any = _PYTHON_TYPES[control["type"]]
    annotation = Annotated[kind, WithJsonSchema(control), label]
    return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=annotation)


def required_url(name: str, title: str, description: str) -> Parameter:
    return field(name, title, f"{description} {_URL}", default=Parameter.empty)


def option_field(name: str) -> Parameter:
    option, schema = OPTIONS[name], _SCHEMAS[name]
    if option.metavar == "SIZE":
        return field(name, option.title, option.help, _TEXT, option.default_text or option.default)
    if option.repeats:
        return field(name, option.title, f"{option.help} Each entry: {option.metavar}.", _LIST)
    control = {"type": schema["type"]}
    if choices := _CHOICES[name]:
        control["enum"] = [UNSET[name], *choices] if name in UNSET else choices
    if schema.get("minimum", -1) >= 0:  # a negative one is a special value, not a bound to step to
        control["minimum"] = schema["minimum"]
    unset = f" If {UNSET.get(name, 'empty')}: {option.default_text}." if option.default_text else ""
    return field(name, option.title, option.help + unset, control, UNSET.get(name, option.default))


CONVERSION_FIELDS = (
    field("source_credentials", "Source credentials", BLOCK),
    field("dest_credentials", "Destination credentials", BLOCK),
    field("layout_file", "Layout file", f"Your own layout, in place of one from the list. {_URL}"),
    field("source_layout_file", "Source layout file", f"Your own layout, which the source is in. {_URL}"),
)


def with_options(*own: Parameter) -> Callable[[Callable[[dict[str, Any]], R]], Callable[..., R]]:
    """Gives a flow's function the signature from which Prefect makes its form: its own fields, and each
    option that names the flow. The function receives them all in one dict."""

    def decorate(body: Callable[[dict[str, Any]], R]) -> Callable[..., R]:
        @functools.wraps(body)
        def call(*arguments: Any, **keywords: Any) -> R:
            bound = signature(call).bind(*arguments, **keywords)
            bound.apply_defaults()
            return body(bound.arguments)

        options = [option_field(name) for name in options_of(body.__name__) if name not in STORAGE_OPTIONS]
        set_parameters(call, [*options, *own], _RELEASED_ORDER)
        return call

    return decorate
