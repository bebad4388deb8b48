"""The rows of a quantised matrix's tensors. Each follows the plain matrix's row, at its own grain.

A slot's canonical tensor lies as the source stores it, because packed values cannot be transposed."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from shardflow.index.boxes import Shape
from shardflow.index.schemes import WHOLE, Scheme, Slot
from shardflow.layouts.table import COPY, Row
from shardflow.mapping.keymap import Weight
from shardflow.models.model import Axis


@dataclass(frozen=True)
class Packing:
    """How a canonical matrix is quantised."""

    scheme: Scheme
    is_flipped: bool
    """Its slots hold the transpose."""

    def stored_axis(self, axis: int, dims: int) -> int:
        """The slots' axis for a canonical one."""
        return 2 * dims - 3 - axis if self.is_flipped and axis >= dims - 2 else axis

    def grain(self, slot: Slot, axis: int, dims: int) -> int:
        """Along a canonical axis."""
        return 1 if axis < dims - 2 else slot.grain[self.stored_axis(axis, dims) - dims]

    def block(self, axis: int, dims: int) -> int:
        """A cut along this canonical axis falls at a multiple of this, so that it parts no slot's element."""
        return math.lcm(*(self.grain(slot, axis, dims) or 1 for slot in self.scheme.slots))


def slot_part(part: str, slot: Slot) -> str:
    """The values keep the matrix's canonical name."""
    return part if slot.role == "values" else f"{part}\0{slot.role}"


def slot_axes(matrix: Weight, packing: Packing, slot: Slot, stored: Shape = ()) -> tuple[Axis, ...]:
    """`stored` is the shape of a tensor that holds the slot. It tells what the matrix does not."""
    dims = len(matrix.axes)
    if slot.is_scalar:
        return (*matrix.axes[:-2], *(Axis(1, "scales") for _ in stored))
    axes = []
    for own in range(dims - 1 if slot.role == "groups" else dims):
        axis = packing.stored_axis(own, dims)
        if (grain := packing.grain(slot, axis, dims)) == WHOLE:
            axes.append(Axis(1, "groups", stored[own - dims] if stored else 1))
        else:
            axes.append(_in_blocks(matrix.axes[axis], packing.block(axis, dims), grain))
    return (*axes, *([Axis(1, "bytes", slot.inner)] if slot.inner else []))


def _in_blocks(axis: Axis, block: int, grain: int) -> Axis:
    if axis.width % block == 0:
        return replace(axis, width=axis.width // grain)
    unit = math.lcm(axis.width, block)
    if axis.length % unit:
        return Axis(1, f"run of {axis.length} {axis.noun} in blocks of {block}", -(-axis.length // grain))
    return Axis(axis.length // unit, f"quantised blocks of {unit // axis.width} {axis.noun}", unit // grain)


def objection(row: Row, packing: Packing, weights: Mapping[str, Weight]) -> str | None:
    """Why the row cannot hold quantised matrices, if it cannot."""
    matrices = [weights[part] for part in row.parts[: row.fused]]
    dims, lengths = len(matrices[0].axes), [matrix.shape[row.axis] for matrix in matrices]
    if dims < 2:
        return "it is no matrix"
    if row.order or row.groups:
        return "its rows would be reordered, out of their quantised blocks"
    if row.length and row.length != lengths[0]:
        return "it would have to be padded"
    if _is_transposed(row, packing) and not packing.scheme.is_block_fp8:
        return f"it would be transposed, which {packing.scheme.name} cannot be"
    block = packing.block(row.axis, dims)
    if odd := [length for length in lengths[:-1] if length % block]:
        return f"it is fused from parts, and one of length {odd[0]} ends inside a quantised block of {block}"
    return None


def _is_transposed(row: Row, packing: Packing) -> bool:
    return row.transposed ^ packing.scheme.transposed ^ packing.is_flipped


def slot_rows(row: Row, packing: Packing, slot: Slot, dims: int) -> Iterator[Row]:
    """The ways in which a tensor may hold this slot of the row's matrices. Only a scalar has several."""
    axis, is_cut = packing.stored_axis(row.axis, dims), packing.grain(slot, row.axis, dims) != WHOLE
    own = replace(
        row,
        key=slot.key_for(row.key),
        in_file=row.in_file and slot.key_for(row.in_file),
        holds=tuple(slot_part(part, slot) for part in row.parts),
        split=axis if is_cut and row.split is not None else COPY,
        along=axis if is_cut and row.split is None else 0,
        transposed=_is_transposed(row, packing) and not slot.is_scalar,
        padding=None,
        length=None,
        may_be_uneven=False,
    )
    if is_cut:
        yield own
        return
    yield replace(own, holds=tuple(slot_part("+".join(slab), slot) for slab in row.slabs))
    if slot.is_scalar and row.stack and not row.outer:
        if row.fused == 2:  # one for each gate and each up projection
            yield replace(own, stack=len(row.parts))
        yield replace(own, holds=(slot_part("+".join(row.parts), slot),), stack=0, dealt=False)
