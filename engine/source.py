"""The fetch stage: find a checkpoint's files, pin them, and read their headers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardflow.candidates import candidates, state_files
from shardflow.discovery import Found, check_ranks, discover
from shardflow.dtensors import assemble, holds_shards, least_world
from shardflow.errors import IncompleteError, RequestError, ShardflowError
from shardflow.formats import DCP, dcp_reader, read_index
from shardflow.index import Index, Value
from shardflow.layout_files import stated_layout
from shardflow.layouts import NOTES
from shardflow.layouts.layout import Layout
from shardflow.loose_names import is_state_file
from shardflow.manifest import SUFFIX, FileRecord, Manifest, manifest_names, read_manifest
from shardflow.nesting import pointed_folder, rank_files, without_rank_folder
from shardflow.pipeline import join_stages
from shardflow.probing import list_or_probe
from shardflow.recipe import MAX_WORLD, Recipe
from shardflow.sidecars import Description, describe, is_sidecar, read_note
from shardflow.storage.folder import File, Folder, Stat, each_file, is_hidden
from shardflow.storage.locate import locate
from shardflow.storage.urls import scheme
from shardflow.wording import Problem, count, is_text, some

PLACEHOLDER_FIELD = "shardflow_tensor_parallel_size"
_WEIGHTS_ONLY = "weights only: cannot resume training ({} not read)"
_WEIGHTS_FOLDER = "model"
"""Where Cosmos-Predict2.5 and other trainers put the weights, beside optim/ and scheduler/."""


@dataclass(frozen=True)
class Source:
    url: str
    """Its folder's, or its only file's. Safe to show."""
    name: str
    format: str
    files: list[File]
    """The weight files, in rank order."""
    ranks: list[Index]
    numbered: bool
    count_is_certain: bool
    """False where nothing so far rules out that the last ranks are missing."""
    addresses: frozenset[str]
    """Every file that belongs to it, none of which may ever be changed."""
    description: Description
    manifest: Manifest | None
    checksums: dict[File, str]
    """What its manifest records."""
    warnings: tuple[str, ...]
    unread: tuple[str, ...] = ()
    """The files or folders beside it that hold its training state."""
    pp: int = 1
    """The stages that `ranks` were joined from."""
    stated_source: Layout | None = None
    stated_target: Layout | None = None
    """--source-layout and --layout."""

    def owns(self, address: str, name: str, stat: Stat) -> bool:
        """A web address says nothing of the bucket behind it, so there a file is known by its ETag."""
        return address in self.addresses or (
            scheme(self.url) in ("http", "https")
            and any((file.name, Stat(file.size, file.identity)) == (name, stat) for file in self.files)
        )

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """Fails if the files have changed by the end. A change also explains any fault found on the way."""
        try:
            yield
        except ShardflowError:
            self._check_unchanged()
            raise
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()


class _Headers:
    """A folder's files, each pinned and read at most once."""

    def __init__(self, folder: Folder, listing: dict[str, Stat]) -> None:
        self.folder, self.listing = folder, listing
        self.pin = functools.cache(folder.open)
        self.read = functools.cache(lambda name: read_index(self.pin(name)))

    def holds_weights(self, name: str) -> bool:
        return bool(self.listing[name].size) and not all(
            isinstance(e, Value) for e in self.read(name)[1].values()
        )

    def world_of(self, name: str) -> int:
        if self._fault(name) is not None or not holds_shards(index := self.read(name)[1]):
            return 0
        return least_world([index]) or MAX_WORLD

    def problems(self, names: list[str]) -> list[Problem]:
        return [problem for problem in each_file(self.folder, self._fault, names) if problem]

    def _fault(self, name: str) -> str | None:
        try:
            self.read(name)
        except RequestError as error:
            return error.headline
        return None


def locate_source(recipe: Recipe) -> tuple[Folder, str | None]:
    return locate(without_rank_folder(recipe.source), recipe.source_option)


