"""Laying a layout's table over a checkpoint's keys. Whatever does not fit is reported, all at once."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardflow.identify import Identity, key_pattern
from shardflow.index import Rank, Tensor
from shardflow.key_rules import is_adapter, matches
from shardflow.keymap import Arrangement, Weight, extra_row
from shardflow.layouts.table import COPY, Layout, Row
from shardflow.model import Axis, Model
from shardflow.recipe import Recipe, parse_split
from shardflow.remap import Remapped
from shardflow.wording import Problem, some

_INNER_MODULE = re.compile(r"(?<!^model)(?<!^state_dict)(?<!^module)\.module\.")
TIED = "dropped: tied to"
_Entry = tuple[Row, dict[str, tuple[Axis, ...]]]


@dataclass(frozen=True)
class Bound:
    """A source with its layout's table laid over it."""

    identity: Identity
    remapped: Remapped
    """With the layout's prefix restored and tied tensors settled."""
    arrangement: Arrangement
    unknown: tuple[str, ...]
    """Keys with no rule. They are arranged as copies, which is right only on one rank."""
    problems: list[Problem]
    warnings: list[str]


def table(layout: Layout, model: Model | None) -> Iterator[_Entry]:
    """The layout's rows for the tensors that the model has, layer by layer, each with its parts' axes."""
    if model is None:
        return
    tensors = model.tensors()
    for row in layout.rows(model):
        if all(part in tensors for part in row.parts):
            for layer in map(str, range(model.layers if "{i}" in row.key else 1)):
                axes = {part.replace("{i}", layer): tensors[part] for part in row.parts}
                yield replace(row, key=row.key.replace("{i}", layer), holds=tuple(axes)), axes


def bind(identity: Identity, remapped: Remapped, recipe: Recipe, recorded: dict[str, int | None]) -> Bound:
    """`recorded` holds the splits that the source's own manifest gives for keys outside the table."""
    layout, model, tp = identity.layout, identity.model, len(remapped.ranks)
    known = {row.key: (row, axes) for row, axes in table(layout, model)}
    if model is not None:
        remapped = _settle_tie(_restore_prefix(remapped, layout, known), model, known)
    patterns = [key_pattern(row, layout) for row in layout.rows(model)] if model else []
    rules = _UserRules(recipe)
    rows, unknown = [], []
    weights: dict[str, Weight] = {}
    problems = list(remapped.problems)
    for key, tensor in remapped.ranks[0].items():
        if key in known:
            row, axes = known[key]
        else:
            if any(pattern.fullmatch(key) for pattern in patterns):
                problems.append((key, f"the model in {identity.origin} has no such tensor"))
            usual = [split for glob, split in layout.extras.items() if model and matches(key, glob)]
            splits = rules.splits(key, tensor, problems) or usual or rules.otherwise
            if key in recorded:
                if rules.splits(key, tensor, []) not in ([], [recorded[key]]):
                    fact = "copied" if recorded[key] is None else f"split on dim {recorded[key]}"
                    problems.append(
                        (key, f"its manifest says it was {fact}. To change that, merge to one rank first")
                    )
                splits = [recorded[key]]
            if not splits:
                unknown.append(key)
            row = extra_row(key, splits[0] if splits and splits[0] in range(len(tensor.shape)) else COPY)
            axes = {row.parts[0]: _own_axes(tensor, row.split, tp)}
        rows.append(row)
        weights |= {part: Weight(part_axes, tensor.dtype) for part, part_axes in axes.items()}
    problems += [f"{rule} matches no key that needs a rule" for rule in rules.unused]

    arrangement = Arrangement(layout, tp, tuple(rows), weights)
    for row in rows:
        found, expected = remapped.ranks[0][row.key].shape, arrangement.stored_shape(row)
        if fault := uneven(arrangement, row, tp):
            problems.append((row.key, f"the source has {tp} ranks, but {fault}"))
        elif found != expected:
            each = f" on each of {tp} ranks" if tp > 1 else ""
            problems.append(
                (row.key, f"expected {list(expected)}{each} by {identity.origin}, found {list(found)}")
            )
        elif row.order and row.order.period % 2:
            problems.append((row.key, f"a head of {row.order.period} rows has no rotary pairs"))

    optional = model is not None and not model.has_head
    absent = [key for key, (row, _) in known.items() if key not in remapped.origins]
    absent = [key for key in absent if not (optional and known[key][0].parts == ("head",))]
    problems += [(key, "missing") for key in absent if key not in remapped.dropped]
    warnings = []
    if lost := [key for key in absent if key in remapped.dropped]:
        warnings.append(f"the model is not whole without the dropped {some(lost)}")
    if model is None and (nested := [o for o in remapped.origins.values() if _INNER_MODULE.search(o)]):
        stripped = [origin for origin in nested if origin not in remapped.origins]
        warnings += (
            [f"took `module` for a wrapper in {some(stripped)}; --no-default-remap keeps it"]
            if stripped
            else []
        )
    adapters = [key for key in unknown if is_adapter(key) or ".base_layer." in key]
    if layout.families:
        problems += [(key, "part of a LoRA adapter; merge it into the weights first") for key in adapters]
    elif adapters:
        warnings.append(f"LoRA adapters are carried over, not merged into the weights: {some(adapters, 2)}")
    return Bound(identity, remapped, arrangement, tuple(unknown), problems, warnings)


