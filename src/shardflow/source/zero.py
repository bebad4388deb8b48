"""A checkpoint of DeepSpeed's ZeRO as one index, with the names that torch's `get_state_dict` would give.

The weights are the float32 masters."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from shardflow.errors import IncompleteError, RequestError
from shardflow.formats import torch_reader
from shardflow.index.boxes import Shape
from shardflow.index.chunks import Run, from_runs
from shardflow.index.entries import Entry, Index, Unreadable, Value, below, unfolded
from shardflow.index.stored import Stored
from shardflow.source.discovery import check_ranks
from shardflow.source.headers import Headers, unreadable
from shardflow.source.zero_files import UNIVERSAL_FOLDER, ZeroFiles
from shardflow.source.zero_partitions import (
    MASTER,
    ParameterStates,
    as_vectors,
    interleaved_runs,
    parameter_states,
    partition,
)
from shardflow.source.zero_states import ModelState, model_state
from shardflow.storage.folder import File, each_file

_SHARED_STATE = f"{UNIVERSAL_FOLDER}/optimizer_state.pt"


def read_zero(url: str, files: ZeroFiles, headers: Headers, inner: str) -> Index:
    """`inner` is the files' folder as the headers see it, with its slash."""
    if faults := headers.faults(
        [inner + name for name in (*files.models.values(), *files.partitions.values())]
    ):
        raise unreadable(url, faults, [fault.headline for fault in faults])
    models = [model_state(name, headers.read(inner + name)[1]) for name in files.models.values()]
    first = models[0]
    is_stage_3 = any(name.startswith("zero_pp") for name in files.models.values())
    if is_stage_3:
        check_ranks(url, list(files.models), first.world or max(files.models) + 1, " with a model file")
    for name, model in zip(files.models.values(), models, strict=True):
        if (model.groups, model.progress.get(("global_steps",))) != (
            first.groups,
            first.progress.get(("global_steps",)),
        ):
            raise RequestError(f"{url} holds the files of two saves: {name} differs from {files.models[0]}")
    if files.universal:
        states = _universal_states(first, files.universal, lambda name: headers.pin(inner + name), headers)
        shared = headers.read(inner + _SHARED_STATE)[1] if _SHARED_STATE in files.universal else {}
        settings = shared.get(("param_groups",))
        for group, shapes in first.groups.items():  # from stage 3, the steps are only here
            if step := shared.get(("optimizer_state_dict", "state", group, "step")):
                states |= {name: states[name] | {"step": step} for name in shapes}
    else:
        ranks = [partition(name, headers.read(inner + name)[1]) for name in files.partitions.values()]
        worlds = {number for rank in ranks for number in rank.world}
        if (
            len(worlds) != 1
            or (world := worlds.pop()) is None
            or any(r.is_stage_3 != is_stage_3 for r in ranks)
        ):
            raise RequestError(f"the optimizer files of {url} disagree on the stage or the number of ranks")
        check_ranks(url, list(files.partitions), world, " with an optimizer file")
        states, settings = parameter_states(first, ranks), ranks[0].settings
    weights = _weights(url, models, {name: own.pop(MASTER) for name, own in states.items()}, is_stage_3)
    return {
        **{("model", name): entry for name, entry in weights.items()},
        **{("optimizer", "state", name, f): each for name, own in states.items() for f, each in own.items()},
        ("optimizer", "param_groups"): Value("list", literal=functools.partial(_groups, first, settings)),
        **first.progress,
    }


def _groups(model: ModelState, settings: Entry | None) -> object:
    """With names in place of the numbers of the flat vectors."""
    groups = settings.literal() if isinstance(settings, Value) and settings.literal else None
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        return None
    for group in groups:
        numbers = group["params"] if isinstance(group.get("params"), list) else []
        group["params"] = [name for number in numbers for name in model.groups.get(str(number), ())]
        group.pop("param_names", None)
        if model.peak_rate is not None:
            group.setdefault("initial_lr", model.peak_rate)
    return groups


def _weights(
    url: str, models: Sequence[ModelState], masters: dict[str, Entry], is_stage_3: bool
) -> dict[str, Entry]:
    """In the order of the state dict."""
    first = models[0]
    if not masters:
        raise RequestError(
            f"the model file of {url} has no param_shapes, so nothing names the master weights"
        )
    if strays := [name for name in masters if name not in first.module]:
        problems = [(name, "the state dict has no such key") for name in strays]
        raise RequestError(f"{url} names its parameters otherwise than its state dict", problems)
    known = masters | ({name: _frozen(name, models) for name in first.frozen} if is_stage_3 else {})
    weights: dict[str, Entry] = {}
    for name, saved in first.module.items():
        owner = first.aliases.get(name, name)
        if name in known or owner in known:
            weights[name] = known.get(name) or known[owner]
        elif is_stage_3 and name not in first.buffers and not isinstance(saved, Value):
            weights[name] = Unreadable("ZeRO-3 has saved neither a master nor frozen values for it")
        else:
            weights[name] = saved
    return weights


def _frozen(name: str, models: Sequence[ModelState]) -> Entry:
    shape, empty = models[0].frozen[name], models[0].module.get(name)
    vectors = as_vectors([model.fragments.get(name) for model in models])
    if vectors is None or (isinstance(empty, Stored) and empty.dtype != vectors[0].dtype):
        return Unreadable("it is frozen, and its shares are missing or quantised")
    runs = interleaved_runs(vectors, {name: shape})
    return Unreadable(runs) if isinstance(runs, str) else from_runs(vectors[0], shape, runs[name])


def _universal_states(
    model: ModelState, paths: Sequence[str], pin: Callable[[str], File], headers: Headers
) -> ParameterStates:
    """Each parameter has a folder, with a file for its master and for each entry of the optimizer's state.

    Frozen weights and the further names of tied ones may have a folder too. That is no master, but a copy of
    the model file's tensor."""
    shapes = {name: shape for group in model.groups.values() for name, shape in group.items()}
    paths = [path for path in paths if path.count("/") == 2 and (path.split("/")[1] in shapes or not shapes)]
    states: ParameterStates = defaultdict(dict)
    for path, saved in zip(
        paths, each_file(headers.folder, lambda each: _content(pin(each)), paths), strict=True
    ):
        _, name, field = path.removesuffix(".pt").split("/")
        states[name][field] = _shaped(saved, None if field == "step" else shapes.get(name))
    if missing := [
        f"zero/{name}/{MASTER}.pt is missing" for name in shapes | states if MASTER not in states[name]
    ]:
        raise IncompleteError(f"{headers.folder.url} is not a complete Universal Checkpoint", missing)
    return dict(states)


def _content(file: File) -> Entry:
    """A bare value, or a dictionary with it under `param`."""
    try:
        saved = dict(unfolded(below(torch_reader.read(file, within="saved")[0], "saved")))
    except RequestError as error:
        raise type(error)(f"{file.name}: {error.headline}") from None
    return saved.get(()) or saved.get(("param",)) or Unreadable(f"{file.name} holds no `param`")


def _shaped(saved: Entry, shape: Shape | None) -> Entry:
    """From stage 3 the tensors are flat, with padding at the end."""
    if not isinstance(saved, Stored) or shape is None:
        return saved
    size = math.prod(shape)
    is_flat = len(saved.shape) == 1 and saved.shape[0] >= size
    if not saved.contiguous or not (is_flat or saved.shape == shape):
        return Unreadable(f"{saved.file.name} holds {list(saved.shape)}, but the model's is {list(shape)}")
    return from_runs(saved, shape, [Run(saved, 0, size)])
