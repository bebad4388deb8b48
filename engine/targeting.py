"""From a bound source to the key map of a request, or to every reason why there can be none."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from shardflow.additions import with_pickled_entries, with_tied_head
from shardflow.binding import Bound, table, uneven
from shardflow.chunks import needs_joining
from shardflow.dtypes import DTYPES
from shardflow.errors import RequestError
from shardflow.formats import DCP, FORMATS, Format
from shardflow.key_rules import matches
from shardflow.keymap import Arrangement, KeyMap, Weight, is_extra
from shardflow.layouts import LAYOUTS
from shardflow.layouts.table import Layout, Row
from shardflow.manifest import KeyRecord
from shardflow.meshing import is_sharded
from shardflow.parallel_dims import ParallelDims
from shardflow.recipe import MAX_TP, Recipe
from shardflow.source import Source
from shardflow.wording import Problem, count, either, some


@dataclass(frozen=True)
class Target:
    keymap: KeyMap
    format: Format
    keys: tuple[KeyRecord, ...]
    warnings: tuple[str, ...]


def legal_tp(arrangement: Arrangement) -> list[int]:
    counts = [
        arrangement.weights[part].axes[row.split].count
        for row in arrangement.rows
        if row.split is not None and not row.padded
        for part in row.parts
    ]
    common = math.gcd(*counts)
    return [tp for tp in range(1, min(common, MAX_TP) + 1) if common % tp == 0] or [1]


def aim(source: Source, bound: Bound, recipe: Recipe, to_files: bool = True) -> Target:
    layout = LAYOUTS[recipe.layout] if recipe.layout else bound.arrangement.layout
    usual = DCP.name if recipe.mesh.world_size > recipe.tp else layout.format or source.format
    container = FORMATS[recipe.format or usual]
    # DCP holds whole tensors, and the mesh decides only where they are cut into chunks.
    if chunked := to_files and container is DCP:
        bound = with_tied_head(bound if recipe.default_remap else with_pickled_entries(bound))
    identity, before = bound.identity, bound.arrangement
    problems, advice = list(bound.problems), []
    warnings = [*source.warnings, *bound.remapped.warnings, *bound.warnings]

    problems += _option_problems(recipe, before.layout, layout)
    rows = before.rows
    if layout.has_sidecars and source.description.config is None:
        problems.append(f"{layout.name} needs the model's config.json; give it with --model")
    elif layout is not before.layout:
        rows = _translate(bound, layout, problems, warnings)
    after = Arrangement(layout, 1 if chunked else recipe.tp, rows, _cast(bound, rows, recipe, problems))

    for row in rows:
        dtypes = {after.weights[part].dtype for part in row.parts}
        if len(dtypes) > 1:
            problems.append((row.key, f"cannot fuse parts of {' and '.join(sorted(map(str, dtypes)))}"))
        elif to_files and (objection := container.objection(row.key, dtypes.pop(), after.stored_shape(row))):
            problems.append((row.key, objection))
        elif chunked and recipe.tp > 1 and len(row.parts) > 1:
            problems.append(
                (row.key, "fused rank by rank, so its ranks are no chunks of one tensor; use --tp 1")
            )
    if faults := [(row.key, fault) for row in rows if (fault := uneven(after, row, recipe.tp))]:
        problems += faults
        sizes = legal_tp(after)
        advice.append(f"This model shards across {either(sizes)} rank{'s' if len(sizes) > 1 else ''}.")

    if identity.quantised and max(before.tp, recipe.tp) > 1:
        problems.append("quantised weights cannot be resharded: a split could cut through a block of scales")
        advice.append(identity.obstacle)
    elif bound.unknown and max(before.tp, recipe.tp) > 1:
        problems += [(key, f"{before.layout.name} has no rule for splitting it") for key in bound.unknown]
        advice += [
            identity.obstacle,
            "Cover such keys with --split GLOB:DIM, --replicate GLOB or --drop GLOB.",
        ]
    elif bound.unknown and identity.model:
        warnings.append(f"carried over as they are, with no place in {layout.name}: {some(bound.unknown)}")
    lost = [origin for origin, _ in bound.remapped.values.values() if origin in bound.remapped.left_out]
    if lost and not recipe.default_remap:
        warnings.append(
            f"cannot resume training without what is no tensor, which only DCP to DCP keeps: {some(lost)}"
        )
    if problems:
        action = (
            f"shard {source.url} across {count(recipe.tp, 'rank')}"
            if recipe.tp > 1
            else f"convert {source.url}"
        )
        raise RequestError(f"cannot {action}", problems, "\n".join(filter(None, advice)))
    keymap = KeyMap(bound.remapped.ranks, before, after, recipe.replicas)
    return Target(
        keymap, container, _account(bound, after, recipe.mesh if chunked else None), tuple(warnings)
    )


def _option_problems(recipe: Recipe, *layouts: Layout) -> list[Problem]:
    choices = {key: values for layout in layouts for key, values in layout.options.items()}
    return [
        f"--layout-option {key}: expected {either(choices[key])}, found {value!r}"
        if key in choices
        else f"--layout-option {key}: {layouts[-1].name} takes {either(choices) if choices else 'no options'}"
        for key, value in recipe.layout_option.items()
        if value not in choices.get(key, ())
    ]


def _translate(bound: Bound, layout: Layout, problems: list[Problem], warnings: list[str]) -> tuple[Row, ...]:
    """The target's rows for the source's tensors, in the source's order."""
    identity, before = bound.identity, bound.arrangement
    model = identity.model
    if model is None or model.family not in layout.families:
        reason = f"{layout.name} cannot hold {model.family} models." if model else identity.obstacle
        problems.append(f"cannot go from {before.layout.name} to {layout.name}. {reason}")
        return before.rows
    warnings += dict.fromkeys([*before.layout.cautions(model), *layout.cautions(model)])
    homes = {part: row for row, _ in table(layout, model) for part in row.parts}
    rows: dict[str, Row] = {}
    for old in before.rows:
        for part in old.parts:
            row = old if is_extra(old) else homes.get(part)
            if row is None:
                problems.append((old.key, f"{layout.name} has no place for it"))
            elif not all(other in before.weights for other in row.parts):
                problems.append((old.key, f"{layout.name} fuses it with a tensor that is not there"))
            elif rows.setdefault(row.key, row) is not row:
                problems.append((row.key, "two tensors would get this name"))
    return tuple(rows.values())


