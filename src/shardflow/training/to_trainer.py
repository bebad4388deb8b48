"""Training state as transformers' Trainer resumes from it."""

from shardflow.errors import RequestError
from shardflow.mapping.model_keys import transformers_rows
from shardflow.models.configs import as_json
from shardflow.models.skeleton import UnknownModelError
from shardflow.source.state_files import TRAINER_STATE
from shardflow.training.positions import live_model, trainers_groups
from shardflow.training.resumption import Resumption, Transfer
from shardflow.training.saved_state import Group
from shardflow.training.settings import assumed_peaks, completed, scheduler_for
from shardflow.training.slots import Optimizer, carry_optimizer
from shardflow.wording import Problem, some

_USAGE = "To resume, with VERSION: trainer.train(resume_from_checkpoint={!r}). It skips past batches."
_NEW_STATE = (
    f"{TRAINER_STATE} has only the step. Trainer may read logging_steps, eval_steps and save_steps from "
    "there, so add yours"
)


def for_trainer(transfer: Transfer) -> Resumption:
    slots, saved = transfer.slots, transfer.saved
    try:
        model = live_model(slots.mapped)
    except UnknownModelError as error:
        advice = "--format dcp needs no such order."
        raise RequestError(
            f"Trainer counts parameters in the model's order, but {error}", advice=advice
        ) from None
    rows = {row.key: row for row in reversed(list(transformers_rows(slots.mapped)))}
    parameters = [rows[name] for name in model.parameters if name in rows]
    optimizer = carry_optimizer(slots, saved, transfer.names, parameters, is_cut=False)
    trained = {name for group in optimizer.groups for name in group.members}
    order = trainers_groups({name: decays for name, decays in model.parameters.items() if name in trained})
    origins = [_origin(names, optimizer, slots.problems) for names in order]
    groups = [
        Group(optimizer.groups[n].settings, tuple(names)) for n, names in zip(origins, order, strict=True)
    ]
    numbers = {name: number for number, name in enumerate([*order[0], *order[1]])}
    content = {
        "state": {
            number: optimizer.state[name] for name, number in numbers.items() if name in optimizer.state
        },
        "param_groups": [
            completed(g.settings) | {"params": [numbers[name] for name in g.members]} for g in groups
        ],
    }
    own_state = transfer.source.training.trainer_state if transfer.source.training else None
    warnings = [] if own_state else [_NEW_STATE]
    if frozen := [name for name in model.parameters if name not in trained]:
        warnings.append(f"these were not trained, and must be frozen to resume: {some(frozen)}")
    # Trainer needs a number for the batch size, but only compares it with its own.
    new_state = as_json({"global_step": saved.counters["step"], "train_batch_size": 0})
    scheduler = scheduler_for(saved, groups, origins)
    if assumed_peaks(saved):  # it then keeps the rate in Trainer's own arguments
        del scheduler["base_lrs"]
    return Resumption(
        _USAGE.replace("VERSION", model.name.rpartition(" of ")[2]),
        # Without a scheduler's file, Trainer would silently start with a new optimizer.
        files={"optimizer.pt": content, "scheduler.pt": scheduler},
        small_files={TRAINER_STATE: own_state or new_state},
        warnings=tuple(warnings),
    )


def _origin(names: list[str], optimizer: Optimizer, problems: list[Problem]) -> int:
    """The group of the source whose settings all these parameters have."""
    wanted = set(names)
    numbers = [
        number for number, group in enumerate(optimizer.groups) if not wanted.isdisjoint(group.members)
    ]
    first, *others = (optimizer.groups[number] for number in numbers or [0])
    for other in others:
        differing = [
            name
            for name in first.settings | other.settings
            if first.settings.get(name) != other.settings.get(name)
        ]
        if differing:
            pair = (next(name for name in group.members if name in wanted) for group in (first, other))
            problems.append(
                f"Trainer has {' and '.join(pair)} in one group, but their {some(differing)} differ"
            )
    return numbers[0] if numbers else 0
