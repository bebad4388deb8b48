"""Quantised matrices that are cut and joined as they are: from the plain view back to their tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from shardflow.index.entries import Rank
from shardflow.index.schemes import Slot
from shardflow.index.tensors import Dequantised, OnDisk
from shardflow.layouts.table import Row
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.keymap import Arrangement, Weight
from shardflow.mapping.matrices import derived_constant
from shardflow.mapping.unpacking import Quantisation
from shardflow.planning.slots import Packing, objection, slot_axes, slot_rows
from shardflow.schema.recipe import Recipe
from shardflow.wording import Problem


def with_slots(
    mapped: MappedSource,
    quantisation: Quantisation,
    after: Arrangement,
    recipe: Recipe,
    problems: list[Problem],
) -> tuple[MappedSource, Arrangement]:
    """Both sides, with a row for each tensor of a quantised matrix."""
    if recipe.replicas != "exact" and mapped.arrangement.tp > 1:
        problems.append(
            f"with --replicas {recipe.replicas}, a rank could get another's scales. Give --dequantize too"
        )
    source = _SourceSlots(mapped, quantisation, problems)
    mapped = source.expanded()
    rows: list[Row] = []
    constants = list(after.constants)
    for row in after.rows:
        matrices = [source.matrices.get(part) for part in row.parts]
        if not any(matrices) or source.faulty.intersection(row.parts):
            rows.append(row)
            continue
        own = _target_rows(row, matrices, after, mapped.arrangement)
        if isinstance(own, str):
            problems.append((row.key, own))
            continue
        rows += own
        packing, matrix = next(filter(None, matrices))
        constants += [
            derived_constant(row.key, slot, packing.scheme, after.stored_shape(row), operand.dtype)
            for slot, operand in zip(packing.scheme.slots, matrix.operands, strict=True)
            if slot.is_derived
        ]
    weights = mapped.arrangement.weights
    return mapped, replace(after, rows=tuple(rows), weights=weights, constants=tuple(constants))


_Matrix = tuple[Packing, Dequantised]
"""With the first rank's tensor that holds it."""


def _target_rows(
    row: Row, matrices: list[_Matrix | None], after: Arrangement, before: Arrangement
) -> list[Row] | str:
    """Or why there are none."""
    packings = {matrix and matrix[0] for matrix in matrices}
    if (packing := packings.pop()) is None or packings:
        return "its parts are not all quantised alike"
    if fault := objection(row, packing, after.weights):
        return fault
    rows, dims = [], len(after.weights[row.parts[0]].axes)
    for slot in (slot for slot in packing.scheme.slots if not slot.is_derived):
        ways = slot_rows(row, packing, slot, dims)
        if (own := next((way for way in ways if before.weights.keys() >= set(way.parts)), None)) is None:
            leaf = slot.key_for(row.key).rpartition(".")[2]
            return f"it is fused otherwise than in the source, and there is only one {leaf} for each tensor"
        rows.append(own)
    return rows


@dataclass
class _SourceSlots:
    mapped: MappedSource
    quantisation: Quantisation
    problems: list[Problem]
    matrices: dict[str, _Matrix] = field(default_factory=dict)
    """By canonical tensor."""
    faulty: set[str] = field(default_factory=set)

    def expanded(self) -> MappedSource:
        before, keys = self.mapped.arrangement, self.mapped.remapped
        rows, weights = [], dict(before.weights)
        ranks, origins, renamed = [dict(rank) for rank in keys.ranks], dict(keys.origins), {}
        for row in before.rows:
            held = [rank[row.key] for rank in keys.ranks]
            matrices = [each for each in held if isinstance(each, Dequantised)]
            found = self._slots(row, matrices, len(held)) if matrices else []
            if isinstance(found, str):
                self.problems.append((row.key, found))
                self.faulty.update(row.parts)
            if isinstance(found, str) or not found:
                rows.append(row)
                continue
            del origins[row.key]
            renamed[row.key] = found[0][1].key
            for number, own, own_weights in found:
                rows.append(own)
                weights |= own_weights
                origins[own.key] = self.quantisation.origins[matrices[0]][number]
            for rank, matrix in zip(ranks, matrices, strict=True):
                _put_slots(rank, row.key, {own.key: matrix.operands[number] for number, own, _ in found})
        return replace(
            self.mapped,
            remapped=replace(keys, ranks=ranks, origins=origins),
            arrangement=replace(before, rows=tuple(rows), weights=weights),
            unknown=tuple(renamed.get(key, key) for key in self.mapped.unknown),
        )

    def _slots(
        self, row: Row, matrices: list[Dequantised], ranks: int
    ) -> list[tuple[int, Row, dict[str, Weight]]] | str:
        """Each by its number in the scheme. Or why there are none."""
        before, first = self.mapped.arrangement, matrices[0]
        forms = {(each.scheme, *((slot.dtype, slot.shape) for slot in each.operands)) for each in matrices}
        if len(matrices) < ranks or len(forms) > 1:
            return "it is not quantised alike on all ranks"
        packing = Packing(first.scheme, row.transposed != first.scheme.transposed)
        if fault := objection(row, packing, before.weights):
            return fault
        found = []
        for number, (slot, tensor) in enumerate(zip(first.scheme.slots, first.operands, strict=True)):
            if slot.is_derived:
                continue
            if (fitting := next(self._fitting(row, packing, slot, tensor), None)) is None:
                name = slot.key_for(row.key).rpartition(".")[2]
                return (
                    f"its {name} of shape {list(tensor.shape)} is no rank's share of one for the whole matrix"
                )
            found.append((number, *fitting))
        self.matrices |= dict.fromkeys(row.parts, (packing, first))
        return found

    def _fitting(
        self, row: Row, packing: Packing, slot: Slot, tensor: OnDisk
    ) -> Iterator[tuple[Row, dict[str, Weight]]]:
        before = self.mapped.arrangement
        matrices = [before.weights[part] for part in row.parts]
        dims = len(matrices[0].axes)
        for own in slot_rows(row, packing, slot, dims):
            stored = tensor.shape[len(own.leading) + dims - 2 :] if slot.is_scalar else tensor.shape
            weights = {
                part: Weight(slot_axes(matrix, packing, slot, stored), tensor.dtype)
                for part, matrix in zip(own.parts, matrices[:: len(matrices) // len(own.parts)], strict=True)
            }
            alone = replace(before, weights=weights)
            if not alone.uneven(own, before.tp) and alone.stored_shape(own) == tensor.shape:
                yield own, weights


def _put_slots(rank: Rank, key: str, slots: dict[str, OnDisk]) -> None:
    del rank[key]
    rank.update(slots)
