"""Which matrices --quantize changes, their formulas, and the config that tells a loader."""

import re
from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import replace

from shardflow.index.dtypes import DTYPES
from shardflow.index.schemes import Scheme
from shardflow.layouts.hf import HF
from shardflow.layouts.plain import PLAIN
from shardflow.layouts.vllm import VLLM
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.formulas import Quantised, Read, Scales, Statistic
from shardflow.mapping.keymap import Arrangement, Weight
from shardflow.models.quantisation import written_settings
from shardflow.planning.slots import Packing, objection, slot_axes, slot_part, slot_rows
from shardflow.source.sidecars import with_config
from shardflow.wording import Problem, some

LOADED_TYPES = (
    "llama", "mistral", "qwen2", "qwen3", "phi3", "gemma2", "llava",
    "mixtral", "qwen2_moe", "qwen3_moe", "qwen3_5_moe", "glm4_moe", "deepseek_v3",
)  # fmt: skip
"""transformers loads their releases in the tests."""
_STACKED = (
    "transformers would load stacked experts without their scales. --layout hf writes a key for each expert, "
    "where the model has that form. Otherwise spare them with --keep-dtype"
)
_FUSED_BY_VLLM = re.compile(r"(?:(?P<attention>[qkv])|gate|up)_proj\.weight$")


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
        problems.append(
            "--quantize finds no plain nn.Linear in the language model. Conv1D and subclasses do not count"
        )
    if after.layout in (HF, PLAIN):
        problems += [
            (row.key, _STACKED)
            for row in after.rows
            if row.parts[0] in chosen and len(after.stored_shape(row)) > 2
        ]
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
        warnings=[*mapped.warnings, *_partial_blocks(after, chosen, scheme), *_doubts(mapped, after, chosen)],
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
            problems.append(
                (
                    row.key,
                    fault
                    or "without a table, --quantize cannot tell its matrices apart. --keep-dtype spares it",
                )
            )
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
    if keys and after.layout is not VLLM:  # its own ranks are fused already
        yield (
            f"the last blocks of {some(keys, 2)} are partial. Where transformers dequantises as it loads, "
            "as on a CPU, it fails on those or reads them wrongly. vLLM fails on those that it fuses. "
            "--keep-dtype spares them, and fp8-channel has none"
        )


def _doubts(mapped: MappedSource, after: Arrangement, chosen: Set[str]) -> Iterator[str]:
    if (kind := (mapped.identity.description.config or {}).get("model_type")) not in LOADED_TYPES:
        yield (
            f"no test has loaded a quantised {kind}. Check that from_pretrained reports no missing or "
            "unexpected key"
        )
    fused: dict[tuple[str, bool], dict[str, bool]] = defaultdict(dict)
    for row in after.rows:
        if match := _FUSED_BY_VLLM.search(row.key):
            fused[row.key[: match.start()], bool(match["attention"])][row.key] = row.parts[0] in chosen
    if spared := [key for keys in fused.values() if any(keys.values()) for key in keys if not keys[key]]:
        yield f"vLLM cannot load this, because it fuses the spared {some(spared, 2)} with quantised matrices"
