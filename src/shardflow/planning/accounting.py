"""What becomes of each of a source's entries, in words."""

from collections import defaultdict
from collections.abc import Iterable

from shardflow.index.tensors import Dequantised, needs_joining
from shardflow.layouts.table import Row
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.formulas import Agreed, Formula, Quantised, Read, Rescaled, Scales, Sum
from shardflow.mapping.keymap import Arrangement
from shardflow.mapping.remap import Remapped
from shardflow.parallel_dims import ParallelDims
from shardflow.planning.meshing import is_sharded
from shardflow.planning.translation import rows_by_part
from shardflow.schema.manifest import KeyRecord
from shardflow.wording import count


def account(mapped: MappedSource, after: Arrangement, mesh: ParallelDims) -> tuple[KeyRecord, ...]:
    before, remapped = mapped.arrangement, mapped.remapped
    homes, formulas = rows_by_part(after.rows), mapped.computation.formulas
    scales = {formula: part for part, formula in formulas.items() if isinstance(formula, Scales)}
    for part, formula in formulas.items():
        homes[part] += homes[scales[formula.scales]] if isinstance(formula, Quantised) else []
    by_parts: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in before.rows:
        by_parts[row.parts].append(row)
    records = []
    for old in before.rows:
        origin, found = remapped.origins[old.key], [row for part in old.parts for row in homes[part]]
        twins = by_parts[old.parts]
        if len({row.tied for row in twins}) > 1:
            found = [row for row in found if row.tied == old.tied]
        if not found:
            other = next(row.key for row in twins if row.tied != old.tied)
            records.append(KeyRecord(source=origin, rule=f"dropped: tied to {other}"))
            continue
        targets = tuple(dict.fromkeys(row.key for row in found))
        steps = {
            **dict.fromkeys(remapped.steps.get(origin, ()), True),
            "joined from chunks": needs_joining(remapped.ranks[0][old.key]),
            "dequantised": isinstance(remapped.ranks[0][old.key], Dequantised),
            **{step: True for part in old.parts for step in _steps(formulas.get(part), mapped)},
            **_changes(before, old, after, found[0], mesh),
            "tied": len({row.tied for row in found}) > 1,
            "renamed": targets != (origin,),
        }
        rule = ", ".join(step for step, taken in steps.items() if taken) or "copied"
        records.append(KeyRecord(source=origin, to=targets, rule=rule))
    kept = {each.key for each in after.constants}
    records += [
        KeyRecord(source=remapped.origins[each.key], to=(each.key,), rule=f"checked to be {each.meaning}")
        if each.key in kept
        else KeyRecord(source=remapped.origins[each.key], rule=f"dropped: checked to be {each.meaning}")
        for each in before.constants
    ]
    for origin, (parts, rule) in mapped.absorbed.items():
        targets = tuple(dict.fromkeys(row.key for part in parts for row in homes[part]))
        records.append(KeyRecord(source=origin, to=targets, rule=rule))
    return (*records, *left_out_records(remapped))


def _steps(formula: Formula | None, mapped: MappedSource) -> list[str]:
    """From the first that is done."""
    match formula:
        case Quantised(Scales(largest)):
            return [*_steps(largest.matrix, mapped), "quantised"]
        case Rescaled(norms):
            return [*_steps(norms.matrix, mapped), "rescaled"]
        case Sum(((_, first), *_, (_, Read(_, number)))):
            is_update = mapped.computation.operands[number - 1].is_adapter
            return [*_steps(first, mapped), "updated by the adapter" if is_update else "averaged"]
        case Agreed():
            return ["checked to be equal in all checkpoints"]
        case Read(_, number) if number:
            return ["replaced by the adapter's"]
    return []


def value_records(names: Iterable[str]) -> tuple[KeyRecord, ...]:
    return tuple(KeyRecord(source=name, to=("the training state",), rule="carried over") for name in names)


def left_out_records(remapped: Remapped) -> tuple[KeyRecord, ...]:
    return tuple(KeyRecord(source=key, rule=f"dropped: {why}") for key, why in remapped.left_out.items())


def _changes(
    before: Arrangement, old: Row, after: Arrangement, new: Row, mesh: ParallelDims
) -> dict[str, bool]:
    part, chunked = old.parts[0], after.form.chunked
    weight, split = after.weights[part], new.stored_split is not None and after.tp > 1
    spare = new.length - weight.shape[new.axis] if new.length else 0
    repeated = (
        new.repeats
        and split
        and any(after.share(new, each) * after.tp > after.weights[each].shape[new.axis] for each in new.parts)
    )
    return {
        f"merged on dim {old.stored_split}": old.stored_split is not None and before.tp > 1,
        "unstacked": bool(old.stack) and not new.stack,
        "unfused": old.fused > new.fused,
        "transposed": old.transposed != new.transposed,
        "rotary rows reordered": old.order != new.order,
        f"cast to {weight.dtype}": weight.dtype != before.weights[part].dtype and weight.dtype.castable,
        f"padded with {count(spare, 'zero row')}": spare > 0,
        "dealt out by expert" if new.dealt else f"split on dim {new.stored_split}": split,
        "KV heads repeated": repeated,
        "fused": new.fused > old.fused,
        "grouped by KV head": bool(new.groups) and not old.groups,
        "stacked": bool(new.stack) and not old.stack,
        "whole on every rank": not split and after.tp > 1,
        f"chunked on dim {new.stored_split} for tp": chunked and mesh.tp > 1 and new.stored_split is not None,
        "chunked on dim 0 for FSDP": chunked
        and mesh.dp_shard * mesh.cp > 1
        and is_sharded(weight.dtype, weight.shape),
    }
