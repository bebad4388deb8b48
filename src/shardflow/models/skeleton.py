"""A model's keys and shapes without its values, and how a set of tensors fits them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Literal

from shardflow.index.boxes import Shape
from shardflow.models.family import Family

Shapes = Mapping[str, Shape]
Offered = Mapping[str, Shape | None]
"""By the checkpoint's names. None for packed values, whose shape tells nothing."""
Loaded = dict[str, Shape | None]
"""By the model's own names. None where tensors that belong together could not be joined."""

_NOT_LEARNED = re.compile(r"(^|\.)num_batches_tracked$")
_OPTIONAL_PART = re.compile(r"^(encoder\.)?pooler\.|(^|\.)masked_spec_embed$")
"""Released models lack these: the pooler of a base model or an encoder, and a mask for training."""
_BESIDE_THE_VALUES = re.compile(
    r"scale|zero|g_idx|shape|amax|absmax|quant_(map|state)|SCB|format|bias|codebook"
)
_DEEPEST_CONTAINER = 3
_DEEPEST_PREFIX = 3
_MOST_PREFIXES = 8
_SAMPLE = 16

Kind = Literal["linear", "custom linear", "conv1d", "embedding", "experts", "transposed experts"]
"""What a matrix is to its module. Conv1D and transposed experts store their inputs on the rows."""


class UnknownModelError(Exception):
    """Why nothing can tell what a config describes."""


@dataclass(frozen=True)
class Sample:
    """The keys of a checkpoint that a family's table must be able to read."""

    shapes: Shapes
    may_be_live: bool
    """It could be a model's state dict, and not something that `save_pretrained` wrote."""
    is_saved_form: bool = False
    """Its keys stand in for those that `save_pretrained` would write."""


@dataclass(frozen=True)
class Skeleton:
    name: str
    """As a sentence would call it."""
    shapes: Shapes
    ties: Sequence[Set[str]] = ()
    """Of each set of keys, one is enough."""
    may_lack: Callable[[str], bool] = lambda key: False
    passes_over: Callable[[str], bool] = lambda key: False
    """Keys that it does not have, and that its loader ignores."""
    own_name: Callable[[str], str] = lambda key: key
    """The key that a checkpoint's key is loaded into."""
    load: Callable[[Offered], tuple[Loaded, list[str]]] | None = None
    """For a loader that joins or splits tensors: what it makes of a checkpoint, and the keys left over."""
    needs_float32: Callable[[str, str], bool] = lambda key, dtype: False
    """Whether its loader keeps one of its own keys in float32, when asked for that dtype."""
    family: Callable[[Sample], Family] | None = None
    """Derives its table, or raises UnknownModelError."""
    kinds: Mapping[str, Kind] = field(default_factory=dict)
    """By its own keys, where one applies."""
    decoder: str = ""
    """What the keys of its language model begin with."""
    parameters: Mapping[str, bool] = field(default_factory=dict)
    """In the order of `named_parameters`, each with whether transformers' Trainer gives it weight decay."""

    def has(self, key: str) -> bool:
        return self.own_name(key) in self.shapes

    def needs(self, key: str) -> bool:
        return not (self.may_lack(key) or _NOT_LEARNED.search(key) or _OPTIONAL_PART.search(key))


@dataclass(frozen=True)
class Misfit:
    missing: Sequence[str] = ()
    mismatched: Mapping[str, tuple[Shape, Shape | None]] = field(default_factory=dict)
    """The expected shape, and the one found."""
    unexpected: Sequence[str] = ()
    missing_parts: Sequence[str] = ()
    """Missing, from a part that the model works without."""
    twice: Sequence[str] = ()
    """Keys that are loaded into a tensor which the checkpoint also has under its own name."""
    packed: int = 0
    """How many tensors lie in quantised containers, whose shapes tell nothing."""

    @property
    def faulty(self) -> set[str]:
        return {*self.missing, *self.mismatched}

    @property
    def size(self) -> tuple[int, int]:
        """Less is a better fit."""
        return len(self.faulty), len(self.unexpected) + len(self.missing_parts)