def _cast(bound: Bound, rows: tuple[Row, ...], recipe: Recipe, problems: list[Problem]) -> dict[str, Weight]:
    """--keep-dtype takes a tensor's name in the source or in the output."""
    weights = dict(bound.arrangement.weights)
    if recipe.dtype is None:
        if recipe.keep_dtype:
            problems.append("--keep-dtype means nothing without --dtype")
        return weights
    if bound.identity.quantised:
        problems.append(f"quantised weights cannot be cast. {bound.identity.obstacle}")
        return weights
    kept = set()
    for glob in recipe.keep_dtype:
        parts = {
            part for row in (*bound.arrangement.rows, *rows) if matches(row.key, glob) for part in row.parts
        }
        if not parts:
            problems.append(f"--keep-dtype {glob} matches no key")
        kept |= parts
    for row in rows:
        for part in (part for part in row.parts if part not in kept):
            if weights[part].dtype.quantised:
                problems.append((row.key, f"{weights[part].dtype} is quantised; spare it with --keep-dtype"))
            elif weights[part].dtype.castable:
                weights[part] = replace(weights[part], dtype=DTYPES[recipe.dtype])
    return weights


def _account(bound: Bound, after: Arrangement, mesh: ParallelDims | None) -> tuple[KeyRecord, ...]:
    """What becomes of each of the source's entries."""
    before, remapped = bound.arrangement, bound.remapped
    homes = {part: row for row in after.rows for part in row.parts}
    records = []
    for old in before.rows:
        part, new = old.parts[0], homes[old.parts[0]]
        targets = tuple(dict.fromkeys(homes[part].key for part in old.parts))
        origin = remapped.origins[old.key]
        weight, split = after.weights[part], new.split is not None and after.tp > 1
        spare = after.block_shape(new, part)[0] * after.tp - weight.shape[0] if new.padded else 0
        steps = {
            **dict.fromkeys(remapped.steps.get(origin, ()), True),
            "joined from chunks": needs_joining(remapped.ranks[0][old.key]),
            f"merged on dim {old.split}": old.split is not None and before.tp > 1,
            "unfused": len(targets) > 1,
            "rotary rows reordered": old.order != new.order,
            f"cast to {weight.dtype}": weight.dtype != before.weights[part].dtype,
            f"padded with {count(spare, 'zero row')}": spare > 0,
            f"split on dim {new.split}": split,
            "fused": len(new.parts) > len(old.parts),
            "whole on every rank": not split and after.tp > 1,
            f"chunked on dim {new.split} for tp": mesh is not None and mesh.tp > 1 and new.split is not None,
            "chunked on dim 0 for FSDP": mesh is not None
            and mesh.dp_shard * mesh.cp > 1
            and is_sharded(weight.dtype, weight.shape),
            "renamed": targets != (origin,),
        }
        rule = ", ".join(step for step, taken in steps.items() if taken) or "copied"
        records.append(KeyRecord(source=origin, to=targets, rule=rule))
    return (*records, *(KeyRecord(source=key, rule=reason) for key, reason in remapped.left_out.items()))
