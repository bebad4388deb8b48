"""Finding a checkpoint's training state: among its own entries, and in the files beside it."""

import posixpath
import re
from dataclasses import dataclass, replace

from shardflow.errors import IncompleteError, RequestError
from shardflow.formats import dcp_reader
from shardflow.index.entries import Index, Path, Value
from shardflow.index.key_names import CONTAINERS, is_training_state, lies_in_training_state
from shardflow.layouts.megatron_job import COMMON
from shardflow.layouts.names import WORLD_RANK
from shardflow.models.configs import parse_json
from shardflow.source.candidates import LIGHTNINGS_REST
from shardflow.source.dtensors import assemble
from shardflow.source.headers import Headers
from shardflow.source.megatron_state import common_state, with_masters
from shardflow.storage.folder import File

TRAINER_STATE = "trainer_state.json"
STEP_COUNTERS = ("global_step", "global_steps", "step", "iteration", "iter_num")
"""The surest first: a mere `step` may count micro-batches."""
COUNTERS = (*STEP_COUNTERS, "global_samples", "skipped_steps")
_ROOTS = {
    "optimizer.pt": "optimizer",
    "optimizer.bin": "optimizer",
    "scheduler.pt": "lr_scheduler",
    "scheduler.bin": "lr_scheduler",
}
"""The files of transformers' Trainer and of accelerate."""
_OPTIMIZER_FOLDER = "optimizer_0"
"""Their DCP, under FSDP."""
_FURTHER_OPTIMIZER = re.compile(r"optimizer_[1-9][0-9]*(\.bin)?")
_TRAINED, _AVERAGE = "current_model_state", "state_dict"
"""Lightning's weight averaging saves the average where the weights would be."""
_TRAINERS_STEP = re.compile(r"checkpoint-[0-9]+")
_LARGEST_TRAINER_STATE = 100_000_000


@dataclass(frozen=True)
class SavedTraining:
    index: Index
    """Without any container around the model and the optimizer."""
    origins: dict[Path, str]
    """The source's name for each entry."""
    files: tuple[File, ...] = ()
    """Beside the weights' own."""
    trainer_state: bytes | None = None
    megatron: "MegatronState | None" = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class MegatronState:
    common: Index
    """Its plain values."""
    moments: Index
    origins: dict[Path, str]
    """Of the moments and of the masters. All go by the weight's key and the slot."""


def split_off_state(index: Index) -> tuple[Index, SavedTraining]:
    """The weights, and the rest."""
    weights, state, origins = {}, {}, {}
    is_averaged = {_TRAINED, _AVERAGE} <= {path[0] for path in index}
    for path, entry in index.items():
        if is_averaged and path[0] == _AVERAGE:
            state["ema", *path[1:]], origins["ema", *path[1:]] = entry, ".".join(path)
            continue
        path = (_AVERAGE, *path[1:]) if is_averaged and path[0] == _TRAINED else path
        is_wrapped = (
            len(path) > 2 and path[0] not in CONTAINERS and not _is_a_root(path[0]) and _is_a_root(path[1])
        )
        inner = path[1:] if is_wrapped else path
        if _is_a_root(inner[0]) or lies_in_training_state(inner):
            state[inner], origins[inner] = entry, ".".join(path)
        else:
            weights[path] = entry
    warnings = (f"the weights are those of {_TRAINED}, and {_AVERAGE} is their EMA",) if is_averaged else ()
    return weights, SavedTraining(state, origins, warnings=warnings)


def split_off_megatrons(
    url: str, index: Index, files: list[File], headers: Headers
) -> tuple[Index, SavedTraining] | None:
    """None unless it is torch_dist, whose `files` end with its metadata."""
    name = posixpath.join(posixpath.dirname(files[-1].name), COMMON)
    beside = (headers.pin(name),) if name in headers.listing else ()
    if (common := common_state(index, headers.read(name)[1] if beside else None)) is None:
        return None
    weights, moments, origins = with_masters(url, index)
    weights, saved = split_off_state(weights)
    warnings = ("the weights are the optimizer's float32 masters",) if len(origins) > len(moments) else ()
    return weights, replace(
        saved, files=beside, megatron=MegatronState(common, moments, origins), warnings=warnings
    )


