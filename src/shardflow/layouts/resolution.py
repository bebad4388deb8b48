"""A layout's file and a family's exceptions to it, worked out for one model in one form."""

import functools
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

from shardflow.errors import RequestError
from shardflow.index.dtypes import DTYPES
from shardflow.layouts.table import Constant, Form
from shardflow.layouts.written_keys import USUAL_STAGES, Fields, as_key, surviving, with_biases
from shardflow.models.built_in import tensors_of
from shardflow.models.expressions import Variables, evaluate
from shardflow.models.family import Key, in_layer
from shardflow.models.model import MAX_EXPERTS, Model
from shardflow.models.table_files import Buffer, Section, lineage, read_table

_TABLES = Path(__file__).parent / "tables"
_DEEPEST_NAME = 8
_LONGEST_NAME = 1000
_Spelling = Callable[[str], str]
"""Fills in the `$names` of a text."""


class LayoutFile(Section):
    like: str | None = None
    """The layout that it starts from, with each family's exceptions to that."""


@dataclass(frozen=True)
class Resolved:
    """What all the sections that apply say together."""

    keys: Sequence[Key] = ()
    ruled_out: Sequence[str] = ()
    """The keys that only other models of the family have."""
    constants: Sequence[Constant] = ()
    unread: Sequence[str] = ()
    """The constants that a source may have with any value."""
    spellings: Sequence[tuple[str, tuple[str, ...]]] = ()
    """The names that have several."""
    tie: str = "both"
    drafts: Sequence[str] = ()
    config: Sequence[tuple[str, object]] = ()
    flags: Sequence[str] = ()
    warnings: Sequence[str] = ()
    refusals: Sequence[str] = ()
    refusals_as_source: Sequence[str] = ()
    doubts: Sequence[str] = ()


@functools.cache
def layout_file(name: str) -> LayoutFile:
    return LayoutFile.model_validate(read_table(_TABLES / f"{name}.yaml"))


def resolve(name: str, file: LayoutFile, model: Model, form: Form) -> Resolved:
    """A DCP is read without regard to the mesh that saved it, so its keys are those of one rank."""
    options: dict[str, str | None] = defaultdict(lambda: None, form.options)
    mesh = {axis: 1 if form.chunked else getattr(form, axis) for axis in ("tp", "pp", "ep")}
    variables = model.variables | mesh | {"chunked": form.chunked, "option": options}
    try:
        sections = list(_active(_sections(name, file, model.family), variables))
        return _combined(sections, model, form, variables)
    except ValueError as error:
        raise RequestError(f"the table of {name} is not valid", [str(error)]) from None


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
    names = {name: text for section in sections for name, text in section.names.items()}
    spellings = [(name, texts) for name, texts in names.items() if isinstance(texts, tuple)]
    names |= {name: form.options.get(name, texts[0]) for name, texts in spellings}
    spell = functools.partial(_spelt, {**variables, **names})

    keys, ruled_out = _keys(sections, spell, model, variables)
    written = {spell(name): buffer for section in sections for name, buffer in section.buffers.items()}
    taken = {key.name for key in keys}
    buffers = {name: buffer for name, buffer in written.items() if buffer and name not in taken}
    constants = (
        each for name, buffer in buffers.items() for each in _constants(name, buffer, model, variables)
    )
    return Resolved(
        keys,
        ruled_out,
        constants=sorted(constants, key=lambda each: each.layer),
        unread=[name for name, buffer in buffers.items() if not buffer.is_read],
        spellings=spellings,
        tie=next((section.tie for section in reversed(sections) if section.tie), "both"),
        drafts=[spell(glob) for section in sections for glob in section.drafts],
        config=[
            (name, evaluate(value, variables)) for each in sections for name, value in each.config.items()
        ],
        flags=[spell(flag) for section in sections for flag in section.flags],
        warnings=[spell(section.warn) for section in sections if section.warn],
        refusals=[spell(section.refuse) for section in sections if section.refuse],
        refusals_as_source=[spell(section.refuse) for section in sections if section.refuse_as_source],
        doubts=[spell(section.doubt) for section in sections if section.doubt],
    )


def _keys(
    sections: Sequence[Section], spell: _Spelling, model: Model, variables: Variables
) -> tuple[list[Key], list[str]]:
    """The model's, and the names of those that only other models of its family have."""
    written = surviving(_spelt_keys(section, spell) for section in sections)
    has_biases = next((each.biases for each in reversed(sections) if each.biases is not None), True)
    stages = USUAL_STAGES | {part: stage for section in sections for part, stage in section.stages.items()}
    tensors, keys, ruled_out = tensors_of(model), [], []
    for name, fields in with_biases(written, has_biases):
        if not all(part in tensors for part in fields["holds"]):
            continue
        parts = [tensor for part in fields["holds"] if (tensor := tensors[part])]
        if len(parts) == len(fields["holds"]) and (key := as_key(name, fields, parts, stages, variables)):
            keys.append(key)
        else:
            ruled_out.append(name)
    return keys, ruled_out


def _spelt_keys(section: Section, spell: _Spelling) -> dict[str, str | Fields | None]:
    names = Counter(map(spell, section.keys))
    if twice := [name for name, number in names.items() if number > 1]:
        raise ValueError(f"{twice[0]} is given twice")
    return dict(zip(names, section.keys.values(), strict=True))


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


def _constants(name: str, buffer: Buffer, model: Model, variables: Variables) -> Iterator[Constant]:
    if (beside := tensors_of(model).get(buffer.beside)) is None:
        return
    if bool(beside.layers) != ("{i}" in name):
        raise ValueError(f"{name}: it needs {{i}} if, and only if, it lies beside a tensor of the layers")
    value, length = evaluate(buffer.value, variables), evaluate(buffer.length, variables)
    is_a_number = isinstance(value, int | float) and abs(value) < 1e38
    if not is_a_number or not (length is None or (isinstance(length, int) and 0 < length < MAX_EXPERTS)):
        raise ValueError(f"{name}: expected a number as its value, and a length below {MAX_EXPERTS:,}")
    shape, data = () if length is None else (length,), struct.pack("<f", value) * (length or 1)
    for layer in beside.layers or [0]:
        yield Constant(in_layer(name, layer), DTYPES["float32"], shape, data, buffer.meaning, layer)
