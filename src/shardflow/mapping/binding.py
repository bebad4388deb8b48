"""Laying a layout's table over a checkpoint's keys. Whatever does not fit is reported, all at once."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from shardflow.index.entries import Rank
from shardflow.index.key_names import is_adapter, matches
from shardflow.index.tensors import Tensor
from shardflow.layouts.layout import Layout, Selection
from shardflow.layouts.resolution import Resolved
from shardflow.layouts.table import Row
from shardflow.layouts.transformers import TRANSFORMERS
from shardflow.mapping.family_tables import live_table, table_as_found
from shardflow.mapping.fit import Fit, not_checked
from shardflow.mapping.geometry import key_pattern
from shardflow.mapping.identity import Identity
from shardflow.mapping.key_rules import Reason
from shardflow.mapping.keymap import Arrangement, Computation, Module, Weight
from shardflow.mapping.loose_keys import LooseKeys
from shardflow.mapping.remap import Remapped, unlike_ranks
from shardflow.mapping.rows import Entry
from shardflow.mapping.tabulation import constants, table
from shardflow.mapping.unpacking import Quantisation
from shardflow.schema.recipe import Recipe
from shardflow.source.fetched import Source
from shardflow.wording import Problem, count, some

_INNER_MODULE = re.compile(r"(?<!^model)(?<!^state_dict)(?<!^module)\.module\.")


@dataclass(frozen=True)
class MappedSource:
    """A source with its layout's table laid over it."""

    identity: Identity
    remapped: Remapped
    """With the layout's prefix restored."""
    arrangement: Arrangement
    unknown: tuple[str, ...]
    """Keys with no rule. They are arranged as copies, which is right only on one rank."""
    problems: list[Problem]
    warnings: list[str]
    absent: tuple[str, ...] = ()
    """The table's keys that it lacks."""
    faulty: frozenset[str] = frozenset()
    """The keys that the table objects to: those that are missing, and those of a wrong shape."""
    fit: Fit = field(default_factory=lambda: not_checked("nothing asked for it"))
    quantisation: Quantisation | None = None
    """Where its quantised matrices are seen as plain ones."""
    computation: Computation = field(default_factory=Computation)
    absorbed: Mapping[str, tuple[tuple[str, ...], str]] = field(default_factory=dict)
    """The tensors that go into others, such as scales: by name, the canonical tensors and how."""
    modules: tuple[Module, ...] = ()
    """Only for --quantize."""


def bind(source: Source, identity: Identity, remapped: Remapped, recipe: Recipe) -> MappedSource:
    layout, model = identity.layout, identity.model
    known = {row.key: (row, axes) for row, axes in _source_table(identity, remapped.ranks[0])}
    resolved = layout.resolve(model, identity.form) if model else Resolved()
    if model is not None:
        remapped = _restore_prefix(remapped, layout, known)
    remapped = _without(remapped, resolved.drafts, Reason.DRAFT)
    remapped = _without(remapped, resolved.unread, Reason.RECOMPUTED)
    if recipe.default_remap:
        remapped = _without(remapped, layout.extra_keys.training_state, Reason.TRAINING_STATE)
    selection = (
        layout.own_rules.select(remapped.origins, recipe.layout_option) if layout.own_rules else Selection()
    )
    if selection.left_out:
        remapped = remapped.without(selection.left_out, Reason.OTHER_WEIGHTS).renamed(selection.names)
    loose = LooseKeys(identity, remapped.ranks[0], recipe, source.manifest.splits if source.manifest else {})
    problems: list[Problem] = [*map(str, remapped.unused_rules), *resolved.refusals_as_source]
    problems += [] if source.manifest or source.stated_source else resolved.doubts
    arrangement = _arrange(source, identity, remapped, known, resolved, loose, problems)
    problems += loose.problems
    faults = {row.key: _misfit(arrangement, row, remapped.ranks, identity) for row in arrangement.rows}

    absent = [key for key, (row, _) in known.items() if _is_absent(row, arrangement, identity)]
    faults |= {key: "missing" for key in absent if key not in remapped.dropped}
    problems += [(key, fault) for key, fault in faults.items() if fault]
    warnings = _padding_warnings(arrangement) + ([] if model else _wrapper_warnings(remapped))
    warnings += [*identity.warnings, *selection.warnings, *_rename_warnings(remapped, layout, recipe)]
    if lost := [key for key in absent if key in remapped.dropped]:
        warnings.append(f"the model is not whole without the dropped {some(lost)}")

    adapters = [key for key in loose.unknown if is_adapter(key) or ".base_layer." in key]
    if layout.table.has_file:
        problems += [
            (key, "part of a LoRA adapter; to merge it, give its config with --adapter") for key in adapters
        ]
    elif adapters:
        warnings.append(f"LoRA adapters are carried over, not merged into the weights: {some(adapters, 2)}")
    faulty, unknown = frozenset(filter(faults.get, faults)), tuple(loose.unknown)
    return MappedSource(identity, remapped, arrangement, unknown, problems, warnings, tuple(absent), faulty)


def _without(remapped: Remapped, globs: Sequence[str], reason: Reason) -> Remapped:
    keys = [key for key in remapped.origins if any(matches(key, glob) for glob in globs)] if globs else []
    return remapped.without(keys, reason) if keys else remapped


def _source_table(identity: Identity, rank: Rank) -> Iterator[Entry]:
    if identity.family is None:
        return table(identity.layout, identity.model, identity.form)
    if identity.layout is TRANSFORMERS:
        return live_table(identity.family, identity.form, rank)
    return table_as_found(identity.family, rank)


