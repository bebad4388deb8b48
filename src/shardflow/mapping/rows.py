"""A table's keys written out as rows: one for each layer and expert, with its padding and its stage."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from shardflow.errors import RequestError
from shardflow.layouts.table import COPY, Form, Padding, Row, adjacent_pairs, expert_copy, stage_copy
from shardflow.mapping.key_faults import fault_of
from shardflow.models.family import Key, Tensor, Units, in_layer, names_of, of_expert
from shardflow.models.model import Axes, Axis, axis_of

Entry = tuple[Row, Axes]
"""A row, and the axes of each of its parts."""
_Place = tuple[int | None, int | None]
"""A layer and an expert."""


@dataclass(frozen=True)
class Placing:
    """How a layout spreads a model over groups of tensor-parallel ranks."""

    stages: Sequence[int] = ()
    """Of each layer. Empty where there are none."""
    counts_from_zero: bool = False
    """Each rank's file numbers its layers and experts anew."""
    ep_adds_ranks: bool = False
    """Every expert-parallel rank is a group of its own, with a copy of all that is no expert."""


def write_out(
    title: str, tensors: Iterable[Tensor], keys: Iterable[Key], form: Form, placing: Placing
) -> Iterator[Entry]:
    """Raises RequestError for a key that cannot hold its tensors."""
    axes: Axes = {}
    for tensor in tensors:
        axes |= dict.fromkeys(names_of(tensor), axes_of(tensor))
    for key in keys:
        checked = None
        for name, places in _instances(key).items():
            parts = [of_expert(in_layer(part, i), e) for i, e in places for part in key.holds]
            own = [axes.get(part) for part in parts]
            if own != checked and (fault := fault_of(key, own, form, placing.ep_adds_ranks)):
                raise RequestError(f"the table of {title} is not valid", [f"{name}: {fault}"])
            checked, held = own, {part: axes[part] for part in parts}
            row = _row(key, name, tuple(parts), held, form, placing)
            yield from ((placed, held) for placed in _placed(row, key, places, form, placing))


def axes_of(tensor: Tensor) -> tuple[Axis, ...]:
    return tuple(
        Axis(axis.count, axis.noun, axis.width, axis.shared)
        if isinstance(axis, Units)
        else axis_of(axis, number, len(tensor.shape))
        for number, axis in enumerate(tensor.shape)
    )


def _instances(key: Key) -> dict[str, list[_Place]]:
    """Layers or experts that share a name are stacked in it."""
    instances: dict[str, list[_Place]] = defaultdict(list)
    for layer in key.layers or [None]:
        name = in_layer(key.name, layer)
        for expert in range(key.experts) or [None]:
            instances[of_expert(name, expert)].append((layer, expert))
    return instances


def _row(
    key: Key,
    name: str,
    parts: tuple[str, ...],
    axes: Axes,
    form: Form,
    placing: Placing,
) -> Row:
    """Where the ranks of tp deal out the experts, as in vLLM, an expert is whole and its `split` is void."""
    leading = key.leading
    is_whole_expert = key.ep and form.ep > 1 and not placing.ep_adds_ranks
    split = COPY if is_whole_expert else key.split
    padding = Padding(**dict(key.pad)) if key.pad and split is not None else None
    return Row(
        name,
        parts,
        split,
        along=(key.along if key.split is None else key.split) if split is None else 0,
        order=adjacent_pairs(key.rotary.head) if key.rotary else None,
        ordered=key.rotary.parts if key.rotary else None,
        padding=padding,
        length=padding.length(axes[parts[0]][split or 0].length, form.tp, form.chunked) if padding else None,
        groups=None if is_whole_expert else key.groups,
        repeats=key.repeat and not is_whole_expert,
        may_be_uneven=key.uneven and not is_whole_expert,
        transposed=key.transposed,
        stack=math.prod(leading) if leading else 0,
        outer=leading[0] if len(leading) > 1 else 0,
        dealt=is_whole_expert or (key.ep and placing.ep_adds_ranks and form.chunked),
        tied=key.tied,
    )


def _placed(row: Row, key: Key, places: list[_Place], form: Form, placing: Placing) -> Iterator[Row]:
    """The row for each group of ranks that holds it."""
    if not placing.stages:
        yield row
        return
    if key.stage == "every" and not form.chunked:
        on_stages = [
            replace(row, key=stage_copy(row.key, n), stages=(n,), in_file=row.key) for n in range(form.pp)
        ]
    elif key.stage is not None:
        on_stages = [replace(row, stages=(form.pp - 1 if key.stage == "last" else 0,))]
    else:
        layers = dict.fromkeys(layer or 0 for layer, _ in places)
        stages = tuple(placing.stages[layer] for layer in layers)
        on_stages = [row if stages == row.stages else replace(row, stages=stages)]
    for each in on_stages:
        is_renumbered = placing.counts_from_zero and not form.chunked
        yield from _in_groups(each, key, places[0], form, placing) if is_renumbered else [each]


def _in_groups(row: Row, key: Key, place: _Place, form: Form, placing: Placing) -> Iterator[Row]:
    (layer, expert), (stage,) = place, row.stages
    groups = form.ep if placing.ep_adds_ranks else 1
    if layer is not None and key.stage is None:
        layer -= placing.stages.index(stage)
    if key.ep and expert is not None:
        group, expert = divmod(expert, -(-key.experts // groups))
        holders = {row.key: group}
    else:
        holders = {expert_copy(row.key, group): group for group in range(groups)}
    in_file = of_expert(in_layer(key.name, layer), expert)
    for name, group in holders.items():
        yield replace(row, key=name, in_file=in_file, stages=(stage * groups + group,))
