"""The flows' parameters as the run form shows them. They are checked by the recipe, not by these types."""

import functools
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, TypeVar, get_args

from pydantic import Field, WithJsonSchema
from pydantic_core import MISSING

from shardflow.errors import RequestError
from shardflow.layouts import LAYOUTS
from shardflow.schema.options import set_parameters
from shardflow.schema.recipe import OPTIONS, Recipe, options_of

R = TypeVar("R")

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
_FORM_ORDER = """
    source dest a b prefix tp layout dtype model latest keep dry_run overwrite atol rtol glob min_age
    source_credentials dest_credentials a_credentials b_credentials credentials
    format name require_finite companion pp ep layout_option layout_file max_file_size
    training_state global_batch_size min_lr
    adapter quantize dequantize keep_dtype average_with average_weights
    source_layout source_layout_file source_tp replicas select drop rename split replicate default_remap
    dp_shard dp_replicate cp world_size device memory cluster staging verify
""".split()  # noqa: SIM905
"""The everyday fields; then the output, new values, the source and its keys, DCP's mesh, and running."""
BLOCKS = {
    "source_credentials": "source_option",
    "dest_credentials": "dest_option",
    "a_credentials": "source_option",
    "b_credentials": "dest_option",
    "credentials": "source_option",
}
"""The option that each block's contents become."""
_ENTRIES = {
    "GLOB": "a pattern such as *.bias",
    "URL": "a path or a URL",
    "REGEX=NEW": "a regular expression and its replacement, such as ^encoder=model",
    "GLOB:DIM": "a pattern and a dimension, such as *.up.weight:0",
    "W,W,...": "a number, or several with commas",
}
"""What a row of a list holds, by the option's word for its value."""
_SWITCHED_ON = "On by default, even where a schedule's dialog shows it as off."
"""That dialog shows no defaults, and saves only the fields that were touched."""


def field(name: str, title: str, description: str, control: Any = _TEXT, default: Any = None) -> Parameter:
    if default is True:
        description = f"{description} {_SWITCHED_ON}"
    # Prefect overwrites a field's own title with the parameter's name.
    label = Field(description=description, json_schema_extra={"title": title})
    kind: Any = _PYTHON_TYPES[control["type"]]
    annotation = Annotated[kind, WithJsonSchema(control), label]
    return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=annotation)


def required_url(name: str, title: str, description: str) -> Parameter:
    return field(name, title, f"{description} {_URL}", default=Parameter.empty)


def option_field(name: str, default: Any = None) -> Parameter:
    """`default` is for a flow that has another than the option's own."""
    option, schema = OPTIONS[name], _SCHEMAS[name]
    if option.metavar == "SIZE":
        return field(name, option.title, option.help, _TEXT, option.default_text or option.default)
    if option.repeats:
        entry = _ENTRIES.get(option.metavar, option.metavar)
        return field(name, option.title, f"{option.help} Each line is {entry}.", _LIST)
    control = {"type": schema["type"]}
    if choices := _CHOICES[name]:
        control["enum"] = [UNSET[name], *choices] if name in UNSET else choices
    if schema.get("minimum", -1) >= 0:  # a negative one is a special value, not a bound to step to
        control["minimum"] = schema["minimum"]
    unset = UNSET.get(name, "empty")
    meaning = f" Default ({unset}): {option.default_text}." if option.default_text not in ("", unset) else ""
    default = UNSET.get(name, option.default) if default is None else default
    return field(name, option.title, option.help + meaning, control, default)


CONVERSION_FIELDS = (
    field("source_credentials", "Source credentials", BLOCK),
    field("dest_credentials", "Destination credentials", BLOCK),
    field("layout_file", "Layout file", f"Your own layout, in place of one from the list. {_URL}"),
    field("source_layout_file", "Source layout file", f"Your own layout, which the source is in. {_URL}"),
)


class _LenientSignature(Signature):
    """Prefect binds a run's parameters before the run begins, where a missing one would be a crash."""

    bind = Signature.bind_partial


def _require_filled(fields: Iterable[Parameter], arguments: Mapping[str, Any]) -> None:
    empty = [
        get_args(each.annotation)[-1].json_schema_extra["title"]
        for each in fields
        if each.default is each.empty and _is_blank(arguments.get(each.name))
    ]
    if empty:
        raise RequestError(f"{' and '.join(empty)} must be filled in")


def _is_blank(value: object) -> bool:
    return value is None or not str(value).strip()


def with_options(*own: Parameter) -> Callable[[Callable[[dict[str, Any]], R]], Callable[..., R]]:
    """Gives a flow's function the signature from which Prefect makes its form: its own fields, and each
    option that names the flow. The function receives them all in one dict."""

    def decorate(body: Callable[[dict[str, Any]], R]) -> Callable[..., R]:
        @functools.wraps(body)
        def call(*arguments: Any, **keywords: Any) -> R:
            bound = signature(call).bind(*arguments, **keywords)
            bound.apply_defaults()
            _require_filled(own, bound.arguments)
            return body(bound.arguments)

        options = [option_field(name) for name in options_of(body.__name__) if name not in STORAGE_OPTIONS]
        set_parameters(call, [*options, *own], _RELEASED_ORDER)
        vars(call)["__signature__"] = _LenientSignature(list(signature(call).parameters.values()))
        return call

    return decorate


def signature_for_the_schema(usual: Signature) -> Signature:
    """With each field's place on the form. A default of None is left out: the UI would send it as null,
    which an enforced schema allows only where there is no default."""
    order = [name for name in _FORM_ORDER if name in usual.parameters]
    order += [name for name in usual.parameters if name not in order]

    def placed(parameter: Parameter) -> Parameter:
        default = MISSING if parameter.default is None else parameter.default
        place: dict[str, Any] = {"position": order.index(parameter.name)}
        return parameter.replace(default=Field(default, json_schema_extra=place))

    return Signature(list(map(placed, usual.parameters.values())))


def flag_labels(properties: Mapping[str, Any]) -> dict[str, str]:
    """What the form with this schema has in place of each flag."""
    labels = {"--json": "the report"}
    for name, shown in properties.items():
        flag, label = BLOCKS.get(name, name).replace("_", "-"), f'"{shown["title"]}"'
        labels[f"--{flag}"] = label
        if shown["type"] == "boolean":
            negation = name in OPTIONS and OPTIONS[name].negation
            labels[f"--{negation or f'no-{flag}'}"] = f"switching off {label}"
    return labels
