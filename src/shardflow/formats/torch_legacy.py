"""Reading torch.save as it was before 1.6: five pickles, then each storage behind its length."""

import io
from typing import IO, cast

from shardflow.errors import IncompleteError, RequestError
from shardflow.formats.limits import MAX_PICKLE
from shardflow.formats.metadata import Metadata
from shardflow.formats.pickles import Persistent, unpickle
from shardflow.formats.streams import FileStream
from shardflow.formats.torch_objects import flatten
from shardflow.formats.torch_reader import Record, to_index
from shardflow.formats.torch_tensors import storage_of
from shardflow.index.entries import Index
from shardflow.index.stored import Storage
from shardflow.storage.folder import File, read_ranges

_MAGIC = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little") + b"."
_COUNT = 8


def recognises(head: bytes) -> bool:
    return head.startswith(b"\x80") and _MAGIC in head[:32]


class _Header(io.BufferedReader):
    def read(self, size: int | None = -1, /) -> bytes:
        """A pickle can claim any length."""
        return super().read(min(size or 0, MAX_PICKLE))


def read(file: File) -> tuple[Index, Metadata]:
    stream = _Header(FileStream(file, MAX_PICKLE), 1 << 16)
    references: list[Persistent] = []
    _, _, system, root, order = (unpickle(cast(IO[bytes], stream), references) for _ in range(5))
    if not isinstance(system, dict) or not system.get("little_endian"):
        raise RequestError("its tensors are big-endian. Load it with torch and save it again")
    storages = {storage[0]: storage[1:] for storage in map(storage_of, references) if storage}
    if not isinstance(order, list) or not all(isinstance(key, str) and key in storages for key in order):
        raise RequestError("its list of storages is damaged, or names one of an unknown type")
    records, end = {}, stream.tell()
    for key in order:
        dtype, length = storages[key]
        records[key] = Record(file, Storage(end + _COUNT, length * dtype.size, None))
        end += _COUNT + length * dtype.size
    if end > file.size:
        raise IncompleteError(f"truncated: expected {end} bytes, found {file.size}")
    stated = {key: memoryview(bytearray(_COUNT)) for key in records}
    read_ranges((file, records[key].storage.offset - _COUNT, buffer) for key, buffer in stated.items())
    if any(int.from_bytes(buffer, "little") != storages[key][1] for key, buffer in stated.items()):
        raise RequestError("its storages do not lie where its pickle says")
    entries, metadata = flatten(root)
    return to_index(entries, records), metadata
