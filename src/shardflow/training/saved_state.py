"""An optimizer's state, its scheduler and the counters, whichever trainer saved them."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from shardflow.errors import RequestError
from shardflow.index.entries import Entry, Index, Path, Unreadable, Value, below
from shardflow.index.tensors import OnDisk, locate_all
from shardflow.source.state_files import COUNTERS, STEP_COUNTERS, SavedTraining
from shardflow.training.plain_values import Scalar, by_first_step, plain, scalar
from shardflow.wording import some

Settings = dict[str, Any]
_TITANS_EMA = re.compile(r"state\.(?P<weight>.+)\.ema_params\.(?P<ema>\w+)")
_NAMED_EMA = re.compile(r"(?P<ema>(decay|half_life)_[0-9pem]+)\.(?P<weight>.+)")
_MEMBERS = ("params", "param_names")


@dataclass(frozen=True)
class Group:
    settings: Settings
    members: tuple[str, ...]
    """Its parameters' names, or their numbers."""


@dataclass(frozen=True)
class ParameterState:
    tensors: dict[str, tuple[str, OnDisk]] = field(default_factory=dict)
    """Such as the moments, each with its name in the source."""
    scalars: dict[str, object] = field(default_factory=dict)
    """Such as the step: a Scalar, or a plain value."""

    @property
    def step(self) -> int | None:
        step = self.scalars.get("step")
        number = step.number if isinstance(step, Scalar) else step
        return int(number) if isinstance(number, int | float) and math.isfinite(number) else None


@dataclass(frozen=True)
class SavedState:
    parameters: dict[str, ParameterState]
    groups: tuple[Group, ...]
    is_by_position: bool
    scheduler: Settings | None
    counters: dict[str, int]
    """`step` is always among them."""
    emas: dict[str, dict[str, tuple[str, OnDisk]]]
    """By torchtitan's name for each, such as decay_0p999, or else by none. Then by weight."""
    read: tuple[str, ...]
    """The source's names of the plain values that went into this."""
    unread: tuple[str, ...]
    """And of the entries that did not."""
    warnings: tuple[str, ...] = ()


def read_state(url: str, saved: SavedTraining, advice: str) -> SavedState:
    """`advice` is for a source without an optimizer."""
    optimizer, scheduler = _root(url, saved.index, "optim"), _root(url, saved.index, "sched")
    if optimizer is None:
        raise RequestError(f"{url} has no optimizer state", advice=advice)
    counters = _counters(saved.index)
    fields, groups, is_by_position = _optimizer(url, saved, optimizer)
    locate_all(entry for own in fields.values() for _, entry in own.values())
    parameters = {name: _parameter(own) for name, own in fields.items()}
    for group in groups:  # Apex keeps one step for a whole group
        if (step := group.settings.pop("step", None)) is not None:
            for name in filter(parameters.__contains__, group.members):
                parameters[name].scalars.setdefault("step", step)
    schedule = _scheduler(url, below(saved.index, *scheduler)) if scheduler else None
    if isinstance(peaks := (schedule or {}).get("base_lrs"), list) and len(peaks) == len(groups):
        for group, peak in zip(groups, peaks, strict=True):
            group.settings.setdefault("initial_lr", peak)
    taken = max((each.step or 0 for each in parameters.values()), default=0)
    counters.setdefault("step", taken or last_epoch(schedule) or 0)
    emas = _emas(saved)
    tensors = {origin for each in parameters.values() for origin, _ in each.tensors.values()}
    tensors |= {origin for ema in emas.values() for origin, _ in ema.values()}
    used = [optimizer, *filter(None, [scheduler])]
    rest = {path: origin for path, origin in saved.origins.items() if origin not in tensors}
    read = {
        path
        for path in rest
        if path[-1] in (*COUNTERS, "ntokens_seen") or any(path[: len(root)] == root for root in used)
    }
    return SavedState(
        parameters,
        groups,
        is_by_position,
        schedule,
        counters,
        emas,
        tuple(origin for path, origin in rest.items() if path in read),
        tuple(origin for path, origin in rest.items() if path not in read),
    )


def _emas(saved: SavedTraining) -> dict[str, dict[str, tuple[str, OnDisk]]]:
    emas: dict[str, dict[str, tuple[str, OnDisk]]] = defaultdict(dict)
    for path, entry in saved.index.items():
        if path[0] == "ema" and isinstance(entry, OnDisk):
            name = ".".join(path[1:])
            match = _TITANS_EMA.fullmatch(name) or _NAMED_EMA.fullmatch(name)
            ema, weight = (match["ema"], match["weight"]) if match else ("", name)
            emas[ema][weight] = saved.origins[path], entry
    return dict(emas)


