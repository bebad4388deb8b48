"""What is done to a checkpoint's keys before a table is laid over them, and put right afterwards."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from shardflow.errors import RequestError
from shardflow.index.dtypes import DType
from shardflow.index.tensors import Dequantised, Tensor
from shardflow.layouts.table import COPY, Constant
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.identify import layout_of
from shardflow.mapping.key_rules import Omission, Reason
from shardflow.mapping.keymap import Weight, extra_row
from shardflow.mapping.matrices import derived_constant
from shardflow.mapping.remap import Remapped
from shardflow.mapping.unpacking import Quantisation, sign_of_quantisation, unpack
from shardflow.models.model import axis_of
from shardflow.schema.recipe import Recipe
from shardflow.source.fetched import Source


@dataclass(frozen=True)
class Prepared:
    source: Source
    remapped: Remapped
    quantisation: Quantisation | None = None
    dtypes: Mapping[Tensor, DType] = field(default_factory=dict)
    """For the first rank's tensors that stand for one of another dtype."""
    warnings: tuple[str, ...] = ()

    def finish(self, mapped: MappedSource) -> MappedSource:
        """`mapped` is its source and keys with a table."""
        mapped = with_dtypes(replace(mapped, warnings=[*mapped.warnings, *self.warnings]), self.dtypes)
        if (quantisation := self.quantisation) is None:
            return mapped
        mapped = replace(_with_slots_accounted(mapped, quantisation), quantisation=quantisation)
        mapped = _with_idle_biases(_with_attention_scales(mapped, quantisation), quantisation.idle_biases)
        if not quantisation.is_kept:
            steps = (
                (f"dequantised from {' and '.join(quantisation.schemes)}",) if quantisation.origins else ()
            )
            return replace(mapped, computation=replace(mapped.computation, steps=steps))
        stated = quantisation.description
        description = replace(mapped.identity.description, config=stated.config, sidecars=stated.sidecars)
        return replace(mapped, identity=replace(mapped.identity, description=description))


def prepare(source: Source, remapped: Remapped, recipe: Recipe) -> Prepared:
    """A request that only copies quantised tensors need not understand them."""
    if not (sign := sign_of_quantisation(source.description, remapped.ranks[0])):
        return Prepared(source, remapped)
    if recipe.has_formulas and not recipe.dequantize:
        advice = "Give --dequantize too."
        raise RequestError(f"cannot compute with {source.url}, which is quantised ({sign})", advice=advice)
    if not (recipe.dequantize or _is_rearranged(source, remapped, recipe)):
        return Prepared(source, remapped)
    return unpacked(source, remapped, is_kept=not recipe.dequantize)


def unpacked(source: Source, remapped: Remapped, is_kept: bool, dtype: DType | None = None) -> Prepared:
    """`dtype` is that of the matrices, if not the model's."""
    source, remapped, quantisation = unpack(source, remapped)
    dtypes: dict[Tensor, DType] = dict.fromkeys(quantisation.origins, dtype or quantisation.dtype)
    return Prepared(source, remapped, replace(quantisation, is_kept=is_kept), dtypes)


def _is_rearranged(source: Source, remapped: Remapped, recipe: Recipe) -> bool:
    experts = source.manifest.mesh.ep if source.manifest else source.ep
    if recipe.tp != len(remapped.ranks) or max(recipe.pp, recipe.ep, source.pp, experts) > 1:
        return True
    target, own = source.stated_target, layout_of(source, remapped.ranks, recipe)
    return target is not None and target is not own and target.table.has_file and own.table.has_file


def with_dtypes(mapped: MappedSource, dtypes: Mapping[Tensor, DType]) -> MappedSource:
    if not dtypes:
        return mapped
    before, rank = mapped.arrangement, mapped.remapped.ranks[0]
    weights = before.weights | {
        part: replace(before.weights[part], dtype=dtypes[rank[row.key]])
        for row in before.rows
        if rank[row.key] in dtypes
        for part in row.parts
    }
    return replace(mapped, arrangement=replace(before, weights=weights))


def _with_slots_accounted(mapped: MappedSource, quantisation: Quantisation) -> MappedSource:
    """Those that follow from a matrix's shape become constants, which are checked."""
    before, keys = mapped.arrangement, mapped.remapped
    ranks, origins, left_out = [dict(rank) for rank in keys.ranks], dict(keys.origins), dict(keys.left_out)
    constants, absorbed, unplaced = list(before.constants), dict(mapped.absorbed), dict(quantisation.origins)
    for row in before.rows:
        matrices = [matrix for rank in keys.ranks if isinstance(matrix := rank.get(row.key), Dequantised)]
        if not matrices or len(matrices) < len(ranks):
            continue
        first = matrices[0]
        for number, (slot, origin) in enumerate(zip(first.scheme.slots, unplaced.pop(first), strict=True)):
            if slot.is_derived:
                constant = derived_constant(
                    row.key, slot, first.scheme, first.shape, first.operands[number].dtype
                )
                constants.append(constant)
                origins[constant.key] = origin
                for rank, matrix in zip(ranks, matrices, strict=True):
                    rank[constant.key] = matrix.operands[number]
            elif slot.role == "activations" and not quantisation.is_kept:
                left_out[origin] = Omission(Reason.FOR_ACTIVATIONS)
            elif number and not quantisation.is_kept:
                absorbed[origin] = row.parts, "used to dequantise"
    for values, *others in unplaced.values():  # the table has left these matrices out
        left_out |= dict.fromkeys(others, left_out[values]) if values in left_out else {}
    return replace(
        mapped,
        remapped=replace(keys, ranks=ranks, origins=origins, left_out=left_out),
        arrangement=replace(before, constants=tuple(constants)),
        absorbed=absorbed,
    )


def _put_back(keys: Remapped, apart: Remapped) -> Remapped:
    """The tensors that unpacking set apart."""
    ranks = [rank | own for rank, own in zip(keys.ranks, apart.ranks, strict=True)]
    return replace(keys, ranks=ranks, origins=keys.origins | apart.origins)


def _with_idle_biases(mapped: MappedSource, biases: Remapped) -> MappedSource:
    before = mapped.arrangement
    zeros = (
        Constant(key, t.dtype, t.shape, bytes(t.nbytes), "zero, as the model has no such bias")
        for key, t in biases.ranks[0].items()
    )
    return replace(
        mapped,
        remapped=_put_back(mapped.remapped, biases),
        arrangement=replace(before, constants=(*before.constants, *zeros)),
    )


def _with_attention_scales(mapped: MappedSource, quantisation: Quantisation) -> MappedSource:
    scales, before = quantisation.attention_scales, mapped.arrangement
    keys = _put_back(mapped.remapped, scales)
    if not quantisation.is_kept:
        return replace(mapped, remapped=keys.without(scales.origins, Reason.FOR_ACTIVATIONS))
    unset = {each.key: each for each in quantisation.unset_scales}
    rows, weights = list(before.rows), dict(before.weights)
    for key, tensor in scales.ranks[0].items():
        if key not in unset:
            rows.append(row := extra_row(key, COPY))
            axes = tuple(axis_of(1, number, len(tensor.shape)) for number in range(len(tensor.shape)))
            weights[row.parts[0]] = Weight(axes, tensor.dtype)
    after = replace(before, rows=tuple(rows), weights=weights, constants=(*before.constants, *unset.values()))
    return replace(mapped, remapped=keys, arrangement=after)
