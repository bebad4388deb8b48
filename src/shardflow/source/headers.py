"""The headers of a checkpoint's files, joined rank by rank and held against all that tells their number."""

import functools
from collections.abc import Iterable

from shardflow.errors import IncompleteError, RequestError
from shardflow.formats import read_header
from shardflow.index.entries import Index, Value
from shardflow.layouts.names import DCP_SHARD
from shardflow.schema.manifest import SUFFIX, Manifest
from shardflow.schema.values import MAX_WORLD
from shardflow.source.discovery import Found, check_ranks
from shardflow.source.dtensors import assemble, holds_shards, least_world, with_whole_shapes
from shardflow.storage.folder import Folder, Stat, each_file
from shardflow.wording import Problem, count

PLACEHOLDER_FIELD = "shardflow_tensor_parallel_size"


def _is_shard(path: str) -> bool:
    return DCP_SHARD.fullmatch(path.rpartition("/")[2]) is not None


class Headers:
    """A folder's files, each pinned and read at most once."""

    def __init__(self, folder: Folder, listing: dict[str, Stat]) -> None:
        self.folder, self.listing = folder, listing
        self.pin = functools.cache(folder.open)
        self.read = functools.cache(lambda name: read_header(self.pin(name), as_shard=_is_shard(name)))

    def holds_whole_tensors(self, name: str) -> bool:
        return self._fault(name) is None and not holds_shards(self.read(name)[1])

    def holds_weights(self, name: str) -> bool:
        return bool(self.listing[name].size) and not all(
            isinstance(e, Value) for e in self.read(name)[1].values()
        )

    def world_of(self, name: str) -> int:
        if self._fault(name) is not None or not holds_shards(index := self.read(name)[1]):
            return 0
        return least_world([index]) or MAX_WORLD

    def faults(self, names: list[str]) -> list[RequestError]:
        return list(filter(None, each_file(self.folder, self._fault, names)))

    def _fault(self, name: str) -> RequestError | None:
        try:
            self.read(name)
        except RequestError as error:
            return error
        return None


def read_ranks(
    url: str, found: Found, manifest: Manifest | None, headers: Headers
) -> tuple[list[Index], bool]:
    """And whether a record of ours vouches for their number."""
    faults = headers.faults([name for rank in found.ranks for name in rank])
    problems: list[Problem] = [fault.headline for fault in faults]
    stub = found.beside if found.numbering and found.beside and headers.listing[found.beside].size else None
    try:
        count_is_known = _check_count(url, found, manifest, headers.read(stub)[1] if stub else {})
        if manifest is not None:
            check_complete(headers.folder, manifest, list(headers.listing))
    except RequestError as error:
        raise type(error)(error.headline, [*error.problems, *problems]) from None
    parts = [] if problems else [{name: headers.read(name)[1] for name in rank} for rank in found.ranks]
    every = [index for rank in parts for index in rank.values()]
    if not problems and found.kind == "shards":
        return [assemble(with_whole_shapes(every))], False
    strays = (name for rank in parts for name in rank if _is_shard(name) and holds_shards(rank[name]))
    problems += [f"{name}: it holds one rank's shards, but is listed among whole tensors" for name in strays]
    if not problems and (found.kind == "dtensors" or any(map(holds_shards, every))):
        if len(every) < (world := least_world(every)):
            advice = "All must lie in one folder, under names that differ only in the rank's number."
            raise IncompleteError(
                f"{url} holds DTensors of {world} ranks, but has {count(len(every), 'file')}", advice=advice
            )
        return [assemble(every)], True
    ranks = [_join(rank, found, problems) for rank in parts]
    if problems:
        raise unreadable(url, faults, problems)
    return ranks, count_is_known


def unreadable(url: str, faults: list[RequestError], problems: Iterable[Problem]) -> RequestError:
    """Files that are only unfinished may mend, so a sweep waits for them."""
    may_mend = faults and all(isinstance(fault, IncompleteError) for fault in faults)
    return (IncompleteError if may_mend else RequestError)(f"cannot read {url}", problems)


def _check_count(url: str, found: Found, manifest: Manifest | None, placeholder: Index) -> bool:
    """Hold the ranks against their names, and our own record of their number. True if there is one."""
    if found.numbering is not None:
        check_ranks(url, *found.numbering)
    present, recorded = list(range(len(found.ranks))), placeholder.get((PLACEHOLDER_FIELD,))
    if manifest is not None:
        check_ranks(url, present, len({file.rank for file in manifest.weights()}), " by its manifest")
    elif isinstance(recorded, Value) and isinstance(recorded.content, int):
        check_ranks(url, present, recorded.content, f" by {found.beside}")
    else:
        return False
    return True


def check_complete(folder: Folder, manifest: Manifest, files: list[str]) -> None:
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
