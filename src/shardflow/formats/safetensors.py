"""safetensors: an 8-byte length, a JSON header, then the tensors' bytes with no gaps."""

import json
import math
from typing import Any

from shardflow.errors import IncompleteError, RequestError
from shardflow.formats.blueprint import Blueprint, Contents, Payload
from shardflow.formats.limits import MAX_KEYS
from shardflow.formats.metadata import Metadata
from shardflow.formats.pickles import counts
from shardflow.index.boxes import Shape, is_possible, nbytes, row_major
from shardflow.index.dtypes import DTYPES, DType
from shardflow.index.entries import Index
from shardflow.index.stored import Stored
from shardflow.storage.folder import File
from shardflow.wording import is_text

SHARDING_NOTE = "DCP_SHARDING_INFO"
_MAX_HEADER = 100_000_000
_WORD = 8
_METADATA = "__metadata__"
_OF_THE_FILE = ("format", "DCP_VERSION", SHARDING_NOTE)
_BY_CODE = {dtype.safetensors: dtype for dtype in DTYPES.values() if dtype.safetensors}
_SUB_BYTE = {"F4": ("float4_e2m1fn", 4), "F6_E2M3": ("float6_e2m3fn", 6), "F6_E3M2": ("float6_e3m2fn", 6)}


def recognises(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"


def read(file: File) -> tuple[Index, Metadata]:
    index, notes = read_with_notes(file)
    if SHARDING_NOTE in notes and file.name.startswith("shard-"):
        advice = "Keep all ranks' files in one folder, under the names that DCP gave them"
        raise RequestError(f"it holds one rank's shards. {advice}")
    return index, metadata_of(notes)


def metadata_of(notes: dict[str, Any]) -> Metadata:
    """The format allows only text."""
    own = {name: text for name, text in notes.items() if name not in _OF_THE_FILE}
    valid = {name: text for name, text in own.items() if isinstance(text, str) and is_text(name + text)}
    return Metadata(
        valid, lost=tuple(f"the note {name!a}, which is not text" for name in own if name not in valid)
    )


def read_with_notes(file: File) -> tuple[Index, dict[str, Any]]:
    """And the header's `__metadata__`."""
    length = int.from_bytes(file.read(0, 8), "little")
    if length > _MAX_HEADER:
        raise RequestError(f"its header claims {length:,} bytes; the format allows {_MAX_HEADER:,}")
    data_start = 8 + length
    if data_start > file.size:
        raise IncompleteError(f"truncated: expected more than {data_start} bytes, found {file.size}")
    try:
        header = json.loads(file.read(8, length).decode(), object_pairs_hook=_without_duplicates)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"its header is not valid JSON: {error}") from None
    notes = header.pop(_METADATA, None)
    if len(header) > MAX_KEYS:
        raise RequestError(f"it has over {MAX_KEYS:,} entries, which is the limit")
    tensors = {key: _entry(file, data_start, key, fields) for key, fields in header.items()}

    index: Index = {}
    end = data_start
    for key, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if tensor.offset != end:
            raise RequestError(f"{key} starts at byte {tensor.offset}, but the data before it ends at {end}")
        end += tensor.nbytes
        index[key,] = tensor
    if end > file.size:
        raise IncompleteError(f"truncated: expected {end} bytes, found {file.size}")
    if end < file.size:
        raise RequestError(f"it has bytes after its last tensor: expected {end} bytes, found {file.size}")
    return index, notes if isinstance(notes, dict) else {}


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise RequestError(f"its header names {key} twice")
        fields[key] = value
    return fields


def _entry(file: File, data_start: int, key: str, fields: object) -> Stored:
    match fields:
        case {"dtype": str(code), "shape": declared, "data_offsets": [begin, end]} if (
            counts(declared) is not None and is_possible(declared) and counts([begin, end])
        ):
            dtype, shape = _element_type(key, code, tuple(declared))
        case _:
            raise RequestError(f"{key} lacks a valid dtype, shape or data_offsets")
    tensor = Stored(file, data_start + begin, dtype, shape, row_major(shape))
    if tensor.nbytes != end - begin:
        raise RequestError(
            f"{key} is {code} {declared}, which takes {tensor.nbytes} bytes, but has {end - begin}"
        )
    return tensor


def _element_type(key: str, code: str, shape: Shape) -> tuple[DType, Shape]:
    """The header counts sub-byte values one by one, whereas torch counts 4-bit floats in pairs."""
    if code == "F4" and shape and shape[-1] % 2 == 0:
        return _BY_CODE[code], (*shape[:-1], shape[-1] // 2)
    if code in _SUB_BYTE:
        name, bits = _SUB_BYTE[code]
        size, spare = divmod(math.prod(shape) * bits, 8)
        if spare:
            raise RequestError(f"{key} is {code} {list(shape)}, which does not fill whole bytes")
        return DType(name, 1, code, packed_shape=shape), (size,)
    if code not in _BY_CODE:
        raise RequestError(f"{key} has the unknown dtype {code}")
    return _BY_CODE[code], shape


def objection(key: str, dtype: DType, shape: Shape) -> str | None:
    if key == _METADATA:
        return "safetensors reserves this name; give it another with --rename"
    if dtype.safetensors is None or (dtype.safetensors == "F4" and not shape):
        return f"safetensors cannot hold this {dtype} tensor; use --format torch"
    return None


def blueprint(contents: Contents, metadata: Metadata) -> Blueprint:
    """Wide elements go first, which aligns every tensor without gaps. One that fills whole words may count as
    the widest."""

    def width(key: str) -> int:
        dtype, shape = contents[key]
        return _WORD if metadata.keeps_order and nbytes(dtype, shape) % _WORD == 0 else dtype.size

    header: dict[str, object] = {_METADATA: {"format": "pt", **metadata.notes}}
    payloads, end = [], 0
    for key in sorted(contents, key=width, reverse=True):
        dtype, shape = contents[key]
        size = nbytes(dtype, shape)
        if dtype.packed_shape is not None:
            shape = dtype.packed_shape
        elif dtype.safetensors == "F4":
            shape = (*shape[:-1], shape[-1] * 2)
        header[key] = {"dtype": dtype.safetensors, "shape": shape, "data_offsets": (end, end + size)}
        payloads.append(Payload(key, size))
        end += size
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER:
        raise RequestError(
            f"{len(contents):,} keys are too many for one safetensors file; use --format torch"
        )
    return Blueprint([len(text).to_bytes(8, "little") + text, *payloads])
