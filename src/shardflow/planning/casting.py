"""Which tensors --dtype changes, and which it spares."""

from collections.abc import Callable
from dataclasses import replace

from shardflow.index.dtypes import DTYPES
from shardflow.index.key_names import lies_in_training_state, matches
from shardflow.layouts.table import Row
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.keymap import Weight
from shardflow.models.configs import HF_FAMILIES
from shardflow.schema.recipe import Recipe
from shardflow.source.fetched import Source
from shardflow.wording import Problem

Sparing = Callable[[Row], str | None]
"""Why a row of the output must keep its dtype, if it must."""
_ROUTER_BIASES = ("e_score_correction_bias", "expert_bias")
"""They choose between experts by differences far smaller than themselves. Known even without a config."""


def usual_sparing(source: Source, mapped: MappedSource, recipe: Recipe) -> Sparing:
    if (dtype := recipe.dtype) is None:
        return lambda row: None
    state = {".".join(path) for path in source.ranks[0] if lies_in_training_state(path)}
    globs = mapped.arrangement.layout.extra_keys.training_state

    model = mapped.identity.model
    homes = {part: row.key for row in mapped.arrangement.rows for part in row.parts}

    def reason(row: Row) -> str | None:
        if model and model.family in HF_FAMILIES and not row.is_extra:  # these have no such tensor
            return None
        if mapped.remapped.origins.get(row.key) in state or any(matches(row.key, glob) for glob in globs):
            return "training state"
        if any(mapped.fit.needs_float32(key, dtype) for key in (row.key, homes[row.parts[0]])):
            return "transformers loads it in float32"
        if DTYPES[dtype].size == 2 and row.key.endswith(_ROUTER_BIASES):
            return "a router's bias needs float32"
        return None

    return reason


def cast(
    mapped: MappedSource, rows: tuple[Row, ...], recipe: Recipe, sparing: Sparing, problems: list[Problem]
) -> tuple[dict[str, Weight], dict[str, str]]:
    """The output's weights, and why for each key that is spared without --keep-dtype."""
    weights = dict(mapped.arrangement.weights)
    spared: dict[str, str] = {}
    if recipe.dtype is None:
        if recipe.keep_dtype and not recipe.quantize:
            problems.append("--keep-dtype means nothing without --dtype or --quantize")
        return weights, spared
    if mapped.identity.quantised or (mapped.quantisation and mapped.quantisation.is_kept):
        problems.append(
            f"quantised weights cannot be cast without --dequantize. {mapped.identity.obstacle}".strip()
        )
        return weights, spared
    kept, target = kept_parts((*mapped.arrangement.rows, *rows), recipe, problems), DTYPES[recipe.dtype]
    for row in rows:
        for part in (part for part in row.parts if part not in kept):
            dtype = weights[part].dtype
            if dtype == target or not (dtype.castable or dtype.quantised):
                continue
            if reason := sparing(row):
                spared[row.key] = reason
            elif dtype.quantised:
                problems.append((row.key, f"{dtype} is quantised; spare it with --keep-dtype"))
            else:
                weights[part] = replace(weights[part], dtype=target)
    return weights, spared


def kept_parts(rows: tuple[Row, ...], recipe: Recipe, problems: list[Problem]) -> set[str]:
    """--keep-dtype takes a tensor's name in the source or in the output."""
    kept: set[str] = set()
    for glob in recipe.keep_dtype:
        parts = {part for row in rows if matches(row.key, glob) for part in row.parts}
        if not parts:
            problems.append(f"--keep-dtype {glob} matches no key")
        kept |= parts
    return kept
