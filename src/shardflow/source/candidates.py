"""Grouping a folder's files into checkpoints, by their names alone."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from shardflow.errors import RequestError
from shardflow.formats.dcp_reader import METADATA, RANK_METADATA
from shardflow.layouts import NAMINGS, RANK_PATTERNS, SETTINGS_FILES
from shardflow.layouts.names import DCP_SHARD, INDEX_SUFFIX, PART, WORLD_RANK
from shardflow.source.zero_files import are_zero_files, is_zero_file

_WEIGHTS = re.compile(r".+\.(safetensors|pt|pth|bin|ckpt)(\.index\.json)?")
RANK_STATE = re.compile(r"(?P<name>.+)_(optim|scheduler)_mp_(?P<rank>[0-9]{1,6})\.pt")
_TRAINER_STATE = re.compile(
    r"(optimizer|scheduler|scaler|training_args|train_state|rng_state(_\d+)?|(optim|extra_state)_world_size_\w+)\.(pt|pth|bin)"
    r"|(optimizer_\d+|scheduler_\d+|sampler(_\d+)?|dl_state_dict(_\d+)?)\.bin"
)
LIGHTNINGS_REST = "meta.pt"
"""Beside its DCP: the schedulers and the counters."""
_PLACE = ("stage", "expert", "rank", "part")
TRANSFORMERS_ORDER = [
    name + index for name in ("model.safetensors", "pytorch_model.bin") for index in ("", INDEX_SUFFIX)
]


Kind = Literal["files", "dtensors", "dcp", "shards", "zero"]
"""`shards` are the safetensors that DCP saves rank by rank."""


@dataclass
class Candidate:
    """One checkpoint among a folder's files: a single file, parts with an index, or ranks."""

    name: str
    label: str
    """What a user would point at: the file, the index, or the first rank. Empty for its folder."""
    members: dict[int, str] = field(default_factory=dict)
    """Files by rank, or by part."""
    kind: Kind = "files"
    places: dict[tuple[int, int, int, int], str] = field(default_factory=dict)
    """For files that are named as ranks: each by its stage, expert-parallel rank, rank and part."""
    nameless: bool = False
    stated_count: int | None = None
    """The number of ranks or parts, where the names tell it."""
    beside: list[str] = field(default_factory=list)
    """The ranks that are read instead if the file holds no weights."""

    @property
    def sharded(self) -> bool:
        return bool(self.places)

    def files(self) -> list[str]:
        return [self.members[number] for number in sorted(self.members)] or [self.label]


def is_weights_name(file: str) -> bool:
    return _WEIGHTS.fullmatch(file) is not None


def stem(file: str) -> str:
    return re.sub(r"\.[A-Za-z][A-Za-z0-9]*$", "", file.removesuffix(INDEX_SUFFIX)).lstrip(".") or "model"


def candidates(files: Iterable[str], shards: bool = True, zero: bool = True) -> list[Candidate]:
    """Without `shards`, files that are named like DCP's safetensors are ordinary parts. Without `zero`, each
    of DeepSpeed's stands alone."""
    found: dict[object, Candidate] = {}
    files = sorted(files)
    if zero and are_zero_files(files):
        found["zero"] = Candidate("model", "", dict(enumerate(filter(is_zero_file, files))), kind="zero")
        files = [file for file in files if not is_zero_file(file)]
    for file in files:
        if file == METADATA or RANK_METADATA.fullmatch(file) or file.endswith(".distcp"):
            members = found.setdefault(METADATA, Candidate("model", METADATA, kind="dcp")).members
            members[len(members)] = file
            continue
        if file.startswith(".") or RANK_STATE.fullmatch(file):
            continue
        if match := WORLD_RANK.fullmatch(file):
            world = int(match["world"])
            key: object = (match["name"], world, match["suffix"])
            ranks = found.setdefault(key, Candidate(match["name"], file, kind="dtensors", stated_count=world))
            ranks.members[int(match["rank"])] = file
        elif match := next(filter(None, (pattern.fullmatch(file) for pattern in RANK_PATTERNS)), None):
            fields = match.groupdict()
            name, tp = fields.get("name"), int(fields["tp"]) if "tp" in fields else None
            key = (match.re, name, tp, file.rpartition(".")[2])
            ranks = found.setdefault(
                key, Candidate(name or "model", file, nameless=not name, stated_count=tp)
            )
            stage, expert, rank, part = (int(fields.get(field) or 0) for field in _PLACE)
            if (other := ranks.places.setdefault((stage, expert, rank, part), file)) != file:
                raise RequestError(f"{other} and {file} both claim to be rank {rank}")
        elif shards and (match := DCP_SHARD.fullmatch(file)):
            members = found.setdefault(
                (DCP_SHARD, match["parts"]), Candidate("model", file, kind="shards")
            ).members
            members[len(members)] = file
        elif match := PART.fullmatch(file):
            index = match["name"] + match["suffix"] + INDEX_SUFFIX
            found.setdefault(index, Candidate(match["name"], index)).members[len(found[index].members)] = file
        elif is_weights_name(file):
            found.setdefault(file, Candidate(stem(file), file))
    for ranks in (candidate for candidate in found.values() if candidate.sharded):
        ranks.members = {number: file for number, (_, file) in enumerate(sorted(ranks.places.items()))}
    if METADATA in found and found[METADATA].files() == [METADATA] and len(found) > 1:
        del found[METADATA]  # some other program's
    elif METADATA in found:
        found = {key: each for key, each in found.items() if key not in (*SETTINGS_FILES, LIGHTNINGS_REST)}
    return [c for c in found.values() if not is_trainer_state(c.label)] or list(found.values())


def is_trainer_state(file: str) -> bool:
    """By the names that transformers' Trainer, accelerate and verl give to what is not the model."""
    return _TRAINER_STATE.fullmatch(file) is not None


def state_files(files: list[str], name: str) -> list[str]:
    """What a trainer saved beside the checkpoint of this name."""
    ranks = (match[0] for match in map(RANK_STATE.fullmatch, files) if match and match["name"] == name)
    return sorted({*ranks, *filter(is_trainer_state, files)})


def has_placeholder(candidate: Candidate) -> bool:
    """Such ranks and NAME.pt are one checkpoint."""
    return any(naming.placeholder and naming.match(candidate.label) for naming in NAMINGS)


def one_form_each(everything: list[Candidate], stands_apart: Callable[[str], bool]) -> list[Candidate]:
    """Beside transformers' own weights, others are taken for copies, unless their name `stands_apart`."""
    by_label = {candidate.label: candidate for candidate in everything}
    forms: dict[str, list[Candidate]] = defaultdict(list)
    for candidate in everything:
        if has_placeholder(candidate) and (single := by_label.get(f"{candidate.name}.pt")):
            single.beside = candidate.files()
        else:
            forms[candidate.name].append(candidate)
    distinct = []
    for same in forms.values():
        safe = [c for c in same if ".safetensors" in c.label]
        distinct += safe if safe and not any(c.sharded for c in same) else same
    if preferred := [by_label[label] for label in TRANSFORMERS_ORDER if label in by_label]:
        return [preferred[0], *(candidate for candidate in distinct if stands_apart(candidate.name))]
    return distinct
