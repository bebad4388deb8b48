"""Which of a folder's files are a checkpoint of DeepSpeed's ZeRO, by their names."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from shardflow.errors import IncompleteError, RequestError
from shardflow.storage.folder import Folder, Stat
from shardflow.wording import some

UNIVERSAL_POINTER = "latest_universal"
POINTERS = ("latest", UNIVERSAL_POINTER)
"""Each names the folder of a step."""
MODEL_FILE = "mp_rank_00_model_states.pt"
UNIVERSAL_FOLDER = "zero"
ADVICE = "The values lie in the optimizer's files. Name the folder that holds them all."

# `pp_rank` is the data-parallel rank.
_RANK_FILE = re.compile(
    r"(?P<bf16>bf16_)?zero_pp_rank_(?P<rank>[0-9]{1,6})_mp_rank_[0-9]+_(?P<holds>model|optim)_states\.pt"
)
_ANY_FILE = re.compile(r".*(mp_rank_[0-9]+_(model|optim)|layer_[0-9]+(-model_[0-9]+)?-model)_states\.pt")
_UNIVERSAL_FILE = re.compile(rf"{UNIVERSAL_FOLDER}/(optimizer_state|[^/]+/\w+)\.pt")
_UNTESTED = {
    r".*expert_.*|expp_rank_.*": "experts in files of their own",
    r"layer_.*": "pipeline stages",
    r".*mp_rank_0*[1-9].*": "tensor parallelism",
}


@dataclass(frozen=True)
class ZeroFiles:
    models: dict[int, str]
    """By rank. Before stage 3 there is only the first rank's."""
    partitions: dict[int, str]
    """The optimizer's files, by rank."""
    universal: list[str]
    """A Universal Checkpoint has these in their place."""


def is_zero_file(path: str) -> bool:
    return bool(_UNIVERSAL_FILE.fullmatch(path) or _ANY_FILE.fullmatch(path))


def are_zero_files(files: Iterable[str]) -> bool:
    """A model file alone holds plain weights, as without ZeRO."""
    return any(_RANK_FILE.fullmatch(name) or _UNIVERSAL_FILE.fullmatch(name) for name in files)


def universal_files(folder: Folder, files: Collection[str]) -> dict[str, Stat]:
    """Those in the folders inside, by their paths."""
    if not any(map(_ANY_FILE.fullmatch, files)) or UNIVERSAL_FOLDER not in folder.children():
        return {}
    found = {
        "/".join(filter(None, (UNIVERSAL_FOLDER, inner, name))): stat
        for inner, own in folder.child(UNIVERSAL_FOLDER).tree().folders.items()
        for name, stat in own.items()
    }
    return {path: stat for path, stat in found.items() if is_zero_file(path)}


def sort_files(folder: Folder, files: Collection[str]) -> ZeroFiles:
    """Refuses the variants that no test covers."""
    for pattern, variant in _UNTESTED.items():
        if odd := [name for name in files if "/" not in name and re.fullmatch(pattern, name)]:
            raise RequestError(
                f"{folder.url} is a DeepSpeed checkpoint with {variant}, which is not read: {some(odd, 2)}"
            )
    if "offloaded_tensors" in folder.children():
        raise RequestError(f"{folder.url} is a DeepSpeed checkpoint with NVMe offload, which is not read")
    ranks: dict[str, dict[int, str]] = {"model": {}, "optim": {}}
    for match in filter(None, map(_RANK_FILE.fullmatch, sorted(files))):
        if (other := ranks[match["holds"]].setdefault(int(match["rank"]), match[0])) != match[0]:
            raise RequestError(f"{folder.url} holds the files of two saves: {other} and {match[0]}")
    universal = sorted(filter(_UNIVERSAL_FILE.fullmatch, files))
    if MODEL_FILE in files and ranks["model"] and not universal:
        raise RequestError(f"{folder.url} holds the files of two saves: {MODEL_FILE}, and those of stage 3")
    models = {0: MODEL_FILE} if MODEL_FILE in files else dict(sorted(ranks["model"].items()))
    if not models:
        raise IncompleteError(f"{folder.url} has DeepSpeed's optimizer files, but no {MODEL_FILE}")
    if not (universal or ranks["optim"]):
        advice = "With ZeRO-3, only those hold the values of the weights."
        raise IncompleteError(f"{folder.url} lacks DeepSpeed's *_optim_states.pt files", advice=advice)
    return ZeroFiles(models, {} if universal else dict(sorted(ranks["optim"].items())), universal)
