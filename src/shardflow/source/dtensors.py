"""Per-rank files of DTensors or ShardedTensors, as verl and FSDP save them, put together as one index."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from shardflow.index.boxes import Box, Shape, extent, is_possible, whole
from shardflow.index.chunks import Chunk, Chunked, coverage_fault
from shardflow.index.entries import (
    DIFFERS_BY_RANK,
    NO_SHARD,
    Entry,
    Index,
    Path,
    Shard,
    Unreadable,
    UnreadableShard,
    Value,
    agreed,
    unfolded,
)
from shardflow.index.stored import Stored


def holds_shards(index: Index) -> bool:
    return any(isinstance(entry, Shard | UnreadableShard) for entry in index.values())


def least_world(indexes: Sequence[Index]) -> int:
    """How many ranks their DTensors were spread over at least; 0 where none tells."""
    return max(
        (entry.world for index in indexes for entry in index.values() if isinstance(entry, Shard)), default=0
    )


def with_whole_shapes(indexes: Sequence[Index]) -> list[Index]:
    """For shards that know only their own place: a tensor reaches as far as its furthest one."""
    shapes: dict[tuple[Path, int], Shape] = {}
    for index in indexes:
        for path, entry in index.items():
            if isinstance(entry, Shard):
                key = path, len(entry.shape)
                shapes[key] = tuple(map(max, entry.shape, shapes.get(key, entry.shape)))

    def widened(path: Path, entry: Entry) -> Entry:
        if not isinstance(entry, Shard):
            return Unreadable("one of the files does not say where its share lies")
        shape = shapes[path, len(entry.shape)]
        return (
            replace(entry, shape=shape) if is_possible(shape) else Unreadable("its shares lie too far apart")
        )

    return [{path: widened(path, entry) for path, entry in index.items()} for index in indexes]


def assemble(indexes: Sequence[Index]) -> Index:
    """A plain tensor is a copy on each rank that has it, never a shard."""
    found: dict[Path, list[Entry]] = defaultdict(list)
    for index in indexes:
        for path, entry in index.items():
            found[path].append(entry)
    tied: dict[object, Chunked] = {}
    return {path: _joined(entries, tied) for path, entries in found.items()}


def _agreed_value(copies: list[Value]) -> Value:
    def unfold() -> Index:
        return agreed([dict(unfolded({(): copy})) for copy in copies])

    def literal() -> object:
        if unfold() == {(): DIFFERS_BY_RANK} or not (copies[0].literal or copies[0].plain):
            raise ValueError(f"a {copies[0].kind} that is not plain, or differs between ranks")
        return copies[0].literal() if copies[0].literal else copies[0].content

    return Value(copies[0].kind, unfold=unfold, literal=literal)


def _joined(entries: list[Entry], tied: dict[object, Chunked]) -> Entry:
    if isinstance(entries[0], Value) and all(isinstance(entry, Value) for entry in entries):
        return _agreed_value([entry for entry in entries if isinstance(entry, Value)])
    shards = []
    for entry in [each for each in entries if each != NO_SHARD] or entries:
        if isinstance(entry, Stored):
            entry = Shard(entry, entry.shape, whole(entry.shape), 1)
        if not isinstance(entry, Shard):
            return entry if isinstance(entry, Unreadable) else Unreadable("it is a tensor on some ranks only")
        shards.append(entry)
    dtype, shape = shards[0].stored.dtype, shards[0].shape
    copies: dict[Box, list[Stored]] = defaultdict(list)
    for shard in shards:
        stored = shard.stored
        if (stored.dtype, shard.shape) != (dtype, shape):
            first = f"{dtype} {list(shape)} in {shards[0].stored.file.name}"
            return Unreadable(f"it is {first}, but {stored.dtype} {list(shard.shape)} in {stored.file.name}")
        expected: Shape = (0,) if shard.box is None else extent(shard.box)
        if stored.shape != expected and not (0 in stored.shape and 0 in expected):
            return Unreadable(
                f"{stored.file.name} should hold {list(expected)} of it, not {list(stored.shape)}"
            )
        if shard.box is not None and 0 not in expected:
            copies[shard.box].append(stored)
    if fault := coverage_fault(shape, list(copies)):
        return Unreadable(f"{fault}: a rank's file is missing, or is there twice")
    chunks = [Chunk(box, first, tuple(rest)) for box, (first, *rest) in copies.items()]
    # Keys that share their storage on every rank stay one object, which is how a tie is recognised.
    tensor = Chunked(
        dtype, shape, shards[0].stored.file, [len(each) for each in copies.values()], lambda: chunks
    )
    return tied.setdefault((dtype, shape, *chunks), tensor)
