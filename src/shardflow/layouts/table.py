"""A table as the planner and the verifier read it: one row for each key. It serves both directions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from shardflow.index.boxes import Shape
from shardflow.index.dtypes import DType

COPY = None
"""As a split: whole on every rank."""
Options = Mapping[str, str]


@dataclass(frozen=True)
class Form:
    """One of the ways in which a layout can hold a model."""

    tp: int = 1
    pp: int = 1
    chunked: bool = False
    """As in DCP: tensors are whole, and the mesh decides only where they are cut into chunks."""
    options: Options = field(default_factory=dict)
    ep: int = 1
    """In most layouts 1 or `tp`: the same ranks then hold some whole experts each."""


@dataclass(frozen=True)
class RowOrder:
    """Inside each head, rotary partners lie side by side, where canonically they lie half a head apart."""

    period: int
    """Rows per head."""


def adjacent_pairs(head_dim: int) -> RowOrder:
    return RowOrder(head_dim)


@dataclass(frozen=True)
class Padding:
    """Zero rows after the last. By default just enough of them to make the split even."""

    multiple: int = 1
    per_rank: Literal["always", "never", "if uneven"] = "always"
    """Whether each rank's share is such a multiple, or only the whole."""
    trained: bool = False
    """The consumer trains these rows like any other, so a source's need not be zero."""

    def length(self, rows: int, tp: int, chunked: bool = False) -> int:
        """Chunks may be uneven, so they need no padding that serves only to even them."""
        if chunked and self.multiple == 1:
            return rows
        whole, shares = (-(-rows // step) * step for step in (self.multiple, self.multiple * tp))
        by_rank = self.per_rank == "always" or (self.per_rank == "if uneven" and whole % tp)
        return shares if by_rank else whole


@dataclass(frozen=True)
class Row:
    """One key of a rank's file."""

    key: str
    holds: str | tuple[str, ...]
    """A canonical tensor, or several whose blocks for this rank lie in a row along the split."""
    split: int | None
    """An axis of the canonical tensors."""
    order: RowOrder | None = None
    ordered: int | None = None
    """How many of the fused parts have that order, if not all."""
    padding: Padding | None = None
    groups: int | None = None
    """The parts take turns so many times over the whole tensor, which is cut evenly only then."""
    repeats: bool = False
    """With more ranks than KV heads, neighbouring ranks hold the same one."""
    transposed: bool = False
    stack: int = 0
    """The number of slabs on its leading axes, if it has any. `holds` then lists their parts in order."""
    outer: int = 0
    """The length of the first leading axis, where there are two."""
    dealt: bool = False
    """Each rank gets an equal run of the experts. They are split too only where the ranks make DCP chunks."""
    along: int = 0
    """The canonical axis along which the parts of a row without a split are fused."""
    may_be_uneven: bool = False
    """It is fused first, and then cut as by `torch.chunk`: the last ranks get less, or nothing."""
    length: int | None = None
    """Of the split axis over all ranks, with the padding."""
    stages: tuple[int, ...] = (0,)
    """The pipeline stage that holds it; or one for each of its stacked layers. Where expert parallelism adds
    ranks with files of their own, each of those counts as a stage."""
    tied: bool = False
    """It is the head, and holds the embedding."""
    in_file: str | None = None
    """What its stage's files call it, if not `key`: it is a copy, or they number their layers anew."""
    is_extra: bool = False
    """No table has the key, so it is its own canonical tensor."""

    @property
    def key_in_file(self) -> str:
        return self.in_file or self.key

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.holds,) if isinstance(self.holds, str) else self.holds

    @property
    def fused(self) -> int:
        """How many parts make up one slab."""
        return len(self.parts) // (self.stack or 1)

    @property
    def slabs(self) -> list[tuple[str, ...]]:
        parts, fused = self.parts, self.fused
        return [parts[start : start + fused] for start in range(0, len(parts), fused)]

    @property
    def leading(self) -> Shape:
        """The axes before those of a slab."""
        return (self.outer, self.stack // self.outer) if self.outer else (self.stack,) * bool(self.stack)

    @property
    def axis(self) -> int:
        """The canonical axis along which its parts are fused."""
        return self.along if self.split is None else self.split

    @property
    def is_cut_by_part(self) -> bool:
        """A rank holds its share of each part, and not a stretch of the fused whole."""
        return self.split is not None and not (self.groups or self.may_be_uneven)

    def order_of(self, position: int) -> RowOrder | None:
        return self.order if self.ordered is None or position < self.ordered else None

    @property
    def stored_split(self) -> int | None:
        """The split as an axis of the tensor in the file."""
        if self.split is None:
            return 0 if self.dealt else None
        return (1 - self.split if self.transposed else self.split) + len(self.leading)


@dataclass(frozen=True)
class Constant:
    """An entry that the consumer insists on, and that is the same in every model."""

    key: str
    dtype: DType
    shape: Shape
    data: bytes
    meaning: str
    """What the data says, in words."""
    layer: int = 0
    stage: int = 0


def stage_copy(key: str, stage: int) -> str:
    """A name of its own for a later stage's copy of a key. Nothing is ever read back out of it."""
    return f"{key} (stage {stage})" if stage else key


def expert_copy(key: str, rank: int) -> str:
    """Likewise for a later expert-parallel rank's copy of what is no expert."""
    return f"{key} (ep rank {rank})" if rank else key