def _root(url: str, index: Index, word: str) -> Path | None:
    """Lightning keeps a list of optimizers, and one of schedulers."""
    roots = {
        path[:2] if path[1:2] and path[1].isdigit() else path[:1]
        for path in index
        if word in path[0] and "." not in path[0]
    }
    if len(roots) > 1:
        names = some(sorted(map(".".join, roots)))
        raise RequestError(
            f"{url} has several optimizers or schedulers, and only one can be carried: {names}"
        )
    return next(iter(roots), None)


def _scheduler(url: str, index: Index) -> Settings | None:
    found = plain(index, "the scheduler")
    listed = found if isinstance(found, list) else [found]
    if len(listed) > 1:
        raise RequestError(f"{url} has {len(listed)} schedulers, and only one can be carried")
    return next((each for each in listed if isinstance(each, dict) and each), None)


def last_epoch(scheduler: object) -> int | None:
    """The step of one of torch's schedulers. A chained one has only those of its members."""
    if not isinstance(scheduler, dict):
        return None
    if isinstance(step := scheduler.get("last_epoch"), int):
        return step
    members = scheduler.get("_schedulers")
    return last_epoch(members[0]) if isinstance(members, list) and members else None


def _counters(index: Index) -> dict[str, int]:
    found = {}
    for path, entry in index.items():
        is_counter = path[0] in COUNTERS and len(path) == 1
        is_titans = path in (("train_state", "step"), ("train_state", "ntokens_seen"))
        number = plain({(): entry}, path[-1]) if is_counter or is_titans else None
        if isinstance(number, int | float) and 0 <= number < 1 << 63:
            found[path[-1]] = int(number)
    steps = [found.pop(name) for name in STEP_COUNTERS if name in found]
    return found | ({"step": steps[0]} if steps else {})


_Fields = dict[str, dict[str, tuple[str, Entry]]]
"""By parameter and field, each entry with its name in the source."""


def _optimizer(url: str, saved: SavedTraining, root: Path) -> tuple[_Fields, tuple[Group, ...], bool]:
    """As torch's `state_dict` gives it, or flattened into names with dots, as in torchtitan."""
    index = below(saved.index, *root)
    fields: _Fields = defaultdict(dict)
    settings: dict[str, Settings] = defaultdict(dict)
    for path, entry in index.items():
        kind, _, rest = ".".join(path).partition(".")
        name, _, own = rest.rpartition(".")
        if kind == "state" and len(path) > 3:
            raise RequestError(f"{saved.origins[*root, *path]} is nested state, as of a quantised optimizer")
        if kind == "state" and name:
            fields[name][own] = saved.origins[*root, *path], entry
        elif kind == "param_groups" and name and len(path) == 1 and own not in _MEMBERS:
            settings[name][own] = plain({(): entry}, path[0])
    if settings:
        return dict(fields), _by_settings(settings), False
    groups = plain(by_first_step(index).get("param_groups", {}), "param_groups")
    listed = list(groups.values()) if isinstance(groups, dict) else groups
    if not (isinstance(listed, list) and listed and all(map(_is_a_group, listed))):
        raise RequestError(f"the optimizer of {url} has no param_groups as torch saves them")
    if all(len(group.get("param_names", ())) == len(group["params"]) for group in listed):
        names = {
            str(n): str(name)
            for g in listed
            for n, name in zip(g["params"], g.get("param_names", ()), strict=True)
        }
        fields = {names.get(number, number): own for number, own in fields.items()}
        listed = [group | {"params": [names[str(n)] for n in group["params"]]} for group in listed]
    is_by_position = any(isinstance(member, int) for group in listed for member in group["params"])
    found = tuple(
        Group(
            {key: each for key, each in group.items() if key not in _MEMBERS},
            tuple(map(str, group["params"])),
        )
        for group in listed
    )
    return dict(fields), found, is_by_position


def _is_a_group(group: object) -> bool:
    return (
        isinstance(group, dict)
        and isinstance(group.get("params"), list)
        and isinstance(group.get("param_names", []), list)
    )


def _by_settings(settings: dict[str, Settings]) -> tuple[Group, ...]:
    """A flattened state has no groups, but each parameter's settings."""
    members: dict[str, list[str]] = defaultdict(list)
    for name, own in settings.items():
        members[repr(sorted(own.items()))].append(name)
    return tuple(Group(settings[names[0]], tuple(names)) for names in members.values())


def _parameter(fields: dict[str, tuple[str, Entry]]) -> ParameterState:
    state = ParameterState()
    for name, (origin, entry) in fields.items():
        if number := scalar(entry, origin):
            state.scalars[name] = number
        elif isinstance(entry, OnDisk):
            state.tensors[name] = origin, entry
        elif isinstance(entry, Value):
            state.scalars[name] = plain({(): entry}, origin)
        else:
            reason = entry.reason if isinstance(entry, Unreadable) else "it is one rank's share"
            raise RequestError(f"cannot read {origin}: {reason}")
    return state
