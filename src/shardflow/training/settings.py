"""The groups' settings and the scheduler's state, as another trainer needs them."""

from collections.abc import Sequence

from shardflow.training.saved_state import Group, SavedState, Settings

_TORCHS_ADAM = {
    "amsgrad": False,
    "maximize": False,
    "foreach": None,
    "capturable": False,
    "differentiable": False,
    "fused": None,
    "decoupled_weight_decay": False,  # AdamW turns it on as it loads
}
_BY_GROUP = ("lr_lambdas", "max_lrs", "min_lrs", "base_momentums", "max_momentums")


def completed(settings: Settings) -> Settings:
    """DCP fails on a setting that the checkpoint lacks, and other implementations of Adam have fewer."""
    usual = _TORCHS_ADAM if "betas" in settings else {}
    return usual | ({"initial_lr": settings["lr"]} if "lr" in settings else {}) | settings


def has_torch_scheduler(saved: SavedState) -> bool:
    """DeepSpeed's own schedulers keep other fields, which torch's would take without effect."""
    return isinstance((saved.scheduler or {}).get("last_epoch"), int)


def is_deepspeeds(saved: SavedState) -> bool:
    return "last_batch_iteration" in (saved.scheduler or {})


def scheduler_for(saved: SavedState, groups: Sequence[Group], origins: Sequence[int]) -> Settings:
    """For groups that have the settings of the source's groups with these numbers.

    It has at least the fields of a LambdaLR, which follow from the step and the groups."""
    scheduler = dict(saved.scheduler or {}) if has_torch_scheduler(saved) else {}
    for name in _BY_GROUP:
        if isinstance(value := scheduler.pop(name, None), list) and len(value) == len(saved.groups):
            scheduler[name] = [value[number] for number in origins]
    step, settings = (
        scheduler.get("last_epoch", saved.counters["step"]),
        [completed(g.settings) for g in groups],
    )
    usual = {
        "last_epoch": step,
        "_step_count": step + 1,
        "_is_initial": False,
        "_get_lr_called_within_step": False,
    }
    return (
        usual
        | scheduler
        | {
            "base_lrs": [each.get("initial_lr") for each in settings],
            "_last_lr": [each.get("lr") for each in settings],
            # A function is saved as None or as {}. DCP drops the second, but looks for the first.
            "lr_lambdas": [each or None for each in scheduler.get("lr_lambdas", [None] * len(groups))],
        }
    )
