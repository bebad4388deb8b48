"""Checking a source's recorded CRCs from the reads that are made anyway."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from shardflow.index.entries import Rank
from shardflow.index.stored import Storage, Stored
from shardflow.index.tensors import stored_parts
from shardflow.storage.checksum import Crc, Stretches, add_ranges, crc32, mismatch
from shardflow.storage.folder import File
from shardflow.wording import Problem

Sums = dict[tuple[str, str], Stretches]
"""What has been read, by a file's address and record."""


def add_sums(sums: Sums, more: Sums) -> None:
    """A stretch that overlaps a known one is passed over, and the rest of it read again in the end."""
    for name, stretches in more.items():
        for stretch in stretches:
            sums.setdefault(name, Stretches()).add(*stretch)


class Ledger:
    """The CRCs of a checkpoint's bytes, wherever a container or a manifest has one to hold them against."""

    def __init__(self, ranks: Sequence[Rank], checksums: Mapping[File, str], sums: Sums) -> None:
        """It adds to `sums`."""
        self._ranks, self._checksums, self._sums = ranks, checksums, sums

    def watches(self, stored: Stored) -> bool:
        return _storage_with_crc(stored) is not None or stored.file in self._checksums

    def see(self, file: File, offset: int, data: memoryview) -> None:
        stretches = self._stretches(file)
        for start, stop in stretches.unknown(offset, offset + len(data)):
            stretches.add(start, stop, crc32(data[start - offset : stop - offset]))

    def problems(self, buffer: memoryview, alive: Callable[[], None]) -> Iterator[Problem]:
        """Reads whatever was not seen: headers, and the rest of a storage behind a view."""
        for (file, storage), key in self._storages().items():
            if self._crc(file, storage.offset, storage.size, buffer).value != storage.crc:
                yield key, f"fails the CRC that {file.name} records for it"
            alive()
        for file, expected in self._checksums.items():
            if fault := mismatch(file.name, expected, self._crc(file, 0, file.size, buffer).value):
                yield fault

    def _storages(self) -> dict[tuple[File, Storage], str]:
        """Each with the first key that lies in it."""
        storages: dict[tuple[File, Storage], str] = {}
        for tensors in self._ranks:
            for key, tensor in tensors.items():
                for stored in stored_parts(tensor):
                    if storage := _storage_with_crc(stored):
                        storages.setdefault((stored.file, storage), key)
        return storages

    def _stretches(self, file: File) -> Stretches:
        return self._sums.setdefault((file.address, file.record), Stretches())

    def _crc(self, file: File, start: int, size: int, buffer: memoryview) -> Crc:
        """Of a range of the file, for which only the gaps between the known stretches are read."""
        whole, gaps, end = Crc(size), [], start
        for first, last, crc in self._stretches(file).within(start, start + size):
            gaps.append((end, first))
            whole.add(first - start, last - first, crc)
            end = last
        add_ranges(whole, file, [*gaps, (end, start + size)], buffer, start)
        return whole


def _storage_with_crc(stored: Stored) -> Storage | None:
    return stored.storage if stored.storage is not None and stored.storage.crc is not None else None