def read_source(folder: Folder, target: str | None, recipe: Recipe) -> Source:
    listing = list_or_probe(folder, target)
    manifest_name, manifest, pointer, inner = "", None, None, ""
    if target is not None and target in listing and target.endswith(SUFFIX):
        manifest_name, manifest = target, read_manifest(folder, target)
        listing |= folder.nested(file.name for file in manifest.files if file.role != "companion")
        _check_complete(folder, manifest, list(listing))
        own = [file.name for file in manifest.files if file.role in ("weights", "index")]
        inner = own[0][: own[0].rfind("/") + 1]
        own = [name.removeprefix(inner) for name in own]
        target = own[0]
    else:
        if pointed := pointed_folder(folder, list(listing), target):
            (pointer, inner), target = pointed, None
        inside = folder.child(inner[:-1]).files() if inner else dict(listing)
        if target is None and not candidates(inside):
            inside |= rank_files(folder.child(inner[:-1]) if inner else folder)
            if not (inner or candidates(inside)) and _WEIGHTS_FOLDER in folder.children():
                return _read_weights_folder(folder, recipe)
        listing |= {inner + name: stat for name, stat in inside.items()}
        own = list(inside) if target or inner else _without_companions(folder, list(inside))
    files, headers, home = (
        list(listing),
        _Headers(folder, listing),
        folder.child(inner[:-1]) if inner else folder,
    )
    tests = (lambda name: headers.holds_weights(inner + name)), (lambda name: headers.world_of(inner + name))
    found = discover(home, own, target, *tests, recipe.source_tp).within(inner)
    if manifest is None:
        manifest_name, manifest = _manifest_of(folder, files, found)
    else:
        found = replace(found, name=manifest.name)
    names, pp = [name for rank in found.ranks for name in rank], 1
    url = folder.url_of(names[0]) if len(names) == 1 and not found.numbering else folder.url_of(found.name)
    url = home.url if found.nameless or found.kind == "dcp" else url
    if found.kind == "dcp":
        data, index = dcp_reader.read(folder, names, headers.pin)
        container, ranks, vouched = DCP, [index], True
        names = [*(file.name for file in data), *names]
    else:
        ranks, vouched = _read_ranks(url, found, manifest, headers)
        ranks, pp = join_stages(url, names[0].removeprefix(inner), ranks, found.pp)
        container = headers.read(names[0])[0]
    if odd := [key for rank in ranks for path in rank if not is_text(key := ".".join(path))]:
        raise RequestError(f"cannot read {url}", [f"the key {key!a} is not valid text" for key in odd])

    listed = _checked_records(manifest, found) if manifest else []
    records = {headers.pin(record.name): record for record in listed}
    warnings = [
        f"{file.name} was rewritten after it was published, so its checksum is not checked"
        for file, record in records.items()
        if record.size != file.size
    ]
    if found.ignored:
        warnings.append(f"ignored other weights in the folder: {some(found.ignored)}")
    unread = [name for name in state_files(files, found.name) if name not in names]
    if unread and found.kind == "dtensors" and not is_state_file(found.name):
        warnings.append(_WEIGHTS_ONLY.format(some(unread, 2)))
    notes = {name: read_note(headers.pin(inner + name)) for name in NOTES if inner + name in listing}
    description = describe(folder, files, notes, recipe, found.kind != "files")
    beside = [
        found.beside,
        manifest_name,
        pointer,
        *(inner + name for name in notes),
        *filter(is_sidecar, files),
    ]
    belonging = filter(None, [*names, *beside])
    return Source(
        url=url,
        name=found.name,
        format=container.name,
        files=[headers.pin(name) for name in names],
        ranks=ranks,
        numbered=found.numbering is not None,
        count_is_certain=vouched or found.count_is_certain,
        addresses=frozenset(map(folder.address_of, belonging))
        | {s.address for s in description.sidecars.values()},
        description=description,
        manifest=manifest,
        checksums={file: r.checksum for file, r in records.items() if r.checksum and r.size == file.size},
        warnings=(*warnings, *description.warnings),
        unread=tuple(unread),
        pp=pp,
        stated_source=stated_layout(recipe.source_layout, recipe, description.config),
        stated_target=stated_layout(recipe.layout, recipe, description.config),
    )


def _checked_records(manifest: Manifest, found: Found) -> list[FileRecord]:
    """DCP's chunks have CRCs of their own, and a data file's would need its optimizer state read too."""
    role = "index" if found.kind == "dcp" else "weights"
    return [record for record in manifest.files if record.role == role]


def _without_companions(folder: Folder, files: list[str]) -> list[str]:
    """A lone release's companion may look like a second checkpoint."""
    if len(names := manifest_names(files)) != 1 or len(candidates(files)) < 2:
        return files
    try:
        companions = {file.name for file in read_manifest(folder, names[0]).files if file.role == "companion"}
    except RequestError:
        return files
    return [name for name in files if name not in companions]


