"""Checkpoints whose weights lie in folders inside: one that a file points to, or one for each rank."""

from __future__ import annotations

import re

from shardflow.candidates import TRANSFORMERS_ORDER
from shardflow.errors import RequestError
from shardflow.layouts import NAMINGS
from shardflow.storage.folder import Folder, Stat


def without_rank_folder(url: str) -> str:
    """A rank's folder, or its file, stands for the checkpoint around it."""
    for naming in (naming for naming in NAMINGS if naming.rank_folder):
        assert naming.rank_folder is not None
        match = re.fullmatch(rf"(.*/)?({naming.rank_folder.pattern})(/[^/]*)?", url, re.S)
        if match and (match[3] in (None, "/") or naming.match(match[2] + match[3])):
            return match[1] or "."
    return url


def pointed_folder(folder: Folder, files: list[str], target: str | None) -> tuple[str, str] | None:
    """The pointer's name, and the folder that it names. transformers' own weights beside it win."""
    for naming in NAMINGS:
        asked = target == naming.pointer or (target is None and not set(TRANSFORMERS_ORDER) & set(files))
        if naming.pointer in files and asked:
            text = folder.open(naming.pointer).read(0, 64).decode(errors="replace").strip()
            if (inner := naming.pointed(text)) is None:
                raise RequestError(f"{folder.url_of(naming.pointer)} names no checkpoint: it holds {text!r}")
            if inner not in folder.children() and not folder.child(inner).files():
                raise RequestError(f"{folder.url_of(naming.pointer)} points to {inner}, which is not there")
            return naming.pointer, f"{inner}/"
    return None


def is_rank_folder(name: str) -> bool:
    return any(naming.rank_folder and naming.rank_folder.fullmatch(name) for naming in NAMINGS)


def is_rank_file(path: str) -> bool:
    return any(naming.rank_folder and naming.match(path) for naming in NAMINGS)


def rank_files(folder: Folder) -> dict[str, Stat]:
    """Those that have a folder each, by their path."""
    found: dict[str, Stat] = {}
    for inner in filter(is_rank_folder, folder.children()):
        files = {f"{inner}/{name}": stat for name, stat in folder.child(inner).files().items()}
        if inner.count("_") > 3:
            raise RequestError(
                f"{folder.url_of(inner)} is one rank of an expert-parallel job, which is not read"
            )
        found |= {path: stat for path, stat in files.items() if is_rank_file(path)}
    return found
