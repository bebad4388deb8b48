"""From the keys as a table's sections write them to the records of the table language."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from shardflow.models.expressions import Variables, evaluate
from shardflow.models.family import Key, Tensor
from shardflow.wording import field_faults

Fields = dict[str, Any]
"""Of one written key. Its `holds` is a list of short names."""
USUAL_STAGES = {"embedding": "first", "tower": "first", "norm": "last", "head": "last"}


def as_fields(entry: str | Mapping[str, Any]) -> Fields:
    fields: Fields = {"holds": entry} if isinstance(entry, str) else dict(entry)
    holds = fields.get("holds") or ""
    return fields | {"holds": [*map(str, holds)] if isinstance(holds, list) else str(holds).split()}


def surviving(sections: Iterable[Mapping[str, str | Fields | None]]) -> dict[str, Fields]:
    """A key replaces those of earlier sections that have its name, or any of its tensors."""
    keys: dict[str, Fields] = {}
    for section in sections:
        own = {name: as_fields(entry) for name, entry in section.items() if entry is not None}
        taken = {part for fields in own.values() for part in fields["holds"]}
        keys = {
            name: old for name, old in keys.items() if name not in section and taken.isdisjoint(old["holds"])
        }
        keys |= own
    return keys


def with_biases(keys: Mapping[str, Fields], has_biases: bool) -> Iterator[tuple[str, Fields]]:
    """A bias is cut as its weight's rows are. One that is added after the ranks' sum is never cut."""
    stated = {part for fields in keys.values() for part in fields["holds"]}
    for name, fields in keys.items():
        weight = {field: value for field, value in fields.items() if field != "bias"}
        yield name, weight
        biases = [f"{part}.bias" for part in fields["holds"]]
        is_wanted = has_biases and evaluate(fields.get("bias", True), {}) and stated.isdisjoint(biases)
        if name.endswith(".weight") and is_wanted:
            by_rows = str(fields.get("split", fields.get("along"))) in ("0", "None")
            traits = weight if by_rows else {f: v for f, v in weight.items() if f in ("stage", "ep", "when")}
            yield f"{name.removesuffix('weight')}bias", traits | {"holds": biases, "transposed": False}


def as_key(
    name: str, fields: Fields, parts: list[Tensor], stages: Mapping[str, str], variables: Variables
) -> Key | None:
    """None where it is in no layer. Raises ValueError."""
    first, stated = parts[0], {field: value for field, value in fields.items() if field != "when"}
    if any((part.layers, part.experts) != (first.layers, first.experts) for part in parts):
        raise ValueError(f"{name}: its tensors are not in the same layers")
    layers = [i for i in first.layers or [0] if evaluate(fields.get("when", True), {**variables, "i": i})]
    if not layers:
        return None
    stage = None if first.name.startswith("layers.") else stages.get(first.name, stages["tower"])
    own: Fields = {"name": name, "layers": layers if first.layers else (), "experts": first.experts}
    own["holds"] = [part.name for part in parts]
    if own["holds"] == ["head"] and variables["tied"]:
        own |= {"holds": ["embedding"], "tied": True}
    if taken := sorted(stated.keys() & {"name", "layers", "experts", "tied", "optional"}):
        raise ValueError(f"{name}: {taken[0]} follows from the model, and cannot be given")
    try:
        return Key.model_validate({"stage": stage} | stated | own, context=variables)
    except ValidationError as error:
        raise ValueError(f"{name}: {'; '.join(field_faults(error.errors(), Key.model_fields))}") from None
