"""The groups' settings and the scheduler's state, as another trainer needs them."""

from collections.abc import Sequence

from shardflow.training.saved_state import Group, SavedState, Settings, last_epoch

_TORCHS_ADAM = {
    "amsgrad": False,
    "maximize": False,
    "foreach": None,
    "capturable": False,
    "differentiable": False,
    "fused": None,
    "decoupled_weight_decay": False,  # AdamW turns it on as it loads
}
_BY_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "max_lrs", "min_lrs", "base_momentums", "max_momentums")


def completed(settings: Settings) -> Settings:
    """DCP fails on a setting that the checkpoint lacks, and other implementations of Adam have fewer."""
    usual = _TORCHS_ADAM if "betas" in settings else {}
    return usual | ({"initial_lr": settings["lr"]} if "lr" in settings else {}) | settings


def has_torch_scheduler(saved: SavedState) -> bool:
    """DeepSpeed's own schedulers keep other fields, which torch's would take without effect."""
    return last_epoch(saved.scheduler) is not None


def is_deepspeeds(saved: SavedState) -> bool:
    return "last_batch_iteration" in (saved.scheduler or {})


def assumed_peaks(saved: SavedState) -> list[object]:
    """The current rates of the groups that do not tell where their schedule started."""
    unknown = (group.settings for group in saved.groups if "initial_lr" not in group.settings)
    return list({repr(own["lr"]): own["lr"] for own in unknown if "lr" in own}.values())


def scheduler_for(saved: SavedState, groups: Sequence[Group], origins: Sequence[int]) -> Settings:
    """For groups that have the settings of the source's groups with these numbers.

    It has at least the fields of a LambdaLR, which follow from the step and the groups."""
    own = saved.scheduler if saved.scheduler and has_torch_scheduler(saved) else {}
    step = saved.counters["step"] if (found := last_epoch(own)) is None else found
    settings = [completed(group.settings) for group in groups]
    usual = {
        "last_epoch": step,
        "_step_count": step + 1,
        "_is_initial": False,
        "_get_lr_called_within_step": False,
    }
    regrouped = _regrouped(own, len(saved.groups), origins)
    return (
        usual
        | regrouped
        | {
            "base_lrs": [each.get("initial_lr") for each in settings],
            "_last_lr": [each.get("lr") for each in settings],
            "lr_lambdas": regrouped.get("lr_lambdas", [None] * len(groups)),
        }
    )


def _regrouped(scheduler: Settings, groups: int, origins: Sequence[int]) -> Settings:
    """A sequential or chained one holds others."""
    regrouped = {name: value for name, value in scheduler.items() if name not in _BY_GROUP}
    for name in _BY_GROUP:
        if isinstance(value := scheduler.get(name), list) and len(value) == groups:
            # A function is saved as None or as {}. DCP drops the second, but looks for the first.
            regrouped[name] = [None if value[number] == {} else value[number] for number in origins]
    if isinstance(members := scheduler.get("_schedulers"), list):
        regrouped["_schedulers"] = [
            _regrouped(each, groups, origins) if isinstance(each, dict) else each for each in members
        ]
    return regrouped
