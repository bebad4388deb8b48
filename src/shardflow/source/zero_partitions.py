"""Finding each parameter in ZeRO's flat vectors, of which every rank has a partition."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from shardflow.errors import RequestError
from shardflow.index.boxes import Shape
from shardflow.index.chunks import Run, from_runs
from shardflow.index.entries import Entry, Index, Unreadable, Value, below, number_at, unfolded
from shardflow.index.stored import Stored
from shardflow.source.zero_states import ModelState, Shapes

MASTER = "fp32"
"""As a Universal Checkpoint names it, beside `exp_avg` and the like."""
ParameterStates = dict[str, dict[str, Entry]]
"""By a parameter's name, its master and each entry of the optimizer's state."""

_ROOT = "optimizer_state_dict"


@dataclass(frozen=True)
class Partition:
    """One rank's *_optim_states.pt."""

    name: str
    is_stage_3: bool
    world: set[int | None]
    """Each group's number of ranks."""
    states: dict[str, dict[str, Entry]]
    """By a group's number: its flat master, and what the optimizer keeps for that."""
    settings: Entry | None
    """The optimizer's `param_groups`, whose `params` are the numbers of those groups."""
    gaps: Index
    """By group and position, the elements that are skipped after a parameter."""
    places: Index
    """By group and name, where a parameter lies on this rank."""


def partition(name: str, index: Index) -> Partition:
    saved = dict(unfolded(below(index, _ROOT)))
    if any(path[:1] == ("ds_zero_partition_groups",) for path in saved):
        raise RequestError(f"{name} is of a run with expert parallelism (AutoEP), which is not read")
    masters = below(saved, "fp32_flat_groups")
    is_stage_3, inner = bool(masters), _ROOT if masters else "base_optimizer_state"
    optimizer = below(saved, inner)
    masters = masters or below(saved, "single_partition_of_fp32_groups")
    if not masters:
        raise RequestError(f"{name} holds no master weights, as a ZeRO optimizer saves them")
    states: dict[str, dict[str, Entry]] = {".".join(group): {MASTER: each} for group, each in masters.items()}
    # An elastic checkpoint has a plain list of the groups' states.
    for path, entry in (below(optimizer, "state") or optimizer).items():
        if len(path) > 1 and path[0] in states and path[1:] != (MASTER,):
            states[path[0]][".".join(path[1:])] = entry
    counts = below(saved, "partition_count")
    return Partition(
        name,
        is_stage_3,
        {number_at(counts, *path) for path in counts},
        states,
        index.get((_ROOT, inner, "param_groups")),
        below(saved, "param_alignment_paddings"),
        below(saved, "param_slice_mappings"),
    )


def parameter_states(model: ModelState, ranks: Sequence[Partition]) -> ParameterStates:
    """A moment that does not fit is unreadable. A master that does not fit is an error."""
    states: ParameterStates = defaultdict(dict)
    for group in dict.fromkeys([*model.groups, *ranks[0].states]):
        shapes = model.groups.get(group, {})
        for field in ranks[0].states.get(group, [MASTER]):
            entries = [rank.states.get(group, {}).get(field) for rank in ranks]
            if field != MASTER and all(map(_is_scalar, entries)):
                found: Mapping[str, Entry] | str = dict.fromkeys(shapes, _agreed(field, entries, ranks))
            else:
                # With round-robin gradients, the places on record are those from before the shuffle.
                has_places = field == MASTER and not model.is_round_robin
                found = _cut(entries, shapes, group, ranks, has_places)
            if isinstance(found, str) and field == MASTER:
                raise RequestError(
                    f"the master weights of group {group} do not fit the model's file: {found}"
                )
            for name in shapes:
                states[name][field] = Unreadable(found) if isinstance(found, str) else found[name]
    return dict(states)


def _is_scalar(entry: Entry | None) -> bool:
    return isinstance(entry, Value) or (isinstance(entry, Stored) and not entry.shape)


def _agreed(field: str, entries: Sequence[Entry | None], ranks: Sequence[Partition]) -> Entry:
    """Only the step can show that a save died over an older one."""
    assert entries[0] is not None
    if field == "step":
        steps = [
            each.file.read(each.offset, each.nbytes) if isinstance(each, Stored) else each for each in entries
        ]
        for rank, step in zip(ranks, steps, strict=True):
            if step != steps[0]:
                raise RequestError(f"{rank.name} was saved at another step than {ranks[0].name}")
    return entries[0]