def _is_a_root(name: str) -> bool:
    return is_training_state(name) or name in (*COUNTERS, "ema", "sched", _OPTIMIZER_FOLDER)


def with_state_files(saved: SavedTraining, weights: list[File], headers: Headers) -> SavedTraining:
    """`headers` are those of the checkpoint's folder. A scheduler that DeepSpeed saved comes first."""
    listing, children = headers.listing, headers.folder.children()
    if further := sorted(filter(_FURTHER_OPTIMIZER.fullmatch, [*listing, *children])):
        raise RequestError(
            f"{headers.folder.url} has several optimizers, and only one can be carried: {further[0]}"
        )
    is_trainers = "training_args.bin" in listing and _TRAINERS_STEP.fullmatch(
        posixpath.basename(headers.folder.url.rstrip("/"))
    )
    if is_trainers and TRAINER_STATE not in listing:
        raise IncompleteError(f"{headers.folder.url} has no {TRAINER_STATE}, which Trainer saves last")
    if LIGHTNINGS_REST in listing and dcp_reader.METADATA in listing:
        rest = split_off_state(headers.read(LIGHTNINGS_REST)[1])[1].index
        saved = _with(saved, LIGHTNINGS_REST, (), rest, [headers.pin(LIGHTNINGS_REST)])
    for name, root in _ROOTS.items():
        if name in listing and not (root == "lr_scheduler" and (root,) in saved.index):
            saved = _with(saved, name, (root,), headers.read(name)[1], [headers.pin(name)])
    if _OPTIMIZER_FOLDER in children:
        metadata = f"{_OPTIMIZER_FOLDER}/{dcp_reader.METADATA}"
        if dcp_reader.METADATA not in headers.folder.child(_OPTIMIZER_FOLDER).files():
            raise IncompleteError(f"{headers.folder.url} has no {metadata}")
        data, index = dcp_reader.read(headers.folder, [metadata], headers.pin)
        saved = _with(saved, _OPTIMIZER_FOLDER, (), index, [*data, headers.pin(metadata)])
    if all(WORLD_RANK.fullmatch(file.name) for file in weights):
        saved = _with_verls(saved, weights, headers)
    if TRAINER_STATE in listing:
        saved = _with_trainer_state(saved, headers.pin(TRAINER_STATE))
    return saved


def _with(saved: SavedTraining, name: str, root: Path, index: Index, files: list[File]) -> SavedTraining:
    added = {(*root, *path): entry for path, entry in index.items()}
    if twice := {path[0] for path in added} & {path[0] for path in saved.index}:
        raise RequestError(f"the {min(twice)} is both in {name} and elsewhere in the checkpoint")
    origins = {(*root, *path): f"{name}: {'.'.join(path)}" for path in index}
    return replace(
        saved, index=saved.index | added, origins=saved.origins | origins, files=(*saved.files, *files)
    )


def _with_verls(saved: SavedTraining, weights: list[File], headers: Headers) -> SavedTraining:
    """Each rank has a file for its optimizer, and one for the scheduler and the random numbers."""

    def beside(start: str) -> list[str]:
        return [start + file.name[file.name.rindex("_world_size_") :] for file in weights]

    optimizers, extra = beside("optim"), beside("extra_state")[0]
    missing = [f"{name} is missing" for name in optimizers if name not in headers.listing]
    if missing and len(missing) < len(optimizers):
        raise IncompleteError(f"{headers.folder.url} is not complete", missing)
    if not missing:
        index = assemble([headers.read(name)[1] for name in optimizers])
        saved = _with(saved, optimizers[0], ("optimizer",), index, list(map(headers.pin, optimizers)))
    if extra in headers.listing:
        saved = _with(saved, extra, (), headers.read(extra)[1], [headers.pin(extra)])
    return saved


def _with_trainer_state(saved: SavedTraining, file: File) -> SavedTraining:
    if file.size > _LARGEST_TRAINER_STATE:
        raise RequestError(f"{file.url} has {file.size:,} bytes, too many for Trainer's state")
    step = parse_json(data := file.read(), file.url).get("global_step")
    counter: Index = {("global_step",): Value("int", step)} if isinstance(step, int) else {}
    return replace(_with(saved, file.name, (), counter, [file]), trainer_state=data)
