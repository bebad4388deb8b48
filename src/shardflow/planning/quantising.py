"""Which matrices --quantize changes, their formulas, and the config that tells a loader."""

from collections.abc import Iterator, Set
from dataclasses import replace

from shardflow.index.dtypes import DTYPES
from shardflow.index.schemes import Scheme
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.formulas import Quantised, Read, Scales, Statistic
from shardflow.mapping.keymap import Arrangement, Weight
from shardflow.models.quantisation import written_settings
from shardflow.planning.slots import Packing, objection, slot_axes, slot_part, slot_rows
from shardflow.source.sidecars import with_config
from shardflow.wording import Problem, some


def quantised(
    mapped: MappedSource,
    after: Arrangement,
    choice: str,
    scheme: Scheme,
    kept: Set[str],
    problems: list[Problem],
) -> tuple[MappedSource, Arrangement]:
    """`kept` are the canonical tensors of --keep-dtype."""
    description = mapped.identity.description
    chosen = {part for module in mapped.modules if module.is_linear for part in module.parts} - kept
    chosen -= {part for row in after.rows if row.transposed for part in row.parts}
    chosen &= after.weights.keys()
    wholes = {each.name: each.parts for each in mapped.modules} | {
        row.key: set(row.parts) for row in after.rows
    }
    fault = "it is loaded as one, so --keep-dtype must spare all of it or nothing"
    problems += [(name, fault) for name, parts in wholes.items() if parts & chosen and parts - chosen]
    if not chosen:
        problems.append("--quantize finds no linear layer in the language model")
    mapped, arranged = _with_formulas(mapped, after, chosen, scheme, problems)

    modules = {module.name for module in mapped.modules if chosen.isdisjoint(module.parts)}
    settings = written_settings(choice, sorted(modules | {"lm_head"}))
    description = with_config(description, {**(description.config or {}), "quantization_config": settings})
    computation = replace(
        mapped.computation, steps=(*mapped.computation.steps, f"quantised to {scheme.name}")
    )
    return replace(
        mapped,
        identity=replace(mapped.identity, description=description),
        computation=computation,
        warnings=[*mapped.warnings, *_partial_blocks(after, chosen, scheme)],
    ), arranged


def _with_formulas(
    mapped: MappedSource, after: Arrangement, chosen: Set[str], scheme: Scheme, problems: list[Problem]
) -> tuple[MappedSource, Arrangement]:
    packing, (_, scales_slot) = Packing(scheme, is_flipped=False), scheme.slots
    rows, weights, formulas = [], dict(after.weights), dict(mapped.computation.formulas)
    with_products = set(mapped.computation.with_products)
    for row in after.rows:
        if not set(row.parts) <= chosen:
            rows.append(row)
            continue
        dims = len(after.weights[row.parts[0]].axes)
        own = [next(slot_rows(row, packing, slot, dims)) for slot in scheme.slots]
        fault = objection(row, packing, after.weights)
        if fault or dims > 2 or any(len(each.parts) != len(row.parts) for each in own):
            problems.append((row.key, fault or "without a table, --quantize cannot tell its matrices apart"))
            continue
        rows += own
        for part in row.parts:
            matrix = after.weights[part]
            block = tuple(grain or length for grain, length in zip(scheme.block, matrix.shape, strict=True))
            values = mapped.computation.formulas.get(part, Read(part))
            largest = Statistic("largest", values, matrix.shape, (block[0], block[1]), row.key)
            scales = Scales(largest, DTYPES[scales_slot.dtypes[0]])
            formulas |= {part: Quantised(scales), slot_part(part, scales_slot): scales}
            for slot in scheme.slots:
                weights[slot_part(part, slot)] = Weight(
                    slot_axes(matrix, packing, slot), DTYPES[slot.dtypes[0]]
                )
            if part in with_products:
                with_products.add(slot_part(part, scales_slot))
    computation = replace(mapped.computation, formulas=formulas, with_products=with_products)
    return replace(mapped, computation=computation), replace(after, rows=tuple(rows), weights=weights)


def _partial_blocks(after: Arrangement, chosen: Set[str], scheme: Scheme) -> Iterator[str]:
    keys = [
        row.key
        for row in after.rows
        if row.parts[0] in chosen
        and any(
            grain and n > grain and n % grain
            for n, grain in zip(after.stored_shape(row)[-2:], scheme.block, strict=True)
        )
    ]
    if keys:
        yield (
            f"the last blocks of {some(keys, 2)} are partial. Where transformers dequantises as it loads, "
            "as on a CPU, it fails on those or reads them wrongly. --keep-dtype spares them, and "
            "fp8-channel has none"
        )
