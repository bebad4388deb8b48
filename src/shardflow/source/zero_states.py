"""What DeepSpeed's pickles say, as plain records. A file that says anything else is refused."""

from collections import defaultdict
from dataclasses import dataclass

from shardflow.errors import RequestError
from shardflow.index.boxes import Shape, is_possible
from shardflow.index.entries import Entry, Index, Value, below, number_at, unfolded

Shapes = dict[str, Shape]
_PEAKS = {
    "WarmupLR": ("scheduler", "params", "warmup_max_lr"),
    "WarmupDecayLR": ("scheduler", "params", "warmup_max_lr"),
    "WarmupCosineLR": ("optimizer", "params", "lr"),
}
"""Where its config has each schedule's highest rate."""


@dataclass(frozen=True)
class ModelState:
    """A *_model_states.pt."""

    module: dict[str, Entry]
    """The state dict, in the dtype of training. In stage 3 its parameters are empty."""
    groups: dict[str, Shapes]
    """By a group's number, the trained parameters in the order in which they were flattened."""
    frozen: Shapes
    fragments: dict[str, Entry]
    """This rank's share of each frozen parameter."""
    buffers: set[str]
    aliases: dict[str, str]
    """For each further name of a tied parameter, its first."""
    world: int | None
    is_round_robin: bool
    progress: Index
    """The scheduler and the counters."""
    peak_rate: float | None
    """Of DeepSpeed's own schedule. Unlike torch's, it leaves none in the groups."""


def model_state(name: str, index: Index) -> ModelState:
    if number_at(index, "mp_world_size") not in (None, 1):
        raise RequestError(f"{name} is of a run with tensor or pipeline parallelism, which is not read")
    if any(path for path, _ in unfolded(below(index, "ds_autoep_layers"))):
        raise RequestError(f"{name} is of a run with expert parallelism (AutoEP), which is not read")
    groups: dict[str, Shapes] = defaultdict(dict)
    for (*number, key), shape in _shapes(name, below(index, "param_shapes")).items():
        groups["".join(number) or "0"][key] = shape
    return ModelState(
        module=_by_name(below(index, "module")),
        groups=dict(groups),
        frozen={
            path[-1]: shape for path, shape in _shapes(name, below(index, "frozen_param_shapes")).items()
        },
        fragments=_by_name(below(index, "frozen_param_fragments")),
        buffers=set(_texts(below(index, "buffer_names")).values()),
        aliases=_texts(below(index, "shared_params")),
        world=number_at(index, "dp_world_size"),
        is_round_robin=any(
            path[-1:] == ("round_robin_gradients",) and isinstance(entry, Value) and entry.content
            for path, entry in unfolded(below(index, "ds_config"))
        ),
        progress={
            path: entry
            for path, entry in index.items()
            if path[0] in ("lr_scheduler", "global_steps", "global_samples", "skipped_steps")
            and entry != Value("NoneType")
        },
        peak_rate=_peak_rate(dict(unfolded(below(index, "ds_config")))),
    )


def _peak_rate(config: Index) -> float | None:
    kind = config.get(("scheduler", "type"))
    rate = config.get(_PEAKS.get(str(kind.content), ())) if isinstance(kind, Value) else None
    return rate.content if isinstance(rate, Value) and isinstance(rate.content, float) else None


def _by_name(index: Index) -> dict[str, Entry]:
    return {".".join(path): entry for path, entry in index.items() if path}


def _texts(index: Index) -> dict[str, str]:
    entries = _by_name(dict(unfolded(index))).items()
    return {key: e.content for key, e in entries if isinstance(e, Value) and isinstance(e.content, str)}


def _shapes(name: str, index: Index) -> dict[tuple[str, ...], Shape]:
    shapes = {}
    for path, entry in unfolded(index):
        if not path:
            continue
        lengths = (
            entry.fields()
            if isinstance(entry, Value) and entry.kind == "torch.Size" and entry.fields
            else None
        )
        numbers = [number_at(lengths, *axis) for axis in lengths] if lengths else []
        shape = tuple(number for number in numbers if number is not None)
        if lengths is None or len(shape) < len(numbers) or not is_possible(shape):
            raise RequestError(f"{name} gives no shape for {path[-1]}")
        shapes[path] = shape
    return shapes