def misfit(skeleton: Skeleton, shapes: Shapes, quantised: Set[str] | None = None) -> Misfit:
    """`quantised` is given for quantised weights, and holds the keys whose values may be packed."""
    offered = shapes if quantised is None else _without_containers(skeleton, shapes, quantised)
    loaded, left_over = skeleton.load(offered) if skeleton.load else _by_name(skeleton, offered)
    present = {*loaded}
    present.update(*(tie for tie in skeleton.ties if tie & present))
    absent = [key for key in skeleton.shapes if key not in present]
    absent = [key for key in absent if not (skeleton.may_lack(key) or _NOT_LEARNED.search(key))]
    under_own_name = {key for key in loaded if key in shapes and skeleton.own_name(key) == key}
    return Misfit(
        missing=[key for key in absent if not _OPTIONAL_PART.search(key)],
        mismatched={
            key: (skeleton.shapes[key], shape)
            for key, shape in loaded.items()
            if shape != skeleton.shapes[key]
        },
        unexpected=[key for key in left_over if not skeleton.passes_over(key)],
        missing_parts=[key for key in absent if _OPTIONAL_PART.search(key)],
        twice=[key for key in shapes if (own := skeleton.own_name(key)) != key and own in under_own_name],
        packed=sum(shape is None for shape in offered.values()),
    )


def best_fit(
    skeletons: Iterable[Skeleton], shapes: Shapes, quantised: Set[str] | None = None
) -> tuple[Skeleton, Misfit]:
    """It looks no further than the first that fits exactly."""
    tried = []
    for skeleton in skeletons:
        tried.append((skeleton, found := misfit(skeleton, shapes, quantised)))
        if found.size == (0, 0):
            break
    # A small model lacks few keys even where none is right, so a misfit is judged by all that is wrong.
    return min(tried, key=lambda pair: (bool(pair[1].faulty), sum(pair[1].size)))


def mending_prefixes(
    skeleton: Skeleton, shapes: Shapes, quantised: Set[str] | None = None
) -> dict[str, Misfit]:
    """The subtrees that hold the model's keys, each with its own misfit. The best comes first."""
    below: dict[str, list[str]] = {}
    for key in shapes:
        segments = key.split(".")
        for depth in range(1, min(len(segments), _DEEPEST_PREFIX + 1)):
            below.setdefault(".".join(segments[:depth]) + ".", []).append(key)
    found = {}
    for prefix, keys in below.items():
        sample = keys[:: len(keys) // _SAMPLE + 1]
        if any(skeleton.has(key.removeprefix(prefix)) and not skeleton.has(key) for key in sample):
            inner = {key.removeprefix(prefix): shapes[key] for key in keys}
            packed = None if quantised is None else {key for key in inner if prefix + key in quantised}
            found[prefix[:-1]] = misfit(skeleton, inner, packed)
        if len(found) == _MOST_PREFIXES:
            break
    return dict(sorted(found.items(), key=lambda item: item[1].size))


def _by_name(skeleton: Skeleton, shapes: Offered) -> tuple[Loaded, list[str]]:
    loaded: Loaded = {}
    for key in filter(skeleton.has, shapes):
        name = skeleton.own_name(key)
        loaded[name] = skeleton.shapes[name] if shapes[key] is None else shapes[key]
    return loaded, [key for key in shapes if not skeleton.has(key)]


def _without_containers(skeleton: Skeleton, shapes: Shapes, quantised: Set[str]) -> Offered:
    """With packed values under the name of their matrix, and without the scales that go with a matrix.

    Each scheme has its own names for both, but all put them where the matrix was."""
    offered: dict[str, Shape | None] = {}
    for key, shape in shapes.items():
        if skeleton.has(key):
            offered[key] = None if key in quantised else shape
        elif (matrix := next(filter(skeleton.has, _matrix_names(key)), None)) is None:
            offered[key] = shape
        elif not _BESIDE_THE_VALUES.search(key.removeprefix(_parent(matrix))):
            offered[matrix] = None
    return offered


def _matrix_names(key: str) -> Iterator[str]:
    """As `q.qweight`, `q.weight.absmax`, `experts.up_proj_blocks` and `q._weight_qdata` stand to theirs."""
    name = key
    for _ in range(_DEEPEST_CONTAINER):
        module, _, leaf = name.rpartition(".")
        words = leaf.split("_")
        yield from (f"{module}.{'_'.join(words[:length])}" for length in range(len(words), 0, -1))
        yield f"{module}.weight"
        name = module


def _parent(key: str) -> str:
    return key.rpartition(".")[0]
