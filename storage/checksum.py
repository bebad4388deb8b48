"""CRC-32 of a byte string that arrives in pieces, in any order."""

import threading

from zlib_ng import zlib_ng

from shardflow.storage.folder import File, read_ranges


def crc32(data: bytes | memoryview) -> int:
    return zlib_ng.crc32(data)


def checksum_text(crc: int) -> str:
    return f"crc32:{crc:08x}"


class Crc:
    """A CRC is linear: the whole is the XOR of its pieces' CRCs, each shifted past the bytes after it."""

    __slots__ = ("_missing", "size", "value")
    _lock = threading.Lock()

    def __init__(self, size: int) -> None:
        self.size = size
        self.value = 0
        self._missing = size

    def add(self, offset: int, length: int, crc: int) -> None:
        """Each byte must be added exactly once."""
        shifted = zlib_ng.crc32_combine(crc, 0, self.size - offset - length)
        with self._lock:
            self.value ^= shifted
            self._missing -= length

    def absorb(self, other: "Crc") -> None:
        """The other pieces of the same string."""
        with self._lock:
            self.value ^= other.value
            self._missing -= other.summed

    @property
    def summed(self) -> int:
        return self.size - self._missing

    @property
    def complete(self) -> bool:
        return self._missing == 0


def add_ranges(
    crc: Crc, file: File, spans: list[tuple[int, int]], buffer: memoryview, origin: int = 0
) -> None:
    """Read (start, stop) spans of a file into a CRC that starts at `origin`, a bufferful at a time."""
    batch: list[tuple[File, int, memoryview]] = []

    def drain() -> None:
        read_ranges(batch)
        for _, offset, data in batch:
            crc.add(offset - origin, len(data), crc32(data))
        batch.clear()

    used = 0
    for start, stop in spans:
        while start < stop:
            length = min(stop - start, len(buffer) - used)
            batch.append((file, start, buffer[used : used + length]))
            start, used = start + length, used + length
            if used == len(buffer):
                drain()
                used = 0
    drain()


def mismatch(file: File, expected: str, crc: Crc) -> str | None:
    if not expected.startswith("crc32:"):
        return f"{file.name}: this version cannot check a {expected.partition(':')[0]} checksum"
    found = checksum_text(crc.value)
    return None if found == expected else f"{file.name}: expected checksum {expected}, found {found}"
