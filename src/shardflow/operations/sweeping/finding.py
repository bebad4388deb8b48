"""The checkpoints in a tree of files, told from names alone."""

import bisect
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from shardflow.errors import RequestError
from shardflow.formats.dcp_reader import METADATA
from shardflow.index.key_names import is_training_state, matches
from shardflow.operations.sweeping.steps import Position, position
from shardflow.schema.manifest import SUFFIX, manifest_names
from shardflow.source.candidates import (
    TRANSFORMERS_ORDER,
    Candidate,
    candidates,
    is_trainer_state,
    one_form_each,
)
from shardflow.source.file_names import is_rank_name, is_state_file, numbered_siblings
from shardflow.source.nesting import is_pointer, is_rank_file, is_rank_folder, is_release_folder
from shardflow.source.sidecars import MODULES, is_sidecar
from shardflow.source.zero_files import UNIVERSAL_FOLDER, are_zero_files, is_zero_file
from shardflow.storage.folder import Stat, Tree
from shardflow.tokenizer.archives import is_tokenizer
from shardflow.wording import is_text

_TEMPORARY = re.compile(r"(?i)[._]?te?mp|tmp[-_.].*|.*[-_.](tmp|temp|partial|unfinished)")
_STATE_FOLDER = re.compile(r"trainer|dataloader|optimizer_[0-9]+")
_UNIVERSAL = re.compile(rf"(?:(.*)/)?({UNIVERSAL_FOLDER}(?:/[^/]+)?)", re.S)
_ALIAS = re.compile(r"(?i)(.*[-_])?(last|latest|best)([-_].*)?")


@dataclass(frozen=True)
class Checkpoint:
    folder: str
    """Relative to the root, as `dest` is."""
    label: str
    name: str
    dest: str
    position: Position
    files: dict[str, Stat]
    """The weights."""
    modified: float | None
    """When it, or anything that is saved with it, last changed."""
    described: float | None
    """When its sidecars did, if they are its alone."""

    @property
    def path(self) -> str:
        return posixpath.join(self.folder, self.label)

    @property
    def saved(self) -> float | None:
        """When its weights last changed."""
        return _latest([stat.modified for stat in self.files.values()])


def path_matches(path: str, glob: str) -> bool:
    """Any stretch of the path may: `step-*`, `run-a/*` and `*.pt` all find run-a/step-5/model.pt."""
    parts = path.split("/")
    stretches = (parts[i:j] for j in range(len(parts) + 1) for i in range(j))
    return any(matches("/".join(stretch), glob.strip("/")) for stretch in stretches)


@dataclass(frozen=True)
class SearchResult:
    checkpoints: list[Checkpoint] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    """Why, for each path that could not be made out."""
    passed_over: dict[str, str] = field(default_factory=dict)
    """Why, for each path that looks like weights."""


def find_checkpoints(tree: Tree, root_has_step: bool, with_state: bool = False) -> SearchResult:
    """`with_state` prefers DeepSpeed's folder to the weights that Trainer saved around it."""
    search, changed = SearchResult(problems=dict(tree.unreadable)), _changes_below(tree)
    folders = _with_rank_folders(tree)
    nested = _nested_releases(folders)
    around_zero = {
        posixpath.dirname(folder)
        for folder, files in folders.items()
        if with_state and are_zero_files(files) and _is_in_a_model(folder, folders)
    }
    for folder, files in folders.items():
        try:
            found = nested.get(folder) or list(_ranks_together(one_form_each(candidates(files), _has_step)))
        except RequestError as error:
            search.problems[folder] = error.headline
            continue
        names, numbered = sorted(files), any(_has_step(candidate.name) for candidate in found)
        twins = Counter(candidate.name for candidate in found)
        for candidate in found:
            path = posixpath.join(folder, candidate.label)
            if why := _why_not(folder, candidate, numbered) or ("a tokenizer" * is_tokenizer(files)):
                search.passed_over[path] = why
            elif _is_a_module(folder, folders):
                search.passed_over[path] = "a module of the model around it, with which it is published"
            elif candidate.label in TRANSFORMERS_ORDER and folder in around_zero:
                search.passed_over[path] = "its training state lies in DeepSpeed's folder, which is published"
            elif not with_state and candidate.kind == "zero" and _is_in_a_model(folder, folders):
                search.passed_over[path] = "the training state of the model around it"
            elif twins[candidate.name] > 1:
                search.problems[path] = (
                    f"another checkpoint beside it would also be published as {candidate.name}"
                )
            elif not is_text(path):
                search.problems[path] = "its name is not valid UTF-8"
            else:
                search.checkpoints.append(
                    _checkpoint(folder, candidate, files, names, changed[folder], root_has_step)
                )
    return search


def _with_rank_folders(tree: Tree) -> dict[str, dict[str, Stat]]:
    """Ranks that have a folder each count as files of the folder around them, and so do the parameters of a
    Universal Checkpoint."""
    folders: dict[str, dict[str, Stat]] = defaultdict(dict)
    for path, files in tree.folders.items():
        parent, name = posixpath.split(path)
        if is_rank_folder(name):
            folders[parent] |= {
                at: stat for file, stat in files.items() if is_rank_file(at := f"{name}/{file}")
            }
        elif (step := _UNIVERSAL.fullmatch(path)) and any(
            map(is_zero_file, tree.folders.get(step[1] or "", ()))
        ):
            folders[step[1] or ""] |= {f"{step[2]}/{file}": stat for file, stat in files.items()}
        else:
            folders[path] |= files
    return folders


