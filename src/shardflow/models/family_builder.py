"""A family's table, from a model's live tensors and where its other keys hold pieces of them."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from shardflow.index.boxes import Box, Shape, whole
from shardflow.models.family import Key, Numbered, RotaryRows, Tensor, Units, of_expert
from shardflow.models.skeleton import UnknownModelError

_NUMBER = re.compile(r"(?<![^.])(?:0|[1-9][0-9]{0,8})(?![^.])")
Entry = TypeVar("Entry", bound=Numbered)


@dataclass(frozen=True, slots=True)
class Rotary:
    """In each head, rotary partners are adjacent rows on one side, and half a head apart on the other."""

    head: int
    adjacent_in_place: bool


@dataclass(frozen=True, slots=True)
class Piece:
    """A box of the tensor `key`, and the place that it has in another."""

    key: str
    box: Box
    place: Box
    transposed: bool
    """The last two axes are swapped."""
    rotary: Rotary | None = None

    def seen_from(self, other: str) -> "Piece":
        """As a box of the other tensor, with its place in this one."""
        rotary = self.rotary and Rotary(self.rotary.head, not self.rotary.adjacent_in_place)
        return Piece(other, self.place, self.box, self.transposed, rotary)


@dataclass(frozen=True)
class Cut:
    """How tensor parallelism cuts a live tensor."""

    dim: int
    halves: bool = False
    """Each half is cut by itself."""
    heads: int = 0
    repeat: bool = False


@dataclass(frozen=True)
class LiveTensor:
    shape: Shape
    cut: Cut | None = None
    ep: bool = False
    tied_to: str | None = None
    optional: bool = False


@dataclass(frozen=True)
class OtherKey:
    """A key on a disk. Its pieces are boxes of live tensors."""

    name: str
    shape: Shape
    pieces: Sequence[Piece]


@dataclass(frozen=True)
class _Division:
    """How a live tensor falls into canonical ones: by its leading axis, and then along one other."""

    experts: int
    axis: int
    parts: dict[str, tuple[int, int]]


class FamilyBuilder:
    def __init__(self, live: Mapping[str, LiveTensor], others: Iterable[OtherKey]) -> None:
        self._live = live
        pieces: dict[str, list[Piece]] = defaultdict(list)
        for piece in (piece for other in others for piece in other.pieces):
            pieces[self._original(piece.key)].append(piece)
        originals = (key for key, tensor in live.items() if tensor.tied_to is None)
        self._divisions = {key: _divide(key, live[key], pieces[key]) for key in originals}

    def tensors(self) -> list[Tensor]:
        found = []
        for key, division in self._divisions.items():
            tensor, stacked = self._live[key], bool(division.experts)
            for name, (start, stop) in division.parts.items():
                inner = enumerate(tensor.shape[stacked:])
                shape: list[int | Units] = [stop - start if axis == division.axis else n for axis, n in inner]
                if (cut := tensor.cut) and cut.heads:
                    shape[cut.dim - stacked] = _heads(key, cut, tensor.shape[cut.dim])
                found.append(Tensor(name=name, experts=division.experts, shape=tuple(shape)))
        return found

    def live_keys(self) -> list[Key]:
        """A tied tensor is the same parameter as its original, and so is cut as that is."""
        keys = []
        for name, tensor in self._live.items():
            original, division = self._live[self._original(name)], self._divisions[self._original(name)]
            cut = original.cut
            keys.append(
                Key(
                    name=name,
                    experts=division.experts,
                    holds=tuple(division.parts),
                    along=0 if cut else division.axis,
                    split=cut.dim - bool(division.experts) if cut else None,
                    repeat=cut is not None and cut.repeat,
                    uneven=cut is not None and not (cut.halves or cut.heads),
                    ep=original.ep,
                    tied=tensor.tied_to is not None,
                    optional=tensor.optional,
                )
            )
        return keys

    def other_keys(self, others: Iterable[OtherKey]) -> list[Key]:
        """The keys of single experts become one entry, where every expert has one."""
        keys: list[Key] = []
        by_pattern: dict[tuple[str, Key], dict[int, str]] = defaultdict(dict)
        for other in others:
            key, expert = self._other_key(other)
            if expert is None:
                keys.append(key.model_copy(update={"name": other.name}))
            else:
                by_pattern[_with_placeholder(other.name, expert, "{e}", -1), key][expert] = other.name
        for (pattern, key), names in by_pattern.items():
            if "{e}" in pattern and len(names) == key.experts:
                keys.append(key.model_copy(update={"name": pattern}))
                continue
            for expert, name in names.items():
                holds = tuple(of_expert(part, expert) for part in key.holds)
                keys.append(key.model_copy(update={"name": name, "holds": holds, "experts": 0}))
        return keys

    def _original(self, key: str) -> str:
        return self._live[key].tied_to or key

    def _other_key(self, other: OtherKey) -> tuple[Key, int | None]:
        """Without its name. And the expert, if it holds only one."""
        pieces = sorted(other.pieces, key=lambda piece: piece.place)
        first = pieces[0]
        experts, transposed = self._divisions[self._original(first.key)].experts, first.transposed
        is_stack = bool(experts) and len(first.place) == len(first.box)
        shape = other.shape[is_stack:][:: -1 if transposed else 1]
        holds, axes, end = [], set(), 0
        for piece in pieces:
            division = self._divisions[self._original(piece.key)]
            box, place = (
                piece.box[bool(division.experts) :],
                piece.place[is_stack:][:: -1 if transposed else 1],
            )
            start, stop = box[division.axis] if box else (0, 1)
            parts = [name for name, (a, b) in division.parts.items() if start <= a and b <= stop]
            holds += parts
            axes |= {division.axis} if len(parts) > 1 else set()
            own_axes = _partial_axes(place, shape)
            axes |= own_axes
            if (
                (division.experts, piece.transposed, len(box)) != (experts, transposed, len(shape))
                or (experts and piece.box[0] != first.box[0])
                or (is_stack and not piece.box[0] == piece.place[0] == (0, experts))
                or any(place[axis][0] != end for axis in own_axes)
            ):
                raise _no_row(other.name)
            end = max((place[axis][1] for axis in own_axes), default=0)
        if len(axes) > 1 or (transposed and len(shape) != 2):
            raise _no_row(other.name)
        tied = any(self._live[piece.key].tied_to for piece in pieces)
        axis = min(axes, default=0)
        key = Key(name="", experts=experts, holds=tuple(holds), along=axis, transposed=transposed, tied=tied)
        if any(piece.rotary for piece in pieces):
            key = _with_rotary_order(key, other.name, pieces)
        return key, first.box[0][0] if experts and not is_stack else None


def _heads(key: str, cut: Cut, length: int) -> Units:
    if length % cut.heads:
        raise _no_row(key)
    noun = "heads" if cut.repeat else "groups of heads"
    return Units(count=cut.heads, width=length // cut.heads, noun=noun, shared=cut.repeat)


def _with_rotary_order(key: Key, name: str, pieces: Sequence[Piece]) -> Key:
    """A row can say only that its first parts have their partners adjacent, each part being whole heads."""
    orders = [piece.rotary for piece in pieces]
    first, ordered = orders[0], len(orders) - orders.count(None)
    is_plain = len(key.holds) == len(pieces) and not (key.experts or key.along)
    if not (first and first.adjacent_in_place and is_plain and orders[:ordered] == [first] * ordered):
        raise _no_row(name)
    return key.model_copy(update={"rotary": RotaryRows(head=first.head, parts=ordered)})


def _divide(key: str, tensor: LiveTensor, pieces: Sequence[Piece]) -> _Division:
    """The canonical tensors are named as one would index the live one."""
    by_slab = (len(p.place) < len(p.box) or (p.transposed and len(p.box) == 3) for p in pieces)
    stacked = tensor.ep or any(by_slab)
    shape, cut = tensor.shape[stacked:], tensor.cut
    ends: dict[int, set[int]] = defaultdict(set)
    for box in {piece.box[stacked:] for piece in pieces}:
        for axis in _partial_axes(box, shape):
            ends[axis].update(box[axis])
    if cut and cut.halves:
        ends[cut.dim - stacked].add(tensor.shape[cut.dim] // 2)
    axis = min(ends, default=0)
    bounds = sorted({0, *ends[axis], shape[axis]}) if ends else [0, shape[0] if shape else 1]
    is_divided = len(bounds) > 2
    cannot_be_cut = cut and (
        cut.dim < stacked
        or (is_divided and (cut.dim - stacked != axis or cut.heads))
        or (cut.halves and bounds != [0, shape[axis] / 2, shape[axis]])
    )
    if len(ends) > 1 or cannot_be_cut:
        raise _no_row(key)
    parts = {}
    for start, stop in itertools.pairwise(bounds):
        index = ["{e}"] * stacked + ([":"] * axis + [f"{start}:{stop}"] if is_divided else [])
        parts[f"{key}[{', '.join(index)}]" if index else key] = start, stop
    return _Division(tensor.shape[0] if stacked else 0, axis, parts)


def _partial_axes(box: Box, shape: Shape) -> set[int]:
    return {axis for axis, (side, full) in enumerate(zip(box, whole(shape), strict=False)) if side != full}


def _no_row(key: str) -> UnknownModelError:
    return UnknownModelError(f"transformers rearranges {key} in a way that no table can state")


def by_layers(entries: Iterable[Entry]) -> tuple[Entry, ...]:
    """Entries that differ only in their first number become one."""
    layers: dict[Entry, list[int]] = defaultdict(list)
    for entry in entries:
        if (first := _NUMBER.search(entry.name)) is None:
            layers[entry] = []
            continue
        layer = int(first[0])
        changes: dict[str, object] = {"name": _with_placeholder(entry.name, layer, "{i}", 0)}
        if isinstance(entry, Key):
            changes["holds"] = tuple(_with_placeholder(part, layer, "{i}", 0) for part in entry.holds)
        layers[entry.model_copy(update=changes)].append(layer)
    return tuple(entry.model_copy(update={"layers": tuple(sorted(own))}) for entry, own in layers.items())


def _with_placeholder(name: str, number: int, placeholder: str, position: int) -> str:
    """In place of the first or the last segment that is a number, if it is this one."""
    found = list(_NUMBER.finditer(name))
    if not found or int(found[position][0]) != number:
        return name
    return name[: found[position].start()] + placeholder + name[found[position].end() :]
