"""The key map: which key of the source, and which of the output, holds each canonical tensor.

The planner and the verifier are both given it, but only the planner uses its arithmetic.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from shardflow.index.boxes import Shape
from shardflow.index.dtypes import DType
from shardflow.index.entries import Rank
from shardflow.index.tensors import OnDisk
from shardflow.layouts.layout import Layout
from shardflow.layouts.table import Constant, Form, Row
from shardflow.mapping.formulas import Formula
from shardflow.models.model import Axis
from shardflow.schema.values import Replicas


@dataclass(frozen=True)
class Weight:
    """One canonical tensor: unsharded, unfused and unpadded."""

    axes: tuple[Axis, ...]
    dtype: DType

    @property
    def shape(self) -> Shape:
        return tuple(axis.length for axis in self.axes)


@dataclass(frozen=True)
class Arrangement:
    """How a set of weights lies on the ranks. Keys are unique over all stages, with global layer numbers."""

    layout: Layout
    form: Form
    rows: tuple[Row, ...]
    weights: dict[str, Weight]
    constants: tuple[Constant, ...] = ()
    files: Mapping[str, object] = field(default_factory=dict)
    """Those that are no rank's, such as an optimizer's. Each is a plain value with some keys in it."""
    step_folder: str = ""

    @property
    def folder(self) -> str:
        """Where a DCP's files lie in the release, with its slash."""
        return self.step_folder or self.layout.naming.folder

    @property
    def tp(self) -> int:
        """The ranks of one stage, as a reader sees them."""
        return 1 if self.form.chunked else self.form.tp

    @property
    def pp(self) -> int:
        """The groups of such ranks: the stages, times any ranks that expert parallelism adds."""
        return 1 if self.form.chunked else self.form.pp * self.ep_groups

    @property
    def ep_groups(self) -> int:
        return self.form.ep if self.layout.table.ep_adds_ranks else 1

    @property
    def has_head(self) -> bool:
        return any(row.tied or row.parts == ("head",) for row in self.rows)

    def on_stage(self, stage: int) -> tuple[list[Row], list[Constant]]:
        rows = [row for row in self.rows if self.pp == 1 or row.stages == (stage,)]
        return rows, [each for each in self.constants if self.pp == 1 or each.stage == stage]

    def share(self, row: Row, part: str) -> int:
        """How much of one part a rank holds along the row's axis, padding included."""
        axis = self.weights[part].axes[row.axis]
        if row.split is None:
            return axis.length
        if self.sharers(row, part) > 1:
            return axis.width
        return (row.length or axis.length) // self.tp

    def sharers(self, row: Row, part: str) -> int:
        """How many neighbouring ranks hold the same share."""
        axis = self.weights[part].axes[row.axis]
        return -(-self.tp // axis.count) if row.repeats and axis.shared else 1

    def chunk(self, length: int, rank: int) -> range:
        """What `torch.chunk` gives a rank of an axis."""
        share = -(-length // self.tp)
        return range(length)[rank * share : (rank + 1) * share]

    def slabs_on(self, row: Row, rank: int) -> range:
        return self.chunk(row.stack, rank) if row.dealt else range(row.stack or 1)

    def stored_shape(self, row: Row, rank: int = 0) -> Shape:
        parts = row.parts[: row.fused]
        shape = list(self.weights[parts[0]].shape)
        if row.groups or row.may_be_uneven:
            fused = sum(self.weights[part].shape[row.axis] for part in parts)
            shape[row.axis] = len(self.chunk(fused, rank))
        elif shape:
            shape[row.axis] = sum(self.share(row, part) for part in parts)
        stack = row.leading if row.outer or not row.stack else (len(self.slabs_on(row, rank)),)
        return (*stack, *(shape[::-1] if row.transposed else shape))

    def uneven(self, row: Row, tp: int) -> str | None:
        """Why a row cannot be split `tp` ways, if it cannot."""
        if row.dealt and row.split is None and row.stack % tp:
            return f"{row.stack} experts do not divide by {tp}"
        if row.split is None or row.may_be_uneven:
            return None
        axes = [self.weights[part].axes[row.split] for part in row.parts[: row.fused]]
        if row.padding:
            padded = row.padding.length(axes[0].length, tp)
            return f"{padded} padded rows do not divide by {tp}" if padded % tp else None
        for axis in axes:
            spare = (
                tp % axis.count if (row.repeats or (row.groups and not row.order)) and axis.shared else None
            )
            if axis.count % tp and spare != 0:
                return f"{axis.count} {axis.noun} do not divide by {tp}"
        rows = sum(axis.length for axis in axes)
        return f"{rows} fused rows do not divide by {tp}" if row.groups and rows % tp else None


@dataclass(frozen=True)
class Module:
    """One of transformers', with the canonical tensors of its weight."""

    name: str
    parts: frozenset[str]
    is_linear: bool
    """In a layer of the language model, and no router."""


@dataclass(frozen=True)
class Operand:
    """A checkpoint or an adapter that formulas read."""

    url: str
    ranks: list[Rank]
    arrangement: Arrangement
    is_adapter: bool = False


@dataclass(frozen=True)
class Computation:
    """How the output's values follow from the source's, where they are not simply those."""

    operands: tuple[Operand, ...] = ()
    """Beside the source, so the first of these has the number 1."""
    formulas: Mapping[str, Formula] = field(default_factory=dict)
    """By canonical tensor."""
    with_products: Set[str] = frozenset()
    """Those of them that rest on a matrix product, which two right evaluations may round differently."""
    steps: tuple[str, ...] = ()
    """In words."""


@dataclass(frozen=True)
class KeyMap:
    ranks: list[Rank]
    """The source's tensors under the keys of `source`."""
    source: Arrangement
    target: Arrangement
    replicas: Replicas
    computation: Computation = field(default_factory=Computation)

    @property
    def operands(self) -> tuple[Operand, ...]:
        """As formulas number them."""
        return Operand("the source", self.ranks, self.source), *self.computation.operands

    @property
    def computes(self) -> bool:
        """Whether any value may be computed, and not only moved."""
        if self.computation.formulas or not all(isinstance(t, OnDisk) for t in self.ranks[0].values()):
            return True
        before, after = self.source.weights, self.target.weights
        is_cast = any(before[part].dtype.name != weight.dtype.name for part, weight in after.items())
        return is_cast or self.replicas == "mean"


def extra_row(key: str, split: int | None, fused: int = 1) -> Row:
    """Its parts get names that no table uses."""
    parts = [f"extra:{key}"] if fused == 1 else [f"extra:{number}\0{key}" for number in range(fused)]
    return Row(key, tuple(parts), split, is_extra=True)
