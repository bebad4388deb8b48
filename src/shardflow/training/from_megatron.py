"""Megatron's optimizer as a saved state. Its groups list no parameters: a rule says which they hold."""

from collections import defaultdict
from typing import Any

from shardflow.errors import RequestError
from shardflow.index.entries import Index, Path, inside, number_at, unfolded
from shardflow.index.tensors import OnDisk, locate_all
from shardflow.layouts.megatron_args import arguments_in
from shardflow.layouts.table import Row
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.keymap import Arrangement
from shardflow.source.megatron_state import SAVE_AGAIN
from shardflow.source.state_files import MegatronState, SavedTraining
from shardflow.training.plain_values import Scalar, plain
from shardflow.training.saved_state import Group, ParameterState, SavedState, Settings
from shardflow.wording import some

SCHEDULER = "opt_param_scheduler"
MOMENTS = ("exp_avg", "exp_avg_sq")
_MARKS = ("wd_mult", "lr_mult", "is_expert_parallel", "is_decoupled_lr", "default_config")
"""Megatron tells its groups apart by these."""
_OTHER_GROUPS = "its groups are not Megatron's usual two, and nothing tells which parameters they hold"
_REFUSED_ARGUMENTS = {
    "apply_wd_to_qk_layernorm": _OTHER_GROUPS,
    "no_weight_decay_cond_type": _OTHER_GROUPS,
    "embedding_init_method_std": _OTHER_GROUPS,
    "decoupled_lr": _OTHER_GROUPS,
    "use_precision_aware_optimizer": "its masters may be only the remainders of the weights",
}


def decays(row: Row, arrangement: Arrangement) -> bool:
    """Megatron spares biases, and whatever has one axis in a layer."""
    return len(arrangement.weights[row.parts[0]].axes) > 1 and not row.key.endswith(".bias")


def read_megatrons(url: str, saved: SavedTraining, state: MegatronState, mapped: MappedSource) -> SavedState:
    common = state.common
    arguments = arguments_in({("args", *path): each for path, each in inside(common, "args").items()})
    if not state.moments:
        raise RequestError(f"{url} has no optimizer state")
    if faults := _faults(state, arguments):
        raise RequestError(f"the optimizer of {url} cannot be carried over", faults)
    kind = _plain_at(common, "content_metadata", "distrib_optim_sharding_type")
    if kind not in (None, "fully_reshardable"):
        raise RequestError(f"the optimizer of {url} is not of the type fully_reshardable", advice=SAVE_AGAIN)

    locate_all(state.moments.values())
    paths = [("optimizer", *path) for path, _ in unfolded(inside(common, "optimizer"))]
    found = _groups(common, paths)
    step = _step(url, common, paths, found)
    parameters: dict[str, ParameterState] = defaultdict(lambda: ParameterState({}, {"step": Scalar.of(step)}))
    for (name, slot), entry in state.moments.items():
        assert isinstance(entry, OnDisk)
        parameters[name].tensors[slot] = state.origins[name, slot], entry
    rows = {mapped.remapped.origins[row.key]: row for row in mapped.arrangement.rows}
    members: dict[float, list[str]] = {1.0: [], 0.0: []}
    for name in filter(rows.__contains__, parameters):
        members[float(decays(rows[name], mapped.arrangement))].append(name)
    mode = {"decoupled_weight_decay": bool(arguments.get("decoupled_weight_decay", True))}
    groups = [Group(mode | _settings(url, found, share), tuple(own)) for share, own in members.items() if own]
    if any(group.get("wd_mult") not in (1.0, 0.0) for group in found):
        raise RequestError(f"the optimizer of {url} cannot be carried over", [_OTHER_GROUPS])

    scheduler = _plain_at(common, SCHEDULER)
    counters = {"step": number_at(inside(common, "iteration")) or step}
    if samples := number_at(inside(common, SCHEDULER, "num_steps")):
        counters["global_samples"] = samples
    unread = [
        *saved.origins.values(),
        *{"grad_scaler" for path in paths if "grad_scaler" in path},
    ]
    return SavedState(
        {name: own for name, own in parameters.items() if name in rows},
        tuple(groups),
        False,
        scheduler if isinstance(scheduler, dict) else None,
        counters,
        {},
        tuple(origin for place, origin in state.origins.items() if place not in state.moments),
        (*unread, *(state.origins[place] for place in state.moments if place[0] not in rows)),
    )


def _plain_at(index: Index, *path: str) -> object:
    return plain(own, ".".join(path)) if (own := inside(index, *path)) else None


def _faults(state: MegatronState, arguments: dict[str, Any]) -> list[str]:
    faults = [
        f"its args set {name}, so {why}" for name, why in _REFUSED_ARGUMENTS.items() if arguments.get(name)
    ]
    if others := sorted({slot for _, slot in state.moments} - set(MOMENTS)):
        faults.append(f"only Adam's state is read from Megatron, and this has {some(others)}")
    return faults


def _groups(common: Index, paths: list[Path]) -> list[Settings]:
    """With expert parallelism, the experts have an optimizer of their own."""
    places = dict.fromkeys(
        path[: path.index("param_groups") + 2] for path in paths if "param_groups" in path[:-1]
    )
    return [group for place in places if isinstance(group := _plain_at(common, *place), dict)]


def _step(url: str, common: Index, paths: list[Path], groups: list[Settings]) -> int:
    """Each group has it, except where torch's Adam runs without the distributed optimizer."""
    shared = [_plain_at(common, *path) for path in paths if path[-1] == "common_step"]
    own = [group["step"] for group in groups if "step" in group]
    first, *others = [*shared, *own] or [None]
    if not (isinstance(first, int | float) and 0 <= first < 1 << 31) or any(each != first for each in others):
        raise RequestError(f"the optimizer of {url} does not tell one step for all its parameters")
    return int(first)


def _settings(url: str, groups: list[Settings], share_of_decay: float) -> Settings:
    """In torch's terms."""
    alike = [
        {name: value for name, value in group.items() if name not in (*_MARKS, "step", "params")}
        for group in groups
        if group.get("wd_mult") == share_of_decay
    ]
    if not alike or any(other != alike[0] for other in alike):
        raise RequestError(f"the optimizer of {url} cannot be carried over", [_OTHER_GROUPS])
    settings = alike[0]
    if isinstance(settings.get("betas"), list):
        settings["betas"] = tuple(settings["betas"])
    return settings | ({"initial_lr": settings["max_lr"]} if "max_lr" in settings else {})