def _arrange(
    source: Source,
    identity: Identity,
    remapped: Remapped,
    known: Mapping[str, Entry],
    resolved: Resolved,
    loose: LooseKeys,
    problems: list[Problem],
) -> Arrangement:
    """A row for each tensor: the table's, or else one by the rules for loose keys."""
    layout, model, form, tensors = identity.layout, identity.model, identity.form, remapped.ranks[0]
    fixed = {each.key: each for each in constants(layout, model, form) if each.key in tensors}
    patterns = [
        key_pattern(name, layout) for name in (*(key.name for key in resolved.keys), *resolved.ruled_out)
    ]
    rows = []
    weights: dict[str, Weight] = {}
    for key, tensor in tensors.items():
        if key in fixed:
            continue
        if key not in known and any(pattern.fullmatch(key) for pattern in patterns):
            problems.append((key, f"the model in {identity.origin} has no such tensor"))
        elif key not in known and model and remapped.origins[key] in source.stage_copies:
            problems.append((key, f"an earlier {'rank' if source.ep > 1 else 'stage'} holds it too"))
        row, axes = known.get(key) or loose.entry(key, tensor)
        if (tied := weights.get(row.parts[0])) and tied.dtype != tensor.dtype:
            problems.append(
                (key, f"{identity.origin} ties it to a {tied.dtype} tensor, but it is {tensor.dtype}")
            )
        rows.append(_as_padded(row, tensor, form.tp))
        weights |= {part: Weight(part_axes, tensor.dtype) for part, part_axes in axes.items()}
    return Arrangement(layout, form, tuple(rows), weights, tuple(fixed.values()))


def _is_absent(row: Row, arrangement: Arrangement, identity: Identity) -> bool:
    """A tensor need be there under only one of its keys, and some models have no head."""
    is_optional = row.tied or (row.parts == ("head",) and identity.model and not identity.model.has_head)
    return not is_optional and row.parts[0] not in arrangement.weights


def _as_padded(row: Row, tensor: Tensor, tp: int) -> Row:
    """The multiple is a setting of the job that saved it, so a source may have any."""
    if row.padding is None or row.padding.multiple == 1 or (row.stored_split or 0) >= len(tensor.shape):
        return row
    return replace(row, length=tensor.shape[row.stored_split or 0] * tp // row.fused)


def _misfit(arrangement: Arrangement, row: Row, ranks: list[Rank], identity: Identity) -> str | None:
    tp, tensor = arrangement.tp, ranks[0][row.key]
    if not row.may_be_uneven and (odd := [n for n in range(tp) if ranks[n][row.key].shape != tensor.shape]):
        return unlike_ranks(ranks, row.key, odd[0])
    origin = identity.origin or arrangement.layout.name
    if row.length is not None and row.length < (rows := arrangement.weights[row.parts[0]].shape[row.axis]):
        return f"expected at least {rows} rows by {origin}, found {row.length}"
    if row.padding is None and (fault := arrangement.uneven(row, tp)):
        return f"the source has {tp} ranks, but {fault}"
    for rank in range(tp if row.may_be_uneven else 1):
        if (found := ranks[rank][row.key].shape) != (expected := arrangement.stored_shape(row, rank)):
            where = f" on rank {rank} of {tp}" if row.may_be_uneven else f" on each of {tp} ranks"
            return f"expected {list(expected)}{where if tp > 1 else ''} by {origin}, found {list(found)}"
    return None


def _padding_warnings(arrangement: Arrangement) -> list[str]:
    spare = {
        (row.length - rows, rows)
        for row in arrangement.rows
        if row.padding and row.padding.trained and row.length
        if row.length > (rows := arrangement.weights[row.parts[0]].shape[row.axis])
    }
    return [
        f"dropped {count(number, 'row')} of padding after the vocabulary of {rows:,}, whatever they held"
        for number, rows in sorted(spare)
    ]


def _wrapper_warnings(remapped: Remapped) -> list[str]:
    origins = remapped.origins
    stripped = [name for name in origins.values() if _INNER_MODULE.search(name) and name not in origins]
    return (
        [f"took `module` for a wrapper in {some(stripped)}; --no-default-remap keeps it"] if stripped else []
    )


def _rename_warnings(remapped: Remapped, layout: Layout, recipe: Recipe) -> list[str]:
    """The rules run before the table is laid over the keys, and it may undo them."""
    if recipe.rename and not (remapped.before_rename or remapped.unused_rules):
        return ["--rename leaves every name as it was"]
    prefix = layout.table.prefix
    undone = [
        key
        for key, before in remapped.before_rename.items()
        if key not in remapped.origins and prefix + key in remapped.origins and before.endswith(prefix + key)
    ]
    if not undone:
        return []
    return [
        f"--rename takes `{prefix}` off {count(len(undone), 'key')}, and {layout.name} puts it back. "
        "To get just the names that the rules give, convert one rank with --source-layout plain"
    ]


def _restore_prefix(remapped: Remapped, layout: Layout, known: Collection[str]) -> Remapped:
    """Only where that makes the keys the table's: they are the same module's, saved one level down."""
    keys = [*remapped.origins, *remapped.dropped]
    has_prefix = any(key.startswith(layout.table.prefix) for key in keys)
    if has_prefix or not any(layout.table.prefix + key in known for key in keys):
        return remapped
    return remapped.renamed({key: layout.table.prefix + key for key in keys if key not in known})
