"""The table language: a family's canonical tensors, and the keys that hold them.

Built-in tables, those derived from transformers, and users' layout files all come down to these records. In
any name, `{i}` stands for each of an entry's `layers`, and `{e}` for each of its `experts`. The same name may
have several entries, so layers can differ from each other.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    model_serializer,
    model_validator,
)

from shardflow.models.expressions import evaluate
from shardflow.models.model import MAX_EXPERTS

_MOST = 16 * MAX_EXPERTS
"""Three matrices for each expert, in each of four lists, and room for the rest."""
Stage = Literal["first", "last", "every"]


def _worked_out(value: object, info: ValidationInfo) -> object:
    """In a file, a number may be an expression of a model's sizes. Those are the validation's context."""
    number = value if info.context is None else evaluate(value, info.context)
    if isinstance(number, bool):
        raise ValueError("expected a number")
    return number


_Number = Annotated[int, Field(ge=0, lt=1 << 40), BeforeValidator(_worked_out)]
_Count = Annotated[int, Field(gt=0, lt=1 << 40), BeforeValidator(_worked_out)]


class Data(BaseModel):
    """An unknown field is refused, because it could change where values lie."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_serializer(mode="wrap")
    def _without_defaults(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = type(self).model_fields
        return {
            name: value
            for name, value in serialise(self).items()
            if getattr(self, name) != fields[name].default
        }


class Numbered(Data):
    name: str
    layers: tuple[Annotated[int, Field(ge=0, lt=1 << 40)], ...] = ()
    experts: Annotated[int, Field(ge=0, le=MAX_EXPERTS)] = 0

    @property
    def size(self) -> int:
        """How many canonical tensors it names."""
        return (len(self.layers) or 1) * (self.experts or 1)


class Units(Data):
    """An axis of heads or the like. No cut may fall inside one."""

    count: _Number
    width: _Number = 1
    noun: str = "heads"
    shared: bool = False
    """Several ranks may hold the same unit, under a key that repeats them."""


class Tensor(Numbered):
    """A canonical tensor: the largest piece that every key holds whole."""

    shape: tuple[_Number | Units, ...]


class RotaryRows(Data):
    """Rotary partners are adjacent rows. Canonically they are half a head apart."""

    head: _Count
    parts: _Count | None = None
    """If only the first parts have that order."""


class Pad(Data):
    """Zeros after the end of the split axis. By default just enough of them to make the split even."""

    multiple: _Count = 1
    per_rank: Literal["always", "never", "if uneven"] = "always"
    """Whether each rank's share is such a multiple, or only the whole."""
    trained: bool = False
    """The consumer trains these rows like any other, so a source's need not be zero."""


class Key(Numbered):
    """A number that its tensors have and its name lacks becomes a leading axis: layers, and then experts."""

    holds: Annotated[tuple[str, ...], Field(min_length=1)]
    """Canonical tensors, which lie side by side along `split`, or without one along `along`."""
    along: _Number = 0
    stacked: bool = False
    """They lie on a leading axis of their own instead."""
    transposed: bool = False
    rotary: RotaryRows | None = None

    split: _Number | None = None
    """The canonical axis of which each tensor-parallel rank has an equal share, part by part."""
    repeat: bool = False
    """With more ranks than shared units, neighbouring ranks hold the same one."""
    pad: Pad | None = None
    groups: _Count | None = None
    """The parts take turns so many times, and that fused whole is cut into equal shares."""
    uneven: bool = False
    """The fused whole is cut as by `torch.chunk`."""

    ep: bool = False
    """Under expert parallelism each rank has an equal run of the experts."""
    stage: Stage | None = None
    """The pipeline stage that holds it, if not that of its layer."""

    tied: bool = False
    """Another key has the same values, so this one may be left out."""
    optional: bool = False

    @property
    def size(self) -> int:
        return super().size * len(self.holds)

    @property
    def stacks_layers(self) -> bool:
        return bool(self.layers) and "{i}" not in self.name

    @property
    def stacks_experts(self) -> bool:
        return bool(self.experts) and "{e}" not in self.name

    @property
    def leading(self) -> list[int]:
        """The lengths of the axes on which it stacks its tensors."""
        axes = [
            (self.stacks_layers, len(self.layers)),
            (self.stacks_experts, self.experts),
            (self.stacked, len(self.holds)),
        ]
        return [length for is_stacked, length in axes if is_stacked]


class Family(Data):
    """A table that was derived from transformers."""

    model_class: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
    library: str
    """The version of transformers that it was derived from."""
    tensors: tuple[Tensor, ...]
    live: tuple[Key, ...]
    """As the model holds them in memory."""
    saved: tuple[Key, ...]
    """As `save_pretrained` writes them."""
    read: tuple[Key, ...] = ()
    """The source's keys that are neither, and that `from_pretrained` takes too."""
    not_loaded: tuple[str, ...] = ()
    """The source's keys that `from_pretrained` passes over by design."""
    not_saved: tuple[str, ...] = ()
    """The live keys that `save_pretrained` leaves out by design."""
    no_tp: str = ""
    """Why it has no tensor-parallel ranks, if it has none."""

    @model_validator(mode="after")
    def _can_be_written_out(self) -> Self:
        entries = (*self.tensors, *self.live, *self.saved, *self.read)
        if sum(entry.size for entry in entries) > _MOST:
            raise ValueError("it has too many tensors")
        return self


def in_layer(name: str, layer: int | None) -> str:
    return name if layer is None else name.replace("{i}", str(layer))


def of_expert(name: str, expert: int | None) -> str:
    return name if expert is None else name.replace("{e}", str(expert))


def names_of(entry: Numbered) -> Iterator[str]:
    for layer in entry.layers or [None]:
        name = in_layer(entry.name, layer)
        yield from (of_expert(name, expert) for expert in range(entry.experts) or [None])
