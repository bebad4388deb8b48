"""Finding a checkpoint's files where there is no listing: on a web server, or without s3:ListBucket."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from shardflow.layouts import NAMINGS, SETTINGS_FILES
from shardflow.layouts.names import GENERIC_RANK, INDEX_SUFFIX, PART, WORLD_RANK, Naming, part_names
from shardflow.layouts.table import Form
from shardflow.models.configs import parse_json
from shardflow.schema.manifest import SUFFIX, read_manifest
from shardflow.schema.values import MAX_TP
from shardflow.source.candidates import stem
from shardflow.source.sidecars import CONFIG, USUAL_SIDECARS
from shardflow.storage.folder import Folder, Stat, each_file, is_inner_path


def list_or_probe(folder: Folder, target: str | None) -> dict[str, Stat]:
    try:
        return folder.files()
    except PermissionError:
        if target is None:
            raise
    try:
        first = folder.open(target)
    except FileNotFoundError:
        return {}
    probe = _Probe(folder, {target: Stat(first.size, first.identity)}, asked={target})
    probe.ask([CONFIG, *_siblings(target)])
    for naming in NAMINGS:
        if naming.ranks and (naming.match(target) or naming.placeholder):
            probe.ask_for_ranks(naming, target)
    for name in list(probe.found):
        probe.ask(_listed_in(folder, name))
    probe.ask(USUAL_SIDECARS if CONFIG in probe.found else [])
    return dict(sorted(probe.found.items()))


@dataclass
class _Probe:
    folder: Folder
    found: dict[str, Stat]
    asked: set[str]

    def ask(self, names: Iterable[str]) -> None:
        new = [name for name in names if is_inner_path(name) and name not in self.asked]
        self.asked.update(new)
        each_file(self.folder, self._look, new)

    def _look(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError, PermissionError):  # unlisted stores say 403 for both
            file = self.folder.open(name)
            self.found[name] = Stat(file.size, file.identity)

    def ask_for_ranks(self, naming: Naming, target: str) -> None:
        """One after the other, until one is not there."""
        match, (suffix,) = naming.match(target), naming.ranks
        name = match.groupdict().get("name", "model") if match else stem(target)
        if match:
            self.ask([name + SUFFIX, *([f"{name}.pt"] if naming.placeholder else SETTINGS_FILES)])
        for rank in range(MAX_TP):
            for part in range(MAX_TP if naming.has_parts(suffix) else 1):
                self.ask([file := naming.file(name, suffix, Form(MAX_TP), rank, part)])
                if file not in self.found:
                    break
            if file not in self.found and not part:
                break


def _listed_in(folder: Folder, name: str) -> list[str]:
    """The files that a manifest or an index names."""
    if name.endswith(SUFFIX):
        files = read_manifest(folder, name).files
        return [file.name for file in files if file.role != "companion" or "/" not in file.name]
    if name.endswith(INDEX_SUFFIX):
        weight_map = parse_json(folder.open(name).read(), folder.url_of(name)).get("weight_map")
        return sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    return []


def _siblings(target: str) -> list[str]:
    """The other files that the name itself implies."""
    if match := GENERIC_RANK.fullmatch(target):
        name, suffix = match["name"], "." + target.rpartition(".")[2]
        tp = min(int(match["tp"]), MAX_TP)
        ranks = [
            Naming().file(name, suffix, Form(tp, options={"files": "numbered"}), rank) for rank in range(tp)
        ]
        return [name + SUFFIX, *ranks]
    if match := WORLD_RANK.fullmatch(target):
        world = min(int(match["world"]), MAX_TP)
        return [f"{match['name']}_world_size_{match['world']}_rank_{rank}.pt" for rank in range(world)]
    if match := PART.fullmatch(target):
        single = match["name"] + match["suffix"]
        parts = part_names(single, min(int(match["parts"]), 9999))
        return [match["name"] + SUFFIX, single + INDEX_SUFFIX, *parts]
    return [] if target.endswith(SUFFIX) else [stem(target) + SUFFIX]
