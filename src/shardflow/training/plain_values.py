"""The small values of a checkpoint as Python's own: settings, counters and tensors of one element."""

import struct
from collections import defaultdict
from dataclasses import dataclass

from shardflow.errors import RequestError
from shardflow.index.dtypes import DTYPES, DType
from shardflow.index.entries import Entry, Index, ListIndex, Value
from shardflow.index.tensors import OnDisk, stored_parts

_NUMBERS = {"float32": "<f", "float64": "<d", "int32": "<i", "int64": "<q"}


@dataclass(frozen=True)
class Scalar:
    """A tensor without axes."""

    dtype: DType
    data: bytes

    @staticmethod
    def of(number: float) -> "Scalar":
        return Scalar(DTYPES["float32"], struct.pack("<f", number))

    @property
    def number(self) -> float:
        found: float = struct.unpack(_NUMBERS[self.dtype.name], self.data)[0]
        return found


def scalar(entry: Entry, name: str) -> Scalar | None:
    """Every rank that saved a copy must have saved the same."""
    if not isinstance(entry, OnDisk) or entry.shape or entry.dtype.name not in _NUMBERS:
        return None
    (first,) = stored_parts(entry)
    copies = [first, *(() if entry is first else entry.chunks[0].copies)]  # type: ignore[union-attr]
    found = {copy.file.read(copy.offset, copy.nbytes) for copy in copies}
    if len(found) > 1:
        raise RequestError(f"{name} differs between the ranks, as if they were saved at different steps")
    return Scalar(entry.dtype, found.pop())


def by_first_step(index: Index) -> dict[str, Index]:
    found: dict[str, Index] = defaultdict(dict)
    for path, entry in index.items():
        if path:
            found[path[0]][path[1:]] = entry
    return dict(found)


def plain(index: Index, name: str) -> object:
    """Numbers, text, and lists, tuples and dicts of them. `name` is that of the index's root."""
    if (entry := index.get(())) is None:
        inner = {step: plain(own, f"{name}.{step}") for step, own in by_first_step(index).items()}
        return list(inner.values()) if inner and all(isinstance(step, ListIndex) for step in inner) else inner
    if number := scalar(entry, name):
        return number.number
    if isinstance(entry, Value) and entry.plain:
        return entry.content
    if isinstance(entry, Value) and (entry.literal or entry.unfold):
        try:
            return entry.literal() if entry.literal else plain(entry.unfold(), name)  # type: ignore[misc]
        except ValueError as error:
            raise RequestError(f"{name} cannot be carried over: it holds {error}") from None
    kind = entry.kind if isinstance(entry, Value) else "tensor"
    raise RequestError(f"{name} cannot be carried over: it is a {kind}, and no plain value")
