"""Reading torch.save: a zip of one pickle and the storages that its tensors are views of."""

import contextlib
import functools
import math
import posixpath
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from shardflow.errors import IncompleteError, RequestError
from shardflow.formats import zip_reader
from shardflow.formats.deflated import Inflated
from shardflow.formats.limits import MAX_PICKLE
from shardflow.formats.metadata import Metadata
from shardflow.formats.pickles import unpickle
from shardflow.formats.torch_objects import Leaf, flatten
from shardflow.formats.torch_tensors import LocalView, View, tensor_of
from shardflow.index.entries import Entry, Index, Path, Shard
from shardflow.index.stored import Storage, Stored
from shardflow.storage.checksum import Crc, add_ranges, crc32
from shardflow.storage.folder import File
from shardflow.wording import some

_Listing = dict[str, zipfile.ZipInfo]
_CACHED_PICKLE = 1024


@dataclass(frozen=True, slots=True)
class Record:
    file: File
    storage: Storage


def recognises(head: bytes) -> bool:
    return head.startswith(zip_reader.LOCAL_MAGIC)


def read(file: File, within: str | None = None) -> tuple[Index, Metadata]:
    """`within` puts what the archive holds under that key, so that it need not be a state dict."""
    listing = _listing(file)
    root = unpickle(_content(file, listing["data.pkl"]))
    entries, metadata = flatten(root if within is None else {within: root})
    return to_index(entries, _storages(file, listing, entries.values())), metadata


def read_tensor(file: File) -> Stored:
    """Of an archive that holds one tensor and nothing else."""
    if not recognises(file.read(0, 4)):
        raise RequestError("it is no torch.save archive: it is damaged, or in DCP's safetensors form")
    listing = _listing(file)
    data = _content(file, listing["data.pkl"])
    view = _bare_tensor(data) if len(data) <= _CACHED_PICKLE else _bare_tensor.__wrapped__(data)
    return _stored("it", view, _storages(file, listing, [view]))


@functools.lru_cache(1024)
def _bare_tensor(data: bytes) -> View:
    """Most chunks of a checkpoint have the same few pickles."""
    if not isinstance(view := tensor_of("it", unpickle(data)), View):
        raise RequestError("it is not a plain tensor")
    return view


def corrupt_records(file: File) -> list[str]:
    """The records of a zip archive that fail their CRC. It reads them all."""
    listed = (zip_reader.directory(file) or []) if recognises(file.read(0, 4)) else []
    buffer, corrupt = memoryview(bytearray(min(file.size, 8 << 20))), []
    for info, record in zip(listed, _records(file, listed), strict=True):
        start, size = record.storage.offset, record.storage.size
        add_ranges(crc := Crc(size), record.file, [(start, start + size)], buffer, start)
        if record.storage.crc not in (None, crc.value):
            corrupt.append(f"{info.filename} fails its CRC")
    return corrupt


def to_index(entries: dict[Path, Leaf], records: Mapping[str, Record]) -> Index:
    def entry(key: str, leaf: Leaf) -> Entry:
        if isinstance(leaf, LocalView):
            return Shard(_stored(key, leaf.local, records), leaf.shape, leaf.box, leaf.world)
        return _stored(key, leaf, records) if isinstance(leaf, View) else leaf

    return {path: entry(".".join(path), leaf) for path, leaf in entries.items()}


def _listing(file: File) -> _Listing:
    """By name below the folder of data.pkl, wherever zipping it again has put that."""
    listed = zip_reader.directory(file)
    if listed is None:
        raise IncompleteError(f"truncated: expected {_expected_size(file)} bytes, found {file.size}")
    files = [record for record in listed if not record.filename.endswith("/")]
    roots = [
        r.filename.removesuffix("data.pkl") for r in files if posixpath.basename(r.filename) == "data.pkl"
    ]
    if len(roots) != 1 or len({record.filename for record in files}) != len(files):
        held = some((record.filename for record in files[:100]), 3) or "nothing"
        raise RequestError(
            f"this zip archive was not written by torch.save. It holds {held}; unpack it first"
        )
    listing = {r.filename.removeprefix(roots[0]): r for r in files if r.filename.startswith(roots[0])}
    if "constants.pkl" in listing:
        raise RequestError("this is a TorchScript archive, which holds code. Save the module's state_dict()")
    if "byteorder" in listing and _content(file, listing["byteorder"]) != b"little":
        raise RequestError("its tensors are big-endian. Load it with torch and save it again")
    return listing


def _records(file: File, listed: list[zipfile.ZipInfo]) -> list[Record]:
    records = []
    for info, offset in zip(listed, zip_reader.data_offsets(file, listed), strict=True):
        crc = info.CRC or None  # torch can be told to write 0 instead
        if info.compress_type == zipfile.ZIP_STORED:
            records.append(Record(file, Storage(offset, info.file_size, crc)))
        else:
            inflated = Inflated(file, info.filename, offset, info.compress_size, info.file_size)
            records.append(Record(inflated, Storage(0, info.file_size, crc)))
    return records


def _content(file: File, info: zipfile.ZipInfo) -> bytes:
    if info.file_size > MAX_PICKLE:
        raise RequestError(f"{info.filename} has {info.file_size:,} bytes; the limit is {MAX_PICKLE:,}")
    (record,) = _records(file, [info])
    data = record.file.read(record.storage.offset, info.file_size)
    if record.storage.crc not in (None, crc32(data)):
        raise RequestError(f"{info.filename} is damaged: it fails the archive's own CRC")
    return data


def _views(leaves: Iterable[Leaf]) -> list[View]:
    inner = (leaf.local if isinstance(leaf, LocalView) else leaf for leaf in leaves)
    return [leaf for leaf in inner if isinstance(leaf, View)]


def _storages(file: File, listing: _Listing, leaves: Iterable[Leaf]) -> dict[str, Record]:
    used = {view.storage: info for view in _views(leaves) if (info := listing.get(f"data/{view.storage}"))}
    return dict(zip(used, _records(file, list(used.values())), strict=True))


def _stored(key: str, view: View, records: Mapping[str, Record]) -> Stored:
    if (record := records.get(view.storage)) is None:
        raise RequestError(f"{key} needs the record data/{view.storage}, which is missing")
    if view.storage_bytes != record.storage.size:
        raise RequestError(
            f"{key} needs a storage of {view.storage_bytes} bytes, found {record.storage.size}"
        )
    last = view.offset + sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))
    if math.prod(view.shape) and (last + 1) * view.dtype.size > record.storage.size:
        raise RequestError(f"{key} reaches past the end of its storage")
    offset = record.storage.offset + view.offset * view.dtype.size
    return Stored(record.file, offset, view.dtype, view.shape, view.strides, record.storage)


def _expected_size(file: File) -> str:
    if (size := zip_reader.intended_size(file)) is not None:
        return str(size)
    needed = file.size
    with contextlib.suppress(RequestError):  # the pickle comes first, so it may be whole
        entries, _ = flatten(unpickle(zip_reader.first_record(file, 16 << 20)))
        views = _views(entries.values())
        needed = max(needed, sum({view.storage: view.storage_bytes for view in views}.values()))
    return f"more than {needed}"
