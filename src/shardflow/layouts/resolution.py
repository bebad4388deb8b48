"""A layout's file and a family's exceptions to it, worked out for one model in one form."""

import functools
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import Template
from typing import Any

from pydantic import ValidationError

from shardflow.errors import RequestError
from shardflow.index.dtypes import DTYPES
from shardflow.layouts.table import Constant, Form
from shardflow.models.built_in import tensors_of
from shardflow.models.expressions import Variables, evaluate
from shardflow.models.family import Key, Tensor, in_layer
from shardflow.models.model import Model
from shardflow.models.table_files import Buffer, Section, lineage, read_table
from shardflow.wording import field_faults

_TABLES = Path(__file__).parent / "tables"
_DEEPEST_NAME = 8
_LONGEST_NAME = 1000
_Written = dict[str, Any]


class LayoutFile(Section):
    like: str | None = None
    """The layout that it starts from, with each family's exceptions to that."""


@dataclass
class Resolved:
    """As in `Section`."""

    keys: list[Key] = field(default_factory=list)
    ruled_out: list[str] = field(default_factory=list)
    """The keys that only other models of the family have."""
    constants: list[Constant] = field(default_factory=list)
    spellings: dict[str, tuple[str, ...]] = field(default_factory=dict)
    tie: str = "both"
    drafts: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    refusals_as_source: list[str] = field(default_factory=list)


@functools.cache
def layout_file(name: str) -> LayoutFile:
    return LayoutFile.model_validate(read_table(_TABLES / f"{name}.yaml"))


def resolve(name: str, file: LayoutFile, model: Model, form: Form) -> Resolved:
    options: dict[str, str | None] = defaultdict(lambda: None, form.options)
    variables = model.variables | {"tp": form.tp, "pp": form.pp, "ep": form.ep, "chunked": form.chunked}
    variables |= {"option": options}
    try:
        sections = list(_active(_sections(name, file, model.family), variables))
        return _combined(sections, model, form, variables)
    except ValueError as error:
        raise RequestError(f"the table of {name} is not valid for this model", [str(error)]) from None


def _sections(name: str, file: LayoutFile, family: str) -> Iterator[Section]:
    """From the most general on."""
    if file.like:
        yield from _sections(file.like, layout_file(file.like), family)
    yield file
    yield from (each.layouts[name] for each in lineage(family) if name in each.layouts)


def _active(sections: Iterable[Section], variables: Variables) -> Iterator[Section]:
    for section in sections:
        if evaluate(section.when, variables):
            yield section
            yield from _active(section.cases, variables)


def _combined(sections: Sequence[Section], model: Model, form: Form, variables: Variables) -> Resolved:
    resolved, tensors = Resolved(), tensors_of(model)
    names = {name: text for section in sections for name, text in section.names.items()}
    resolved.spellings = {name: texts for name, texts in names.items() if isinstance(texts, tuple)}
    names |= {name: form.options.get(name, texts[0]) for name, texts in resolved.spellings.items()}
    spell = functools.partial(_spelt, {**variables, **names})

    written: dict[str, _Written] = {}
    buffers: dict[str, Buffer | None] = {}
    has_biases = True
    for section in sections:
        written = _overruled(written, {spell(key): entry for key, entry in section.keys.items()})
        buffers |= {spell(key): buffer for key, buffer in section.buffers.items()}
        has_biases = has_biases if section.biases is None else section.biases
        resolved.tie = section.tie or resolved.tie
        resolved.drafts += map(spell, section.drafts)
        resolved.flags += map(spell, section.flags)
        resolved.warnings += [spell(section.warn)] if section.warn else []
        resolved.refusals += [spell(section.refuse)] if section.refuse else []
        resolved.refusals_as_source += [spell(section.refuse)] if section.refuse_as_source else []

    for name, fields in _with_biases(written, has_biases):
        if not all(part in tensors for part in fields["holds"]):
            continue
        if parts := _if_all_there([tensors[part] for part in fields["holds"]]):
            fields |= {"stage": spell(str(fields["stage"]))} if fields.get("stage") else {}
            resolved.keys.append(_key(name, fields, parts, model, variables))
        else:
            resolved.ruled_out.append(name)
    constants = (each for item in buffers.items() for each in _constants(*item, tensors, variables))
    resolved.constants = sorted(constants, key=lambda each: each.layer)
    return resolved


