"""Training state as a Universal Checkpoint, which DeepSpeed loads at any number of ranks."""

from shardflow.formats.opcodes import Size
from shardflow.formats.torch_writer import Held
from shardflow.index.dtypes import DTYPES
from shardflow.source.zero_files import MODEL_FILE, UNIVERSAL_FOLDER, UNIVERSAL_POINTER
from shardflow.source.zero_partitions import MASTER
from shardflow.storage.folder import is_inner_path, is_plain_name
from shardflow.training.resumption import Resumption, Transfer
from shardflow.training.settings import is_deepspeeds, scheduler_for
from shardflow.training.slots import carry_optimizer, state_key
from shardflow.wording import some

_VERSION = "0.20.4"
"""That of the DeepSpeed whose files these imitate. It insists on one."""
_USAGE = (
    'To resume with an optimizer of the same groups: set "checkpoint": {{"load_universal": true}}, and call '
    "engine.load_checkpoint({!r}). ZeRO stage 3 needs DeepSpeed 0.20.4 or later."
)


def for_deepspeed(transfer: Transfer) -> Resumption:
    slots, saved, after = transfer.slots, transfer.saved, transfer.slots.after
    rows = {row.key: row for row in after.rows if not row.tied}
    optimizer = carry_optimizer(slots, saved, transfer.names, list(rows.values()), is_cut=True)
    slots.read_masters(MASTER)

    step = f"global_step{saved.counters['step']}"
    trained = [name for group in optimizer.groups for name in group.members]
    files: dict[str, object] = {}
    for name in trained:
        master = slots.write(rows[name], MASTER, state_key(name, MASTER), DTYPES["float32"])
        for slot, value in ({MASTER: master} | optimizer.state.get(name, {})).items():
            path = f"{step}/{UNIVERSAL_FOLDER}/{name}/{slot}.pt"
            files[path] = value if slot == "step" else {"param": value}
            if not (is_plain_name(name) and is_plain_name(slot) and is_inner_path(path)):
                slots.problems.append((name, "DeepSpeed would need a folder of this name"))
    files[f"{step}/{UNIVERSAL_FOLDER}/optimizer_state.pt"] = {
        "ds_version": _VERSION,
        "param_groups": [g.settings | {"params": [n]} for n, g in enumerate(optimizer.groups)],
        "param_group_param_names": [list(group.members) for group in optimizer.groups],
    }
    torchs = scheduler_for(saved, optimizer.groups, range(len(optimizer.groups)))
    owners = {row.parts: key for key, row in rows.items()}
    files[f"{step}/{MODEL_FILE}"] = {
        "module": {row.key: Held(row.key) for row in after.rows},
        "param_shapes": [
            {key: Size(after.stored_shape(rows[key])) for key in g.members} for g in optimizer.groups
        ],
        "shared_params": {
            row.key: owners[row.parts] for row in after.rows if row.tied and row.parts in owners
        },
        "optimizer": None,
        "lr_scheduler": saved.scheduler if is_deepspeeds(saved) else torchs,
        "global_steps": saved.counters["step"],
        "skipped_steps": saved.counters.get("skipped_steps", 0),
        **{name: saved.counters[name] for name in ["global_samples"] if name in saved.counters},
        "dp_world_size": 1,
        "mp_world_size": 1,
        "ds_version": _VERSION,
    }
    others = sorted(rows.keys() - set(trained))
    warning = f"DeepSpeed may restore only what is trained. Load these yourself: {some(others)}"
    return Resumption(
        _USAGE, files, {UNIVERSAL_POINTER: step.encode()}, warnings=(warning,) if others else ()
    )
