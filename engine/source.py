"""The fetch stage: find a checkpoint's files, pin them, and read their headers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardflow.discovery import Found, check_ranks, discover
from shardflow.errors import RequestError, ShardflowError
from shardflow.formats import read_index
from shardflow.index import Index, Value
from shardflow.manifest import SUFFIX, Manifest, manifest_names, read_manifest
from shardflow.probing import list_or_probe
from shardflow.recipe import Recipe
from shardflow.sidecars import Description, describe, is_sidecar
from shardflow.storage.folder import File, Folder, Stat, each_file
from shardflow.storage.urls import scheme
from shardflow.wording import Problem, some

PLACEHOLDER_FIELD = "shardflow_tensor_parallel_size"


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


def read_source(folder: Folder, target: str | None, recipe: Recipe) -> Source:
    listing = list_or_probe(folder, target)
    files = list(listing)
    pin = functools.cache(folder.open)
    header = functools.cache(lambda name: read_index(pin(name)))

    def holds_weights(name: str) -> bool:
        return bool(listing[name].size) and not all(isinstance(e, Value) for e in header(name)[1].values())

    def unreadable(name: str) -> str | None:
        try:
            header(name)
        except RequestError as error:
            return error.headline
        return None

    manifest: Manifest | None
    if target is not None and target in listing and target.endswith(SUFFIX):
        manifest_name, manifest = target, read_manifest(folder, target)
        _check_complete(folder, manifest, files)
        own = [file.name for file in manifest.files if file.role in ("weights", "index")]
        found = replace(discover(folder, own, own[0], holds_weights, recipe.source_tp), name=manifest.name)
    else:
        found = discover(folder, files, target, holds_weights, recipe.source_tp)
        manifest_name, manifest = _manifest_of(folder, files, found)
    names = [name for rank in found.ranks for name in rank]
    url = folder.url_of(names[0]) if len(names) == 1 and not found.numbering else folder.url_of(found.name)

    problems: list[Problem] = [problem for problem in each_file(folder, unreadable, names) if problem]
    stub = found.companion if found.numbering and found.companion and listing[found.companion].size else None
    try:
        vouched = _check_count(url, found, manifest, header(stub)[1] if stub else {})
        if manifest is not None:
            _check_complete(folder, manifest, files)
    except RequestError as error:
        raise type(error)(error.headline, [*error.problems, *problems]) from None
    parts = [] if problems else [{name: header(name)[1] for name in rank} for rank in found.ranks]
    ranks = [_join(rank, found, problems) for rank in parts]
    if problems:
        raise RequestError(f"cannot read {url}", problems)

    records = {pin(record.name): record for record in manifest.weights()} if manifest else {}
    warnings = [
        f"{file.name} was rewritten after it was published, so its checksum is not checked"
        for file, record in records.items()
        if record.size != file.size
    ]
    if found.ignored:
        warnings.append(f"ignored other weights in the folder: {some(found.ignored)}")
    description = describe(folder, files, recipe)
    belonging = filter(None, [*names, found.companion, manifest_name, *filter(is_sidecar, files)])
    return Source(
        url=url,
        name=found.name,
        format=header(names[0])[0].name,
        files=[pin(name) for name in names],
        ranks=ranks,
        numbered=found.numbering is not None,
        count_is_certain=vouched or found.count_is_certain,
        addresses=frozenset(map(folder.address_of, belonging))
        | {s.address for s in description.sidecars.values()},
        description=description,
        manifest=manifest,
        checksums={file: r.checksum for file, r in records.items() if r.checksum and r.size == file.size},
        warnings=(*warnings, *description.warnings),
    )


def _check_count(url: str, found: Found, manifest: Manifest | None, placeholder: Index) -> bool:
    """Hold the ranks against their names, and our own record of their number. True if there is one."""
    if found.numbering is not None:
        check_ranks(url, *found.numbering)
    present, recorded = list(range(len(found.ranks))), placeholder.get((PLACEHOLDER_FIELD,))
    if manifest is not None:
        check_ranks(url, present, manifest.mesh.tp, " by its manifest")
    elif isinstance(recorded, Value) and isinstance(recorded.content, int):
        check_ranks(url, present, recorded.content, f" by {found.companion}")
    else:
        return False
    return True


def _manifest_of(folder: Folder, files: list[str], found: Found) -> tuple[str, Manifest | None]:
    """The manifest that lists these weights and its name, if they are a release."""
    names, numbered = {name for rank in found.ranks for name in rank}, found.numbering is not None
    # Most files carry their release's name, which saves opening every manifest of a long training run.
    anonymous = not numbered and found.name in ("model", "pytorch_model")
    for name in manifest_names(files):
        if anonymous or name.startswith(f"{found.name}."):
            manifest = read_manifest(folder, name)
            listed = {file.name for file in manifest.weights()}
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
            if not key.isascii() and key.encode(errors="replace").decode() != key:
                problems.append(f"{name}: the key {key!a} is not valid text")
            if homes.setdefault(key, name) != name:
                problems.append((key, f"is in both {homes[key]} and {name}"))
        joined |= index
    for key, name in (found.weight_map or {}).items():
        if homes.get(key) != name:
            problems.append((key, f"{found.companion} places it in {name}, which does not hold it"))
    return joined