def _spelt(names: Mapping[str, object], text: str) -> str:
    """A name's text may have names in it."""
    for _ in range(_DEEPEST_NAME):
        if "$" not in text or len(text) > _LONGEST_NAME:
            break
        try:
            text = Template(text).substitute(names)
        except KeyError as error:
            raise ValueError(f"{text}: there is no name ${error.args[0]}") from None
    if "$" in text:
        raise ValueError(f"{text[:80]}: its names lead to no end")
    return text


def as_fields(entry: str | Mapping[str, Any]) -> _Written:
    fields: _Written = {"holds": entry} if isinstance(entry, str) else dict(entry)
    holds = fields.get("holds") or ""
    return fields | {"holds": [*map(str, holds)] if isinstance(holds, list) else str(holds).split()}


def _overruled(
    earlier: dict[str, _Written], later: Mapping[str, str | _Written | None]
) -> dict[str, _Written]:
    own = {name: as_fields(entry) for name, entry in later.items() if entry is not None}
    taken = {part for fields in own.values() for part in fields["holds"]}
    kept = (item for item in earlier.items() if item[0] not in later and taken.isdisjoint(item[1]["holds"]))
    return dict(kept) | own


def _with_biases(written: dict[str, _Written], has_biases: bool) -> Iterator[tuple[str, _Written]]:
    """A bias that is added after the ranks' sum is never split."""
    stated = {part for fields in written.values() for part in fields["holds"]}
    for name, fields in written.items():
        weight = {field: value for field, value in fields.items() if field != "bias"}
        yield name, weight
        biases = [f"{part}.bias" for part in fields["holds"]]
        is_wanted = has_biases and evaluate(fields.get("bias", True), {}) and stated.isdisjoint(biases)
        if name.endswith(".weight") and is_wanted:
            by_rows = str(fields.get("split")) in ("0", "None")
            traits = weight if by_rows else {f: v for f, v in weight.items() if f in ("stage", "ep")}
            yield f"{name.removesuffix('weight')}bias", traits | {"holds": biases, "transposed": False}


def _if_all_there(parts: list[Tensor | None]) -> list[Tensor]:
    return [] if None in parts else list(filter(None, parts))


def _key(name: str, fields: _Written, parts: list[Tensor], model: Model, variables: Variables) -> Key:
    """Outside the layers, the final norm and the head lie on the last stage, and all else on the first."""
    first = parts[0]
    stage = (
        None if first.name.startswith("layers.") else "last" if first.name in ("norm", "head") else "first"
    )
    own: _Written = {"name": name, "layers": first.layers, "experts": first.experts}
    own["holds"] = [part.name for part in parts]
    if own["holds"] == ["head"] and model.tied:
        own |= {"holds": ["embedding"], "tied": True}
    if any((part.layers, part.experts) != (first.layers, first.experts) for part in parts):
        raise ValueError(f"{name}: its tensors are not in the same layers")
    try:
        return Key.model_validate({"stage": stage} | fields | own, context=variables)
    except ValidationError as error:
        raise ValueError(f"{name}: {'; '.join(field_faults(error.errors(), Key.model_fields))}") from None


def _constants(
    name: str, buffer: Buffer | None, tensors: Mapping[str, Tensor | None], variables: Variables
) -> Iterator[Constant]:
    if buffer is None or (beside := tensors.get(buffer.beside)) is None:
        return
    shape = () if buffer.length is None else (evaluate(buffer.length, variables),)
    data = struct.pack("<f", buffer.value) * (shape[0] if shape else 1)
    for layer in beside.layers:
        yield Constant(in_layer(name, layer), DTYPES["float32"], shape, data, buffer.meaning, layer)