def uneven(arrangement: Arrangement, row: Row, tp: int) -> str | None:
    """Why a row cannot be split `tp` ways, if it cannot."""
    if row.split is not None and not row.padded:
        for part in row.parts:
            axis = arrangement.weights[part].axes[row.split]
            if axis.count % tp:
                return f"{axis.count} {axis.noun} do not divide by {tp}"
    return None


def _own_axes(tensor: Tensor, split: int | None, tp: int) -> tuple[Axis, ...]:
    nouns = ("rows", "columns") if len(tensor.shape) <= 2 else ()
    return tuple(
        Axis(n * tp if axis == split else n, nouns[axis] if nouns else f"entries of dim {axis}")
        for axis, n in enumerate(tensor.shape)
    )


class _UserRules:
    """--split and --replicate. `--replicate '*'` yields to every other rule; other overlaps must agree."""

    def __init__(self, recipe: Recipe) -> None:
        self._rules: dict[str, tuple[str, int | None]] = {
            f"--split {r}": parse_split(r) for r in recipe.split
        }
        self._rules |= {f"--replicate {glob}": (glob, COPY) for glob in recipe.replicate}
        self.otherwise: list[int | None] = [COPY] if self._rules.pop("--replicate *", None) else []
        self.unused = dict.fromkeys(self._rules)

    def splits(self, key: str, tensor: Tensor, problems: list[Problem]) -> list[int | None]:
        found = {rule: split for rule, (glob, split) in self._rules.items() if matches(key, glob)}
        dims = len(tensor.shape)
        for rule, split in found.items():
            self.unused.pop(rule, None)
            if split is not None and (not -dims <= split < dims or tensor.dtype.packed_shape is not None):
                problems.append((key, f"{rule} does not fit its {tensor.dtype} {list(tensor.shape)}"))
        splits = list({split if split is None else split % max(dims, 1) for split in found.values()})
        if len(splits) > 1:
            problems.append((key, f"{' and '.join(found)} disagree"))
        return splits


def _rename(remapped: Remapped, names: dict[str, str | None]) -> Remapped:
    """None removes a key."""

    def moved(rank: Rank) -> Rank:
        return {new: tensor for key, tensor in rank.items() if (new := names.get(key, key)) is not None}

    origins = {
        new: origin for key, origin in remapped.origins.items() if (new := names.get(key, key)) is not None
    }
    dropped = frozenset(names.get(key) or key for key in remapped.dropped)
    return replace(remapped, ranks=list(map(moved, remapped.ranks)), origins=origins, dropped=dropped)


def _restore_prefix(remapped: Remapped, layout: Layout, known: dict[str, _Entry]) -> Remapped:
    """Only where that makes the keys the table's: they are the same module's, saved one level down."""
    keys = [*remapped.origins, *remapped.dropped]
    if any(key.startswith(layout.prefix) for key in keys) or not any(
        layout.prefix + key in known for key in keys
    ):
        return remapped
    return _rename(remapped, {key: layout.prefix + key for key in keys if key not in known})


def _settle_tie(remapped: Remapped, model: Model, known: dict[str, _Entry]) -> Remapped:
    """A tied table is written once, as the embedding, under whichever of its two names it was saved."""
    keys = {row.parts[0]: key for key, (row, _) in known.items()}
    embedding, head = keys["embedding"], keys["head"]
    if not model.tied or head not in remapped.origins:
        return remapped
    if embedding not in remapped.origins:
        return remapped if embedding in remapped.dropped else _rename(remapped, {head: embedding})
    if any(rank[head] != rank[embedding] for rank in remapped.ranks):
        return remapped
    left_out = remapped.left_out | {remapped.origins[head]: f"{TIED} {embedding}"}
    return replace(_rename(remapped, {head: None}), left_out=left_out)
