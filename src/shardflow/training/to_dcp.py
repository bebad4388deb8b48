"""Training state in DCP: nested as `get_state_dict` gives it, or flattened as torchtitan keeps it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardflow.formats import torch_writer
from shardflow.formats.torch_writer import Held
from shardflow.index.dtypes import PICKLED
from shardflow.index.entries import ListIndex, Path
from shardflow.index.key_names import without_wrappers
from shardflow.layouts.table import Form, Row
from shardflow.layouts.torchtitan import TORCHTITAN
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.tabulation import table
from shardflow.training.resumption import Resumption, Transfer
from shardflow.training.settings import completed, scheduler_for
from shardflow.training.slots import Slots, carry_optimizer
from shardflow.wording import some

_NESTED_USAGE = """To resume at any mesh, with an optimizer of the same groups (NUMBER):
  state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
  dcp.load(state, checkpoint_id={!r})
  set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])"""
_IDLE = (
    "these have no state, as if they never had a gradient, so dcp.load needs "
    "DefaultLoadPlanner(allow_partial_load=True): {}"
)
_TITAN_USAGE = (
    "To resume, make {} the folder step-STEP among torchtitan's checkpoints, and add dataloader to its "
    "exclude_from_loading. It takes each group's settings from the group's first parameter."
)


def for_get_state_dict(transfer: Transfer) -> Resumption:
    slots, saved, weights = transfer.slots, transfer.saved, transfer.slots.after.rows
    optimizer = carry_optimizer(slots, saved, transfer.names, _untied(weights), transfer.is_sharded)
    groups = [
        completed(group.settings) | {"params": list(group.members), "param_names": list(group.members)}
        for group in optimizer.groups
    ]
    state: dict[str, object] = {"optimizer": {"state": optimizer.state, "param_groups": groups}}
    state |= {"step": saved.counters["step"], "ema": _nested_emas(transfer, weights)}
    state |= {"lr_scheduler": scheduler_for(saved, optimizer.groups, range(len(groups)))}
    slots.after = replace(slots.after, rows=tuple(replace(row, key=f"model.{row.key}") for row in weights))
    paths = _stored(slots, state) | {f"model.{row.key}": ("model", row.key) for row in weights}
    idle = [key for group in optimizer.groups for key in group.members if key not in optimizer.state]
    warnings = (_IDLE.format(some(idle)),) if idle and optimizer.state else ()
    return Resumption(_NESTED_USAGE.replace("NUMBER", str(len(groups))), paths=paths, warnings=warnings)


def for_torchtitan(transfer: Transfer) -> Resumption:
    slots, saved, after = transfer.slots, transfer.saved, transfer.slots.after
    fused = [] if after.form.options.get("names") else fused_attention(slots.mapped)
    covered = {part for row in fused for part in row.parts}
    parameters = [*(row for row in _untied(after.rows) if row.parts[0] not in covered), *fused]
    optimizer = carry_optimizer(slots, saved, transfer.names, parameters, transfer.is_sharded)
    flat = {f"state.{key}.{name}": each for key, own in optimizer.state.items() for name, each in own.items()}
    for group in optimizer.groups:
        settings = completed(group.settings).items()
        flat |= {f"param_groups.{key}.{name}": each for key in group.members for name, each in settings}
    counters = {"step": saved.counters["step"], "ntokens_seen": saved.counters.get("ntokens_seen", 0)}
    scheduler = scheduler_for(saved, optimizer.groups[:1], [0])
    state: dict[str, object] = {"optimizer": flat, "train_state": counters, "lr_scheduler": scheduler}
    paths = _stored(slots, state | {"ema": _titans_emas(transfer, parameters)})
    warnings = (
        ()
        if "ntokens_seen" in saved.counters
        else ("the source does not count tokens, so ntokens_seen is 0",)
    )
    return Resumption(_TITAN_USAGE.replace("STEP", str(counters["step"])), paths=paths, warnings=warnings)


def fused_attention(mapped: MappedSource) -> list[Row]:
    """torchtitan 0.3 saves the weights of query, key and value apart, although they are one parameter."""
    if (model := mapped.identity.model) is None or not TORCHTITAN.holds(model.family):
        return []
    rows = table(TORCHTITAN, model, Form(chunked=True, options={"names": "fused"}))
    return [row for row, _ in rows if ".wqkv." in row.key]


def _untied(rows: Sequence[Row]) -> list[Row]:
    """An optimizer knows a tied weight by its first name."""
    return [row for row in rows if not row.tied]


def _nested_emas(transfer: Transfer, weights: Sequence[Row]) -> dict[str, object]:
    """Each is a state dict. Those that have names lie under them."""
    nested: dict[str, object] = {}
    for ema in transfer.saved.emas:
        prefix, slot = f"ema.{ema}." if ema else "ema.", _read_ema(transfer, ema)
        rows = [row for row in weights if transfer.slots.has(row, slot)]
        own = {row.key: transfer.slots.write(row, slot, prefix + row.key) for row in rows}
        nested |= {ema: own} if ema else own
    return nested


def _titans_emas(transfer: Transfer, parameters: Sequence[Row]) -> dict[str, Held]:
    """It asks for each by its decay, so one without a name cannot cross."""
    flat = {}
    for ema in filter(None, transfer.saved.emas):
        slot = _read_ema(transfer, ema)
        for row in (row for row in parameters if transfer.slots.has(row, slot)):
            key = f"state.{row.key}.ema_params.{ema}"
            flat[key] = transfer.slots.write(row, slot, f"ema.{key}")
    return flat


def _read_ema(transfer: Transfer, ema: str) -> str:
    """Returns its slot."""
    slots, slot = transfer.slots, f"ema{ema}"
    for name, (origin, tensor) in transfer.saved.emas[ema].items():
        row = transfer.names.get(without_wrappers(name))
        if row and not slots.has(row, slot) and tensor.shape == slots.mapped.arrangement.stored_shape(row):
            slots.read(row, slot, origin, tensor)
    return slot


def _stored(slots: Slots, state: dict[str, object]) -> dict[str, Path]:
    """Each plain value becomes an item of its own. Returns the nesting of all keys."""
    paths = {}
    for path, value in _items((), state):
        paths[key := ".".join(path)] = path
        if not isinstance(value, Held):
            data = torch_writer.small(value)
            slots.constant(key, PICKLED, (len(data),), data)
    return paths


def _items(path: Path, value: object) -> Iterator[tuple[Path, object]]:
    """As DCP takes a state dict apart: it opens every dict, and the lists that hold one."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _items((*path, str(name)), inner)
    elif isinstance(value, list) and any(isinstance(inner, dict) for inner in value):
        for position, inner in enumerate(value):
            yield from _items((*path, ListIndex(position)), inner)
    else:
        yield path, value
