"""What a family's file makes of a config: the model's sizes, and from those its canonical tensors."""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, Field, create_model

from shardflow.errors import RequestError
from shardflow.models.configs import (
    HF_FAMILIES,
    Config,
    Flag,
    Layers,
    Positive,
    Size,
    has_other_head,
    validated,
)
from shardflow.models.expressions import Variables, evaluate
from shardflow.models.family import Tensor
from shardflow.models.model import MAX_EXPERTS, MAX_LAYERS, Model
from shardflow.models.table_files import WrittenTensor, built_in_families, family_file, inherited

_KINDS: dict[str, Any] = {
    "size": Size,
    "size or null": Size | None,
    "layers": Layers,
    "count": Annotated[int, Field(strict=True, ge=0, lt=1 << 40)] | None,
    "number": Positive,
    "flag": Flag,
    "text": str | None,
    "numbers": list[int] | None,
    "texts": list[str] | None,
}
_COMMON_SIZES = {field.name for field in dataclasses.fields(Model)}
_NUMBERS = re.compile(r"^layers\.\{i\}\.|\.\{[ie]\}")


def hf_model(config: Config, url: str) -> Model | None:
    """None outside the families whose table always applies."""
    return built_in_model(config, url) if config["model_type"] in HF_FAMILIES else None


def built_in_model(config: Config, url: str) -> Model | None:
    """None where no file is for the config's type and class."""
    family = config["model_type"]
    file = family_file(family)
    if not (file.proven and inherited(family, "config")):
        return None
    if file.model_class and config.get("architectures") not in (None, [], [file.model_class]):
        return None
    try:
        sizes = _sizes(family, _fields(family, config, url))
    except ValueError as error:
        raise RequestError(f"{url} does not describe a model", [str(error)]) from None
    if "experts" in sizes and not (
        sizes["expert_ffn"] and 0 < sizes["experts"] * sizes["layers"] <= MAX_EXPERTS
    ):
        problem = f"expected the width of an expert and their number, up to {MAX_EXPERTS:,} over all layers"
        raise RequestError(f"{url} does not describe a model", [problem])
    return Model(
        family,
        has_head=not sizes["tied"] and bool(file.model_class or not has_other_head(config)),
        sizes={name: value for name, value in sizes.items() if name not in _COMMON_SIZES},
        **{name: value for name, value in sizes.items() if name in _COMMON_SIZES},
    )


@functools.cache
def _schema(family: str) -> type[BaseModel]:
    fields: dict[str, Any] = {
        name: (_KINDS[entry], ...) if isinstance(entry, str) else (_KINDS[entry[0]], entry[1])
        for name, entry in inherited(family, "config").items()
    }
    return create_model(family, **fields)


def _fields(family: str, config: Config, url: str) -> dict[str, Any]:
    """The text model's fields count as the config's own, since older configs have them at the top."""
    inner = {name: part for name, part in config.items() if isinstance(part, dict)}
    flat = {**config, **inner.get("text_config", {})}
    flat |= {name: config[name] for name in ("architectures", "tie_word_embeddings") if name in config}
    flat |= {f"{name}.{field}": value for name, part in inner.items() for field, value in part.items()}
    fields: dict[str, Any] = defaultdict(dict)
    for path, value in validated(_schema(family), flat, url):
        outer, _, name = path.rpartition(".")
        (fields[outer] if outer else fields)[name] = value
    return fields


def _sizes(family: str, fields: Variables) -> dict[str, Any]:
    """A flag that is null is off."""
    sizes: dict[str, Any] = {}
    for name, expression in inherited(family, "sizes").items():
        value = evaluate(expression, {**fields, **sizes})
        sizes[name] = False if value is None else value
    for name, condition in inherited(family, "layer_sets").items():
        sizes[name] = _layers_where(condition, sizes["layers"], {**fields, **sizes})
    return sizes


def _layers_where(condition: object, layers: int, variables: Variables) -> tuple[int, ...]:
    if layers > MAX_LAYERS:
        raise ValueError(f"it has more than {MAX_LAYERS:,} layers")
    if not re.search(r"\bi\b", str(condition)):
        return tuple(range(layers if evaluate(condition, variables) else 0))
    return tuple(i for i in range(layers) if evaluate(condition, {**variables, "i": i}))


def short_name(name: str) -> str:
    """What a file calls a tensor in `holds`: `experts.up` for `layers.{i}.experts.{e}.up`."""
    return _NUMBERS.sub("", name)


def every_short_name() -> set[str]:
    names = {short_name(name) for family in built_in_families() for name in inherited(family, "tensors")}
    return names | {f"{name}.bias" for name in names}


@functools.lru_cache(16)
def tensors_of(model: Model) -> Mapping[str, Tensor | None]:
    """By short name. None for a tensor that only other models of its family have."""
    try:
        return {short_name(name): tensor for name, tensor in _tensors(model)}
    except (ValueError, TypeError) as error:
        raise RequestError(f"no {model.family} model has these sizes", [str(error)]) from None


def _tensors(model: Model) -> Iterator[tuple[str, Tensor | None]]:
    variables, axes = model.variables, inherited(model.family, "axes")
    layers_where = functools.cache(lambda when, layers: _layers_where(when, layers, variables))
    for name, entry in inherited(model.family, "tensors").items():
        written = entry if isinstance(entry, WrittenTensor) else WrittenTensor(shape=entry)
        is_numbered = "{i}" in name
        layers = layers_where(written.when, evaluate(written.count, variables) if is_numbered else 1)
        tensor = None
        if layers:
            fields = {
                "name": name,
                "layers": layers if is_numbered else (),
                "experts": model.experts if "{e}" in name else 0,
                "shape": [axes.get(str(axis), axis) for axis in written.shape],
            }
            tensor = Tensor.model_validate(fields, context=variables)
        yield name, tensor
        if written.bias is not None:
            bias = tensor and tensor.model_copy(update={"name": f"{name}.bias", "shape": tensor.shape[:1]})
            yield f"{name}.bias", bias if evaluate(written.bias, variables) else None
