"""A checkpoint as an index: name → dtype, shape, and where the bytes lie."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from shardflow.index.boxes import Box, Shape
from shardflow.index.stored import Stored
from shardflow.index.tensors import OnDisk, Tensor

Path = tuple[str, ...]
"""An entry's keys through nested containers."""


class ListIndex(str):
    """A step of a path that goes into a list, which DCP tells from a key."""


class CopyName(str):
    """A last step of a path, for another rank's copy of an entry. Key rules go by the original's name."""

    original: str

    @classmethod
    def of(cls, original: str, name: str) -> CopyName:
        """`name` is the original's, with a mark after it."""
        step = cls(name)
        step.original = original
        return step


@dataclass(frozen=True, slots=True)
class Value:
    """An entry that holds no tensor. Only plain numbers and strings keep their content."""

    kind: str
    content: bool | int | float | str | None = None
    unfold: Callable[[], Index] | None = field(default=None, compare=False)
    """What is inside, by relative path. Nothing is read or walked until this is called."""
    stored: Stored | None = None
    """Its bytes, where they are an item of their own, as in DCP."""
    fields: Callable[[], Index] | None = field(default=None, compare=False)
    """The attributes of a namespace, such as a trainer's arguments, or the lengths in a torch.Size."""
    literal: Callable[[], object] | None = field(default=None, compare=False)
    """A container as Python's own. It raises ValueError, with what is not plain, if anything is not."""

    @property
    def plain(self) -> bool:
        return self.content is not None or self.kind == "NoneType"


@dataclass(frozen=True, slots=True)
class Unreadable:
    """An entry that holds weights in a form that we cannot carry. It must be dropped by name."""

    reason: str


@dataclass(frozen=True, slots=True)
class UnreadableShard(Unreadable):
    """Of a DTensor or a ShardedTensor, so its file is one rank's."""


NO_SHARD = UnreadableShard("a ShardedTensor of which this rank holds nothing")


@dataclass(frozen=True, slots=True)
class Shard:
    """What one rank saved of a DTensor or a ShardedTensor."""

    stored: Stored
    shape: Shape
    """Of the whole tensor."""
    box: Box | None
    """None on a rank outside its mesh."""
    world: int
    """The job had at least so many ranks."""


DIFFERS_BY_RANK = Value("value that differs between ranks")

Entry = OnDisk | Shard | Value | Unreadable
Index = dict[Path, Entry]
Rank = dict[str, Tensor]
"""One rank's tensors by key."""


def unfolded(index: Index) -> Iterator[tuple[Path, Entry]]:
    """With every container opened to its innermost entries."""
    for path, entry in index.items():
        if isinstance(entry, Value) and entry.unfold is not None:
            yield from unfolded({(*path, *inner): found for inner, found in entry.unfold().items()})
        else:
            yield path, entry


def below(index: Index, *start: str) -> Index:
    """The entries whose paths start so, by the rest of their paths."""
    return {path[len(start) :]: entry for path, entry in index.items() if path[: len(start)] == start}


def inside(index: Index, *path: str) -> Index:
    """As `below`, but it opens the containers on the way."""
    for step in path:
        while isinstance(entry := index.get(()), Value) and entry.unfold is not None:
            index = entry.unfold()
        index = below(index, step)
    return index


def number_at(index: Index, *path: str) -> int | None:
    """A count, if that is what lies there."""
    content = entry.content if isinstance(entry := index.get(path), Value) else None
    return content if type(content) is int and content >= 0 else None


def agreed(copies: list[Index]) -> Index:
    """What several ranks saved of one entry that is no tensor."""
    return copies[0] if all(copy == copies[0] for copy in copies) else {(): DIFFERS_BY_RANK}
