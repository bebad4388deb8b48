"""Checkpoints whose weights lie in folders inside: one that a file points to, or one for each rank."""

import re

from shardflow.errors import RequestError
from shardflow.layouts import NAMINGS
from shardflow.source.candidates import TRANSFORMERS_ORDER, candidates, is_trainer_state
from shardflow.source.sidecars import CONFIG
from shardflow.source.zero_files import POINTERS, are_zero_files, is_zero_file, universal_files
from shardflow.storage.aliases import resolve
from shardflow.storage.folder import Folder, Stat, is_hidden, is_plain_name
from shardflow.wording import some

_ZERO_STEP = re.compile(r"global_step[0-9]+\w*")


def without_rank_folder(url: str) -> str:
    """A rank's folder, or its file, stands for the checkpoint around it."""
    for naming in NAMINGS:
        own = naming.rank_folder
        match = own and re.fullmatch(rf"(.*/)?({own.pattern})(/[^/]*)?", url, re.S)
        if match and (match[3] in (None, "/") or naming.match(match[2] + match[3])):
            return match[1] or "."
    return url


def is_pointer(name: str) -> bool:
    return any(naming.pointer == name for naming in NAMINGS)


def _pointer_text(folder: Folder, name: str) -> str:
    def read() -> str:
        return folder.open(name).read(0, 256).decode("utf-8-sig", "replace").strip()

    return resolve(folder.url_of(name), read)


def pointed_folder(folder: Folder, files: list[str], target: str | None) -> tuple[str, str] | None:
    """The pointer's name, and the folder that it names. transformers' own weights beside it win."""
    for naming in NAMINGS:
        if naming.pointer not in files or target not in (None, naming.pointer):
            continue
        others = [] if target else [candidate.label for candidate in candidates(files)]
        if set(TRANSFORMERS_ORDER) & set(others):
            continue
        url = folder.url_of(naming.pointer)
        text = _pointer_text(folder, naming.pointer)
        inner = naming.pointed(text)
        if inner and (folder.child(inner).files() or folder.child(inner).children()):
            if others:
                headline = f"{folder.url} holds {len(others) + 1} checkpoints"
                raise RequestError(headline, [naming.pointer, *others], "Name one of these files.")
            return naming.pointer, inner
        if not others:  # other trainers keep a file of the same name
            fault = f"points to {inner}, which is not there" if inner else f"names no checkpoint: {text!r}"
            inside = sorted(name for name in folder.children() if not is_hidden(name))
            raise RequestError(f"{url} {fault}", advice=f"Name a folder: {some(inside)}." if inside else "")
    return None


def zero_step(folder: Folder, files: list[str], target: str | None) -> tuple[str, str] | None:
    """In the folder of a DeepSpeed run: the pointer, if one was followed, and the folder of the step."""
    pointers = [name for name in POINTERS if name in files and target in (None, name)]
    if target is None and not all(is_trainer_state(candidate.label) for candidate in candidates(files)):
        return None
    if pointers:
        pointer, inner = pointers[0], _pointer_text(folder, pointers[0])
    elif target and target not in files and _ZERO_STEP.fullmatch(target):
        pointer, inner = "", target
    else:
        return None
    is_there = is_plain_name(inner) and inner in folder.children()
    return (pointer, inner) if is_there and any(map(is_zero_file, folder.child(inner).files())) else None


def around_zero_step(url: str, folder: Folder) -> tuple[str, str] | None:
    """For the folder of a step: the run's, in which its config lies, and its own name."""
    around, _, name = url.rstrip("/").rpartition("/")
    if not _ZERO_STEP.fullmatch(name):
        return None
    files = [*(own := folder.files()), *universal_files(folder, own)]
    is_alone = are_zero_files(files) and CONFIG not in files and len(candidates(files)) == 1
    return (around or ("/" if url.startswith("/") else "."), name) if is_alone else None


def is_release_folder(name: str) -> bool:
    return any(naming.folder == f"{name}/" for naming in NAMINGS)


def is_rank_folder(name: str) -> bool:
    return any(naming.rank_folder and naming.rank_folder.fullmatch(name) for naming in NAMINGS)


def is_rank_file(path: str) -> bool:
    return any(naming.rank_folder and naming.match(path) for naming in NAMINGS)


def rank_files(folder: Folder) -> dict[str, Stat]:
    """Those that have a folder each, by their path."""
    found: dict[str, Stat] = {}
    for inner in filter(is_rank_folder, folder.children()):
        files = {f"{inner}/{name}": stat for name, stat in folder.child(inner).files().items()}
        found |= {path: stat for path, stat in files.items() if is_rank_file(path)}
    return found
