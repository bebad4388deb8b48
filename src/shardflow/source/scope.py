"""Among which files a checkpoint is looked for: a folder's, a manifest's, or those behind a pointer."""

from dataclasses import dataclass

from shardflow.errors import RequestError
from shardflow.schema.manifest import SUFFIX, Manifest, manifest_names, read_manifest
from shardflow.source.candidates import candidates
from shardflow.source.headers import check_complete
from shardflow.source.nesting import (
    is_pointer,
    pointed_folder,
    rank_files,
    zero_step,
)
from shardflow.source.probing import list_or_probe
from shardflow.source.zero_files import universal_files
from shardflow.storage.folder import Folder, Stat


@dataclass(frozen=True)
class Scope:
    """The files among which a checkpoint is looked for."""

    listing: dict[str, Stat]
    """The whole folder's, with what matters in the folders inside."""
    own: list[str]
    target: str | None
    inner: str = ""
    """The folder that `own` and `target` lie in, with its slash."""
    named_by: str = ""
    """The manifest or the pointer that leads there."""
    manifest: Manifest | None = None

    def home(self, folder: Folder) -> Folder:
        return folder.child(self.inner[:-1]) if self.inner else folder


def _by_manifest(folder: Folder, listing: dict[str, Stat], name: str) -> Scope:
    manifest = read_manifest(folder, name)
    listed = {file.name for file in manifest.files if file.role != "companion"}
    listing = listing | folder.nested(listed - set(listing))
    check_complete(folder, manifest, list(listing))
    own = [file.name for file in manifest.files if file.role in ("weights", "index")]
    inner = own[0][: own[0].find("/") + 1]
    own = [file.removeprefix(inner) for file in own]
    return Scope(listing, own, own[0], inner, name, manifest)


def scope_inside(folder: Folder, listing: dict[str, Stat], inner: str, pointer: str = "") -> Scope:
    inside = (home := folder.child(inner)).files()
    inside |= universal_files(home, inside) if candidates(inside) else rank_files(home)
    listing = listing | {f"{inner}/{name}": stat for name, stat in inside.items()}
    return Scope(listing, list(inside), None, f"{inner}/", pointer)


def scope_of(folder: Folder, target: str | None) -> Scope:
    listing = list_or_probe(folder, target)
    if target is not None and target in listing and target.endswith(SUFFIX):
        return _by_manifest(folder, listing, target)
    own = list(listing) if target else _without_companions(folder, list(listing))
    if pointed := pointed_folder(folder, own, target) or zero_step(folder, own, target):
        pointer, inner = pointed
        return scope_inside(folder, listing, inner, pointer)
    nested = {} if target else universal_files(folder, own) if candidates(own) else rank_files(folder)
    return Scope(listing | nested, [*own, *nested], target)


def _without_companions(folder: Folder, files: list[str]) -> list[str]:
    """A lone release's companion may look like a second checkpoint."""
    if len(names := manifest_names(files)) != 1 or len(candidates(files)) + any(map(is_pointer, files)) < 2:
        return files
    try:
        companions = {file.name for file in read_manifest(folder, names[0]).files if file.role == "companion"}
    except RequestError:
        return files
    return [name for name in files if name not in companions]