def _cut(
    entries: Sequence[Entry | None], shapes: Shapes, group: str, ranks: Sequence[Partition], has_places: bool
) -> dict[str, Entry] | str:
    """Or why they cannot be."""
    vectors = as_vectors(entries)
    if vectors is None:
        return "it is not one flat vector of one dtype on every rank"
    if ranks[0].is_stage_3:
        runs = interleaved_runs(vectors, shapes)
    else:
        gaps = [number_at(ranks[0].gaps, group, str(position)) or 0 for position in range(len(shapes))]
        runs = _consecutive_runs(vectors, shapes, gaps)
        if has_places and not isinstance(runs, str):
            runs = next(_misplaced(runs, vectors, group, ranks), runs)
    if isinstance(runs, str):
        return runs
    return {name: from_runs(vectors[0], shapes[name], runs[name]) for name in shapes}


def as_vectors(entries: Sequence[Entry | None]) -> list[Stored] | None:
    vectors = [
        each for each in entries if isinstance(each, Stored) and len(each.shape) == 1 and each.contiguous
    ]
    return vectors if len(vectors) == len(entries) and len({each.dtype for each in vectors}) == 1 else None


def interleaved_runs(vectors: Sequence[Stored], shapes: Mapping[str, Shape]) -> dict[str, list[Run]] | str:
    """Stage 3: every rank has an equal share of each parameter. The last shares are padded."""
    runs, start = {}, 0
    for name, shape in shapes.items():
        size = math.prod(shape)
        share = -(-size // len(vectors))
        lengths = (min(share, size - rank * share) for rank in range(len(vectors)))
        runs[name] = [Run(vector, start, n) for vector, n in zip(vectors, lengths, strict=True) if n > 0]
        start += share
    odd = next((vector for vector in vectors if vector.shape != (start,)), None)
    return runs if odd is None else f"{odd.file.name} should have {start:,} values, but has {odd.shape[0]:,}"


def _consecutive_runs(
    vectors: Sequence[Stored], shapes: Shapes, gaps: Sequence[int]
) -> dict[str, list[Run]] | str:
    """Stages 1 and 2: parameters follow each other through the ranks. The last padding may be cut off."""
    lengths = [vector.shape[0] for vector in vectors]
    bounds = [0, *itertools.accumulate(lengths)]
    needed, multiple = sum(map(math.prod, shapes.values())) + sum(gaps), 2 * len(vectors)
    share = -(-needed // multiple) * 2
    is_cut_evenly = all(n == share or stop >= needed for n, stop in zip(lengths, bounds[1:], strict=True))
    if not (needed <= bounds[-1] <= share * len(vectors) and is_cut_evenly and max(lengths) <= share):
        return f"it needs {needed:,} values, {share:,} on a rank, but the ranks have {lengths[:8]}"
    runs, start = {}, 0
    for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
        stop = start + math.prod(shape)
        runs[name] = [
            Run(
                vectors[rank],
                max(start - bounds[rank], 0),
                min(stop, bounds[rank + 1]) - max(start, bounds[rank]),
            )
            for rank in range(bisect.bisect_right(bounds, start) - 1, bisect.bisect_left(bounds, stop))
            if start < stop
        ]
        start = stop + gap
    return runs


def _misplaced(
    runs: Mapping[str, list[Run]], vectors: Sequence[Stored], group: str, ranks: Sequence[Partition]
) -> Iterator[str]:
    """Each rank also records where its parameters lie, which shows ranks or names in another order."""
    for rank, vector in zip(ranks, vectors, strict=True):
        for path, entry in below(rank.places, group).items():
            if isinstance(entry, Value) and entry.fields:
                name, fields = ".".join(path), entry.fields()
                stated = number_at(fields, "start"), number_at(fields, "numel")
                found = [(run.start, run.length) for run in runs.get(name, ()) if run.vector is vector]
                if stated[1] and found != [stated]:
                    yield f"{rank.name} has {name} elsewhere than its order gives"
