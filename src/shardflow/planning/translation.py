"""The target's rows for a source's tensors, and every reason why it has none for some."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from shardflow.index.key_names import matches
from shardflow.layouts.layout import Layout
from shardflow.layouts.table import Form, Row
from shardflow.layouts.transformers import TRANSFORMERS
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.family_tables import family_table
from shardflow.mapping.key_rules import Reason
from shardflow.mapping.tabulation import table
from shardflow.models.model import Model
from shardflow.wording import Problem, either


def without_unneeded(mapped: MappedSource, layout: Layout) -> MappedSource:
    """Without the keys that the layout's consumer does without by design."""
    before, family = mapped.arrangement, mapped.identity.family
    if layout is not before.layout:
        globs = before.layout.extra_keys.recomputed
        extra = (row.key for row in before.rows if row.is_extra)
        mapped = _without(mapped, [k for k in extra if any(matches(k, g) for g in globs)], Reason.RECOMPUTED)
    if family is None:
        return mapped
    if layout is TRANSFORMERS:
        return _without(mapped, set(mapped.unknown).intersection(family.not_loaded), Reason.NOT_LOADED)
    unsaved = [row.key for row in before.rows if row.parts[0] in family.not_saved]
    return _without(mapped, unsaved, Reason.NOT_SAVED)


def _without(mapped: MappedSource, keys: Iterable[str], reason: Reason) -> MappedSource:
    before, gone = mapped.arrangement, set(keys)
    if not gone:
        return mapped
    rows = tuple(row for row in before.rows if row.key not in gone)
    weights = {part: before.weights[part] for row in rows for part in row.parts}
    return replace(
        mapped,
        remapped=mapped.remapped.without([row.key for row in before.rows if row.key in gone], reason),
        arrangement=replace(before, rows=rows, weights=weights),
        unknown=tuple(key for key in mapped.unknown if key not in gone),
    )


def translate(mapped: MappedSource, layout: Layout, form: Form, problems: list[Problem]) -> tuple[Row, ...]:
    """In the source's order."""
    model, family, before = mapped.identity.model, mapped.identity.family, mapped.arrangement
    foreign = layout is not before.layout
    if family is not None and layout.table.derived:
        entries = family_table(family, layout.table.derived(family), form)
        homes = rows_by_part(row for row, _ in entries if form.chunked or not row.tied)
    elif model is not None and layout.table.has_file:
        if not layout.holds(model.family):
            problems.append(_cannot_hold(layout, model))
            return before.rows
        homes = _homes(model, layout, form)
    else:
        if foreign and (model or not _keeps_names(before.layout, layout, form)):
            reason = _why_not(mapped, layout)
            problems.append(f"cannot go from {before.layout.name} to {layout.name}. {reason}".strip())
        return tuple(_padded_anew(row, mapped, form) for row in before.rows)

    strangers = set(mapped.unknown) if foreign and not layout.extra_keys.are_ignored else set()
    rows: dict[str, Row] = {}
    for old in before.rows:
        for part in old.parts:
            found = [old] if old.is_extra and old.key not in strangers else homes.get(part, [])
            if not found:
                problems.append((old.key, f"{layout.name} has no place for it"))
            for row in (row for row in found if rows.get(row.key) is not row):
                if not all(other in before.weights for other in row.parts):
                    problems.append((old.key, f"{layout.name} fuses it with a tensor that is not there"))
                elif rows.setdefault(row.key, row) is not row:
                    problems.append((row.key, "two tensors would get this name"))
    if (
        model
        and foreign
        and not (model.has_head or layout.table.head_is_optional or "head" in before.weights)
    ):
        problems += [(row.key, f"{layout.name} needs it, and the model has no head") for row in homes["head"]]
    if not form.chunked and (form.pp > 1 or (form.ep > 1 and layout.table.ep_adds_ranks)):
        place = "stage" if form.pp > 1 else "expert-parallel rank"
        problems += [(key, f"no rule tells its {place}") for key, row in rows.items() if row.is_extra]
    return tuple(rows.values())


def _cannot_hold(layout: Layout, model: Model) -> str:
    if layout is TRANSFORMERS and model.family != "cosmos":
        return f"transformers' ranks of {model.family} models are made only from hf: convert to that first"
    return f"{layout.name} cannot hold {model.family} models, only {either(layout.families)}"


def _why_not(mapped: MappedSource, layout: Layout) -> str:
    if layout.declaration is not None and not layout.table.has_file:
        return "If these ranks were cut by that file, give it as --source-layout. If not, merge them."
    model = mapped.identity.model
    if family := mapped.identity.family:
        return f"The table of {family.model_class} leads only to hf and transformers."
    return f"{layout.name} cannot hold {model.family} models." if model else mapped.identity.obstacle


def _keeps_names(source: Layout, target: Layout, form: Form) -> bool:
    """One rank of a declared layout is a plain state dict, as its config describes it."""
    whole = form.tp == 1 or form.chunked
    is_plain = not target.table.has_file or bool(target.naming.single)
    return source.declaration is not None and not source.table.has_file and whole and is_plain


def _padded_anew(row: Row, mapped: MappedSource, form: Form) -> Row:
    if row.padding is None:
        return row
    rows = mapped.arrangement.weights[row.parts[0]].shape[row.axis]
    return replace(row, length=row.padding.length(rows, form.tp, form.chunked))


def _homes(model: Model, layout: Layout, form: Form) -> dict[str, list[Row]]:
    """The rows that hold each canonical tensor. Only an outer one can have several."""
    homes = rows_by_part(row for row, _ in table(layout, model, form))
    if len(twins := homes["embedding"]) > 1 and (name := layout.resolve(model, form).tie) != "both":
        homes["embedding"] = [row for row in twins if row.tied == (name == "head")]
    return homes


def rows_by_part(rows: Iterable[Row]) -> dict[str, list[Row]]:
    homes: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        for part in row.parts:
            homes[part].append(row)
    return homes