def _read_weights_folder(folder: Folder, recipe: Recipe) -> Source:
    source = read_source(folder.child(_WEIGHTS_FOLDER), None, recipe)
    beside = sorted(
        f"{name}/" for name in folder.children() if name != _WEIGHTS_FOLDER and not is_hidden(name)
    )
    warnings = [_WEIGHTS_ONLY.format(some(beside))] if beside else []
    return replace(source, warnings=(*source.warnings, *warnings), unread=(*source.unread, *beside))


def _read_ranks(
    url: str, found: Found, manifest: Manifest | None, headers: _Headers
) -> tuple[list[Index], bool]:
    """And whether a record of ours vouches for their number."""
    problems = headers.problems([name for rank in found.ranks for name in rank])
    stub = found.beside if found.numbering and found.beside and headers.listing[found.beside].size else None
    try:
        vouched = _check_count(url, found, manifest, headers.read(stub)[1] if stub else {})
        if manifest is not None:
            _check_complete(headers.folder, manifest, list(headers.listing))
    except RequestError as error:
        raise type(error)(error.headline, [*error.problems, *problems]) from None
    parts = [] if problems else [{name: headers.read(name)[1] for name in rank} for rank in found.ranks]
    every = [index for rank in parts for index in rank.values()]
    if not problems and (found.kind == "dtensors" or any(map(holds_shards, every))):
        if len(every) < (world := least_world(every)):
            advice = "All must lie in one folder, under names that differ only in the rank's number."
            raise IncompleteError(
                f"{url} holds DTensors of {world} ranks, but has {count(len(every), 'file')}", advice=advice
            )
        return [assemble(every)], True
    ranks = [_join(rank, found, problems) for rank in parts]
    if problems:
        raise RequestError(f"cannot read {url}", problems)
    return ranks, vouched


def _check_count(url: str, found: Found, manifest: Manifest | None, placeholder: Index) -> bool:
    """Hold the ranks against their names, and our own record of their number. True if there is one."""
    if found.numbering is not None:
        check_ranks(url, *found.numbering)
    present, recorded = list(range(len(found.ranks))), placeholder.get((PLACEHOLDER_FIELD,))
    if manifest is not None:
        check_ranks(url, present, manifest.mesh.tp * manifest.mesh.pp, " by its manifest")
    elif isinstance(recorded, Value) and isinstance(recorded.content, int):
        check_ranks(url, present, recorded.content, f" by {found.beside}")
    else:
        return False
    return True


def _manifest_of(folder: Folder, files: list[str], found: Found) -> tuple[str, Manifest | None]:
    """The manifest that lists these weights and its name, if they are a release."""
    names, numbered = {name for rank in found.ranks for name in rank}, found.numbering is not None
    # Most files carry their release's name, which saves opening every manifest of a long training run.
    anonymous = found.nameless or (not numbered and found.name in ("model", "pytorch_model"))
    for name in manifest_names(files):
        if anonymous or name.startswith(f"{found.name}."):
            manifest = read_manifest(folder, name)
            listed = {record.name for record in _checked_records(manifest, found)}
            if listed == names or (numbered and listed & names):
                return name, manifest
    return "", None


def _check_complete(folder: Folder, manifest: Manifest, files: list[str]) -> None:
    missing = [
        f"{file.name} is missing" + (f" (rank {file.rank})" if manifest.mesh.tp > 1 else "")
        for file in manifest.weights()
        if file.name not in files
    ]
    if missing:
        raise RequestError(f"the release {folder.url_of(manifest.name + SUFFIX)} is not complete", missing)


def _join(parts: dict[str, Index], found: Found, problems: list[Problem]) -> Index:
    """One rank's parts as one index. The index file must agree with what the parts hold."""
    joined: Index = {}
    homes: dict[str, str] = {}
    for name, index in parts.items():
        for path in index:
            key = ".".join(path)
            if homes.setdefault(key, name) != name:
                problems.append((key, f"is in both {homes[key]} and {name}"))
        joined |= index
    for key, name in (found.weight_map or {}).items():
        if homes.get(key) != name:
            problems.append((key, f"{found.beside} places it in {name}, which does not hold it"))
    return joined
