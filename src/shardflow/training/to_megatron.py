"""Training state as Megatron's distributed optimizer loads it at any mesh: its type `fully_reshardable`."""

from collections.abc import Iterator, Mapping, Sequence

from shardflow.formats import torch_writer
from shardflow.index.dtypes import DTYPES
from shardflow.layouts.megatron_job import COMMON, COUNTERS, TRACKER, iteration_folder
from shardflow.training.from_megatron import MOMENTS, SCHEDULER, decays
from shardflow.training.resumption import Resumption, Transfer
from shardflow.training.saved_state import Settings
from shardflow.training.slots import Trained, trained_rows
from shardflow.wording import Problem, some

_TYPE, _MASTER = "fully_reshardable", "param"
_CONTENT = {
    "distrib_optim_sharding_type": _TYPE,
    "singleton_local_shards": False,
    "chained_optim_avoid_prefix": True,
}
_SHARED = ("lr", "initial_lr", "min_lr", "betas", "eps")
"""Megatron has one of each for all parameters."""
_SCHEDULE = ("max_lr", "min_lr", "lr_warmup_steps", "lr_decay_steps", "lr_decay_style")
_NEEDS_BATCH = "Megatron's scheduler counts samples, and the source only steps. Give --global-batch-size"


def for_megatron(transfer: Transfer) -> Resumption:
    slots, saved, after = transfer.slots, transfer.saved, transfer.slots.after
    weights = [row for row in after.rows if not row.tied]
    trained = trained_rows(slots, saved, transfer.names, weights, is_cut=True)
    if faults := list(_faults(trained)):
        slots.problems += faults
        return Resumption("")
    slots.read_masters(_MASTER)
    for each in trained:
        for slot in (_MASTER, *MOMENTS):
            slots.write(each.row, slot, f"optimizer.state.{slot}.{each.row.key}", DTYPES["float32"])

    spared = [each for each in trained if not decays(each.row, after)]
    decayed = [each for each in trained if decays(each.row, after)] or spared
    slots.problems += [*_differences(_SHARED, trained), *_differences(["weight_decay"], decayed)]
    settings = _settings(decayed[0], transfer.recipe.min_lr)
    scheduler, schedule_flags = _scheduler(transfer, settings)
    step = saved.counters["step"]
    common = {
        **COUNTERS,
        "iteration": step,
        "content_metadata": _CONTENT,
        "optimizer": _optimizer(settings, after.form.ep > 1),
        SCHEDULER: scheduler,
    }
    folder = iteration_folder(step)
    return Resumption(
        _usage(settings, schedule_flags, transfer),
        small_files={f"{folder}/{COMMON}": torch_writer.small(common), TRACKER: str(step).encode()},
        warnings=tuple(_warnings(transfer, trained, spared)),
        folder=f"{folder}/",
        follows_usage=True,
    )


def _faults(trained: list[Trained]) -> Iterator[Problem]:
    if not trained:
        yield "the optimizer has no parameters"
    for each in trained:
        if sorted(each.state.tensors) != sorted(MOMENTS) or each.state.step is None:
            found = some(each.state.tensors) or "none"
            yield each.row.key, f"Megatron needs Adam's step and two moments, but it has {found}"
        elif each.state.step != trained[0].state.step:
            yield each.row.key, f"Megatron has one step for all, but it differs from {trained[0].row.key}'s"
        elif each.settings.get("maximize") or not _has_rates(each.settings):
            yield "Megatron's Adam needs numbers for its rates and its weight decay, and cannot maximize"


def _has_rates(settings: Settings) -> bool:
    others = (settings.get(name, 0) for name in ("initial_lr", "min_lr", "weight_decay"))
    return all(isinstance(each, int | float) for each in (settings.get("lr"), *others))


def _differences(names: Sequence[str], trained: list[Trained]) -> Iterator[Problem]:
    first = trained[0]
    for other in {each.group: each for each in trained}.values():
        if differing := [name for name in names if other.settings.get(name) != first.settings.get(name)]:
            pair = f"{first.row.key} and {other.row.key}"
            yield f"Megatron has one {some(differing)} for {pair}, but theirs differ"


def _settings(example: Trained, min_lr: float | None) -> Settings:
    own = example.settings
    return {
        **{name: own[name] for name in ("lr", "betas", "eps") if name in own},
        "weight_decay": own.get("weight_decay", 0.0),
        "bias_correction": own.get("bias_correction", True),
        "max_lr": own.get("initial_lr", own["lr"]),
        "min_lr": own.get("min_lr", 0.0) if min_lr is None else min_lr,
        "step": example.state.step,
    }


def _optimizer(settings: Settings, has_expert_ranks: bool) -> Mapping[object, object]:
    """Megatron looks its groups up by their marks, and passes over those that it does not have."""

    def part(is_the_experts: bool) -> Mapping[object, object]:
        marks = {"lr_mult": 1.0, "is_decoupled_lr": False, "default_config": True}
        marks |= {"is_expert_parallel": is_the_experts}
        decayed = settings | marks | {"wd_mult": 1.0}
        groups = [decayed, decayed | {"wd_mult": 0.0, "weight_decay": 0.0}]
        return {"optimizer": {"param_groups": groups}, "param_state_sharding_type": _TYPE}

    return {0: part(False), 1: part(True)} if has_expert_ranks else part(False)


def _scheduler(transfer: Transfer, settings: Settings) -> tuple[Settings, str]:
    """And the flags that go with it. Another trainer's schedule is left empty, so that a job must give it."""
    saved, batch = transfer.saved, transfer.recipe.global_batch_size
    samples = saved.counters["step"] * batch if batch else saved.counters.get("global_samples")
    if samples is None:
        transfer.slots.problems.append(_NEEDS_BATCH)
    if saved.scheduler and "num_steps" in saved.scheduler and not batch and transfer.recipe.min_lr is None:
        return saved.scheduler, "--use-checkpoint-opt-param-scheduler"
    flags = f"--override-opt-param-scheduler --weight-decay {settings['weight_decay']}, and your schedule"
    return dict.fromkeys(_SCHEDULE) | {"num_steps": samples}, flags


def _usage(settings: Settings, schedule_flags: str, transfer: Transfer) -> str:
    form, model = transfer.slots.after.form, transfer.slots.mapped.identity.model
    flags = (
        f"--use-distributed-optimizer --no-load-rng --lr {settings['max_lr']} --min-lr {settings['min_lr']}"
    )
    usage = f"To resume, add {flags} {schedule_flags}. It skips iterations times --global-batch-size samples."
    if model and model.experts:
        usage += f" Expert parallelism must stay {'on' if form.ep > 1 else 'off'}."
    return f"{usage}\nThis is tested with megatron-core on a CPU. Megatron-LM's own script is unproven."


def _warnings(transfer: Transfer, trained: list[Trained], spared: list[Trained]) -> Iterator[str]:
    if decayed := [each.row.key for each in spared if each.settings.get("weight_decay")]:
        yield f"Megatron gives norms and biases no weight decay, but the source gave it to {some(decayed)}"
    with_decay = [each.settings for each in trained if each.settings.get("weight_decay")]
    if any(settings.get("decoupled_weight_decay") is False for settings in with_decay):
        yield "the source's settings do not decouple the weight decay, as Megatron's Adam does"
    have_state = {each.row.key for each in trained}
    rows = (row for row in transfer.slots.after.rows if not (row.tied or row.key.endswith("expert_bias")))
    if frozen := [row.key for row in rows if row.key not in have_state]:
        yield f"these were not trained, and must be frozen to resume: {some(frozen)}"