def _nested_releases(folders: dict[str, dict[str, Stat]]) -> dict[str, list[Candidate]]:
    """Weights that we wrote into an inner folder move up to their manifest and their config."""
    found = {}
    for path in list(folders):
        parent, inner = posixpath.split(path)
        if not is_release_folder(inner) or METADATA not in folders[path]:
            continue
        around = folders.get(parent, {})
        manifests = manifest_names(around)
        if len(manifests) == 1 and any(map(is_pointer, around)) and not _has_weights(around):
            files = {f"{inner}/{name}": stat for name, stat in folders.pop(path).items()}
            name = manifests[0].removesuffix(SUFFIX)
            found[parent] = [Candidate(name, manifests[0], dict(enumerate(files)), kind="dcp")]
            around |= files
    return found


def _is_a_module(folder: str, folders: dict[str, dict[str, Stat]]) -> bool:
    """sentence-transformers keeps further weights in numbered folders, such as 2_Dense."""
    parent, name = posixpath.split(folder)
    around = folders.get(parent, {})
    return bool(re.fullmatch(r"[0-9]+_\w+", name)) and MODULES in around and _has_weights(around)


def _is_in_a_model(folder: str, folders: dict[str, dict[str, Stat]]) -> bool:
    """transformers' Trainer saves the weights beside DeepSpeed's folder, unless ZeRO-3 keeps them apart."""
    parent = posixpath.dirname(folder)
    is_of_one_step = bool(folder) and _has_step(f"{parent}/model")
    return is_of_one_step and not folders.get(parent, {}).keys().isdisjoint(TRANSFORMERS_ORDER)


def _has_weights(files: dict[str, Stat]) -> bool:
    try:
        return bool(candidates(files))
    except RequestError:
        return True


def _has_step(name: str) -> bool:
    return position(name).step is not None


def _why_not(folder: str, candidate: Candidate, beside_steps: bool) -> str:
    *_, last = parts = folder.split("/")
    first = next((number for number, part in enumerate(parts) if _has_step(part)), len(parts) - 1)
    if any(map(_TEMPORARY.fullmatch, parts[first:])):
        return "in a temporary folder"
    name = candidate.name
    is_state = is_state_file(name) or is_trainer_state(candidate.label)
    if is_state or is_training_state(last) or (_STATE_FOLDER.fullmatch(last) and first < len(parts) - 1):
        return "training state, by its name"
    if beside_steps and _ALIAS.fullmatch(name) and not _has_step(name):
        return "a name that moves from step to step"
    return ""


def _ranks_together(found: list[Candidate]) -> Iterator[Candidate]:
    """Files that are named like ranks are one checkpoint, or none. Each alone is a wrong one."""
    loose = [
        candidate.label for candidate in found if not candidate.members and is_rank_name(candidate.label)
    ]
    taken: set[str] = set()
    for candidate in found:
        if candidate.label not in taken:
            siblings = numbered_siblings(candidate.label, loose) if candidate.label in loose else None
            if siblings is not None and 0 in siblings[1]:  # lora_rank16 is no rank
                candidate = Candidate(siblings[0], candidate.label, siblings[1])
                taken.update(siblings[1].values())
            yield candidate


def _changes_below(tree: Tree) -> dict[str, list[float | None]]:
    """By folder, the last change in it and in each folder inside."""
    changes: dict[str, list[float | None]] = defaultdict(list)
    for folder, files in tree.folders.items():
        if files:
            latest, parts = _latest([stat.modified for stat in files.values()]), folder.split("/")
            for depth in range(1, len(parts) + 1):
                changes["/".join(parts[:depth])].append(latest)
    return changes


def _latest(times: list[float | None]) -> float | None:
    return None if None in times else max((time for time in times if time is not None), default=None)


def _checkpoint(
    folder: str,
    candidate: Candidate,
    files: dict[str, Stat],
    names: list[str],
    below: list[float | None],
    root_has_step: bool,
) -> Checkpoint:
    place = position(posixpath.join(folder, candidate.name))
    weights = {name: files[name] for name in (*candidate.files(), *candidate.beside) if name in files}
    if (place.step is not None or root_has_step) and not place.in_name:
        times = below
    else:  # the folder is shared, perhaps with a log that never rests
        saved = [*weights, *_named_after(candidate.name, names), *_named_after(f".{candidate.name}", names)]
        saved += [] if place.in_name else filter(is_sidecar, names)
        times = [files[name].modified for name in saved]
    described = [] if place.in_name else [stat.modified for name, stat in files.items() if is_sidecar(name)]
    # Layouts with fixed file names could not share a folder, so each step gets its own.
    dest = posixpath.join(folder, candidate.name) if place.in_name else folder
    return Checkpoint(
        folder, candidate.label, candidate.name, dest, place, weights, _latest(times), _latest(described)
    )


def _named_after(name: str, names: list[str]) -> list[str]:
    """Ranks, optimizer state and temporary files carry their checkpoint's name."""
    first, last = (bisect.bisect_left(names, name + end) for end in ("", "\U0010ffff"))
    return [
        file
        for file in names[first:last]
        if not file[len(name) :][:1].isalnum() and not file.endswith(".log")
    ]
