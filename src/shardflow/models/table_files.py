"""The files in which tables are written: one for each family, and one for each layout."""

# ruff: noqa: RUF012  pydantic copies a default for each record

import functools
from pathlib import Path
from typing import Any, Literal

import yaml

from shardflow.models.family import Data, Stage

_FAMILIES = Path(__file__).parent / "families"
Expression = bool | int | str


class Buffer(Data):
    """float32 values that are the same in every model, and that the consumer insists on."""

    value: float | str
    meaning: str
    beside: str
    """A canonical tensor. The buffer is in each layer that has it, or outside the layers if that is."""
    length: Expression | None = None
    """Without one it is a scalar."""
    is_read: bool = True
    """If the consumer never reads it, a source's may hold anything."""


class Section(Data):
    """Says which keys hold which tensors. A later section overrules an earlier one."""

    when: Expression = True
    names: dict[str, str | tuple[str, ...]] = {}
    """For `$name` in a key. Of several spellings a source may have any, and the first is written."""
    keys: dict[str, str | dict[str, Any] | None] = {}
    """Each has the fields of a `Key`, or only what it holds. It replaces the earlier keys that have its name
    or any of its tensors. A key that ends in `.weight` brings its `.bias`, unless it says `bias: false`.
    With a `when`, it is only in the layers `i` for which that holds."""
    biases: bool | None = None
    """False where no key brings one."""
    buffers: dict[str, Buffer | None] = {}
    stages: dict[Literal["embedding", "tower", "norm", "head"], Stage] = {}
    """Where the tensors outside the layers lie: `tower` is all but those three. A key may say otherwise."""
    tie: Literal["embedding", "head", "both"] | None = None
    """Under which name a tied embedding is written."""
    drafts: tuple[str, ...] = ()
    """Globs of a source's keys for multi-token prediction, which no table holds."""
    config: dict[str, Expression | None] = {}
    """The fields of config.json that the consumer needs set, or with null removed. `text_config.` before one
    is for a config that has that part."""
    flags: tuple[str, ...] = ()
    """What the consumer must be started with."""
    warn: str = ""
    refuse: str = ""
    """Why the consumer would not run such a model rightly."""
    refuse_as_source: bool = False
    """The consumer cannot have made one either."""
    doubt: str = ""
    """Why a source in this form is read only on the word of a manifest, or of --source-layout."""
    cases: tuple["Section", ...] = ()


class WrittenTensor(Data):
    shape: tuple[Expression, ...]
    """Sizes, or names of `axes`. Weights are [out, in], and rotary rows are half-split."""
    when: Expression = True
    """It may ask for `i`, the layer's number."""
    bias: Expression | None = None
    """Whether it has one, as long as its first axis."""
    count: Expression = "layers"
    """How many numbers `{i}` stands for."""


class FamilyFile(Data):
    like: tuple[str, ...] = ()
    """The files that it starts from. It replaces their entries by name, and null removes one."""
    model_class: str | None = None
    """The only class of transformers that the table is for, if there is such a limit."""
    config: dict[str, str | tuple[str, Any] | None] = {}
    """The fields that are read from config.json: each with its kind, and transformers' default if any."""
    sizes: dict[str, Expression] = {}
    """From those fields, and from the sizes before it."""
    layer_sets: dict[str, Expression] = {}
    """The layers `i` for which a condition holds."""
    axes: dict[str, dict[str, Expression]] = {}
    """The fields of `Units`."""
    tensors: dict[str, WrittenTensor | tuple[Expression, ...] | None] = {}
    layouts: dict[str, Section] = {}
    """Where the family differs from a layout's own file."""
    proven: tuple[str, ...] = ()
    """The layouts that hold it. This is never inherited, and a file without any is only a part of others."""


def read_table(path: Path) -> Any:
    return yaml.load(path.read_bytes(), yaml.CSafeLoader)


@functools.cache
def _paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FAMILIES.glob("*.yaml"))}


@functools.cache
def family_file(name: str) -> FamilyFile:
    """Empty for a name that has none."""
    return FamilyFile.model_validate(read_table(_paths()[name]) if name in _paths() else {})


def lineage(name: str) -> list[FamilyFile]:
    """The files that make up a family, with its own last."""

    def names(own: str) -> list[str]:
        return [*(each for parent in family_file(own).like for each in names(parent)), own]

    return list(map(family_file, dict.fromkeys(names(name))))


def inherited(name: str, part: Literal["config", "sizes", "layer_sets", "axes", "tensors"]) -> dict[str, Any]:
    entries = {key: entry for file in lineage(name) for key, entry in getattr(file, part).items()}
    return {key: entry for key, entry in entries.items() if entry is not None}


def built_in_families() -> list[str]:
    return [name for name in _paths() if family_file(name).proven]
