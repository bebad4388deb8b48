"""What shardflow asks of a place that holds files."""

from __future__ import annotations

import contextlib
import io
import posixpath
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from shardflow.storage.transfers import finish, stopped_by

T = TypeVar("T")
Name = TypeVar("Name")
Range = tuple[int, memoryview]
"""An offset in a file, and the buffer to fill from there."""
Confirmation = Literal["cache", "disk", "checksum", "readback"]
"""How it is known that a store holds the bytes that it was sent. docs/manifest.md explains each."""


@dataclass(frozen=True)
class Stat:
    size: int
    identity: str
    """Differs between two versions of a file: an ETag or version, else the time of the last change.
    Empty where the store tells neither."""
    modified: float | None = field(default=None, compare=False)
    """When it last changed, by this machine's clock, if the store tells."""


@dataclass(frozen=True)
class Tree:
    """All below a folder, by relative path; the folder's own is empty. Hidden folders are left out."""

    folders: dict[str, dict[str, Stat]] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    """Why, for each folder that could not be listed."""

    @staticmethod
    def of(files: Iterable[tuple[str, Stat]]) -> Tree:
        """From a flat listing."""
        tree = Tree()
        for path, stat in files:
            folder, _, name = path.rpartition("/")
            if not any(map(is_hidden, folder.split("/"))):
                tree.folders.setdefault(folder, {})[name] = stat
        return tree


class File(ABC):
    """One version of a file. Reads are safe from any thread."""

    cheap_gap: int
    """Reading through this many unwanted bytes costs less than one more request."""

    copies_replies = False
    """Whether a read passes through a second buffer of its own size."""

    modified: float | None = None
    """As in its Stat. None for one that lies in no store."""

    record = ""
    """For the unpacked bytes of an archive's record, which go by the archive's name: the record's."""

    def __init__(self, folder: Folder, name: str, stat: Stat) -> None:
        self.name = name
        self.url = folder.url_of(name)
        self.address = folder.address_of(name)
        self.remote = folder.remote
        self.size = stat.size
        self.identity = stat.identity
        self.modified = stat.modified

    @abstractmethod
    def start_reading(self, ranges: Sequence[Range]) -> list[Future[None]]:
        """Fill every buffer completely, now or by the time the futures are done."""

    @abstractmethod
    def check_unchanged(self) -> None:
        """Raise ChangedError unless the name still leads to the pinned version."""

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """Fewer bytes come back only where the file ends."""
        left = max(0, self.size - offset)
        buffer = bytearray(left if size is None else min(size, left))
        read_ranges([(self, offset, memoryview(buffer))])
        return bytes(buffer)


def read_ranges(requests: Iterable[tuple[File, int, memoryview]]) -> None:
    """Fill the buffers, in parallel where that pays."""
    by_file: dict[File, list[Range]] = defaultdict(list)
    for file, offset, buffer in requests:
        if len(buffer):
            by_file[file].append((offset, buffer))
    finish([future for file, ranges in by_file.items() for future in file.start_reading(ranges)])


class Writer(ABC):
    """A file of known size, written in windows from any thread."""

    confirmed: Confirmation | None = None
    """How each window is held against its CRC. Without that, only reading the whole file back can tell."""

    @abstractmethod
    def start_writing(self, offset: int, data: memoryview, crc: int) -> list[Future[None]]:
        """Write one window, now or by the time the futures are done. `crc` is the CRC-32 that it must have:
        a writer that finds another raises DamagedError."""

    @abstractmethod
    def complete(self) -> None:
        """Make the file readable. Every window has been written."""

    @abstractmethod
    def abandon(self) -> None:
        """Let go of an incomplete file, which its folder then removes. Harmless after `complete`."""

    def ticket(self) -> str:
        """What lets another machine `join` in writing this file."""
        return ""

    def leave(self) -> dict[int, str]:
        """End a joined writer's share. The receipts go to the writer that will complete the file."""
        return {}

    def accept(self, receipts: Mapping[int, str]) -> None:  # noqa: B027 - not every file can be joined
        """Count the windows that a joined writer has written."""


class Lease(ABC):
    """The right to be a folder's only writer."""

    exclusive = True
    """False where the store cannot enforce it."""

    @abstractmethod
    def check(self) -> None:
        """Ask the store, and raise LeaseLostError unless the lease is still ours."""

    @abstractmethod
    def fence(self) -> None:
        """Raise, without waiting for anything, if the lease may have run out since it was checked."""

    @abstractmethod
    def release(self) -> None: ...

    def erase_on_release(self) -> None:  # noqa: B027 - a lock on a disk never leaves a file
        """Leave nothing of the lease behind, because its folder is no longer in use."""


class Folder(ABC):
    """A directory or key prefix, which need not exist. A name with a slash leads into a folder inside."""

    url: str
    """Safe to show and to record: it holds no credential."""
    remote: bool
    readable = True
    """False for a staging folder of unfinished uploads. It lists the store's checksums as identities."""

    def url_of(self, name: str) -> str:
        return f"{self.url.rstrip('/')}/{name}"

    @abstractmethod
    def address_of(self, name: str) -> str:
        """Equal for two names that lead to one file."""

    @abstractmethod
    def files(self) -> dict[str, Stat]:
        """The files directly inside, as they are now."""

    def nested(self, names: Iterable[str]) -> dict[str, Stat]:
        """Those of these names that lead into a folder inside, and to a file there."""
        wanted = {name for name in names if "/" in name}
        found: dict[str, Stat] = {}
        for inner in sorted({posixpath.dirname(name) for name in wanted}):
            with contextlib.suppress(NotADirectoryError):
                found |= {f"{inner}/{name}": stat for name, stat in self.child(inner).files().items()}
        return {name: stat for name, stat in found.items() if name in wanted}

    def files_with(self, names: Iterable[str]) -> dict[str, Stat]:
        return self.files() | self.nested(names)

    @abstractmethod
    def open(self, name: str) -> File:
        """Pin the file's present version, or raise FileNotFoundError."""

    @abstractmethod
    def child(self, name: str) -> Folder:
        """`name` may be a relative path. An empty one gives this folder anew."""

    @abstractmethod
    def children(self) -> list[str]:
        """The folders or key prefixes directly inside. A link is none: it would show a folder twice."""

    def oddities(self) -> dict[str, str]:
        """What lies inside but is neither among `files` nor among `children`, and what it is."""
        return {}

    def obstacle(self, name: str) -> str | None:
        """Why a file of this name could not be made or removed inside this folder, if it could not."""
        return None

    def tree(self) -> Tree:
        """Folder by folder. A store that can list all its keys at once does that instead."""
        tree, level = Tree(), [""]

        def look(path: str) -> list[str]:
            folder = self.child(path)
            try:
                tree.folders[path] = folder.files()
                return [posixpath.join(path, name) for name in folder.children() if not is_hidden(name)]
            except PermissionError as error:
                if not path:
                    raise
                tree.unreadable[path] = error.strerror or str(error)
                return []

        while level:
            level = [path for paths in each_file(self, look, level) for path in paths]
        return tree

    def close(self) -> None:  # noqa: B027 - only local files hold anything open
        """Let go of the files opened so far, also through a child. The folder itself stays usable."""


class WritableFolder(Folder):
    writer_buffer = 0
    """Bytes that each writer holds beside the windows that it is given."""
    checks_uploads = False
    """Whether the store itself confirms the bytes of a `checked` file."""
    joinable = False
    """Whether several machines can write one file."""
    uploads: Mapping[str, str] = {}
    """In a staging folder of unfinished uploads, their ids by name."""

    @abstractmethod
    def child(self, name: str) -> WritableFolder: ...

    @abstractmethod
    def lease(self, waiting: Callable[[str], None]) -> Lease:
        """Wait to be the only writer. `waiting` is called with the holder now and then, and may raise."""

    @abstractmethod
    def put(self, name: str, data: bytes) -> None:
        """Replace a small file durably and in one step."""

    def least_window(self, size: int) -> int:
        """The smallest window in which a file of this size can be written; 0 where any will do."""
        return 0

    @abstractmethod
    def create(self, name: str, size: int, window: int, checked: bool = False) -> Writer:
        """Every write but the last will be `window` bytes long, at a multiple of `window`."""

    def confirmed_content(self, name: str) -> Stat | None:
        """The size and checksum that a file's confirmed windows add up to, where writers confirm them."""
        return None

    def join(self, name: str, size: int, window: int, ticket: str) -> Writer:
        """Write some windows of a file that another machine has created."""
        raise io.UnsupportedOperation(f"{self.url} takes a file from only one machine")

    def begin_uploads(self, names: Sequence[str], probe: str) -> dict[str, str]:
        """The id of an unfinished upload to each of these names, if the store checks what such an upload is
        sent. That is tried at the hidden name `probe`."""
        return {}

    def staging(self, hidden: str, uploads: Mapping[str, str]) -> WritableFolder:
        """Where files wait for their final names: as these uploads, or else in the hidden folder."""
        return self.child(hidden)

    @abstractmethod
    def take(self, staging: WritableFolder, name: str, checksum: str, lease: Lease) -> None:
        """Give a staged file its name here, under the lease. Returns once the store calls it done."""

    def drop_taken(self, name: str) -> None:
        """Remove a staged file, in stores where `take` copies it."""

    def retire(self, name: str, stat: Stat, lease: Lease) -> None:
        """Remove a published file, under the lease."""
        lease.check()
        self.remove(name)

    @abstractmethod
    def remove(self, name: str) -> None:
        """A file that is already gone is no error."""

    def remove_if_empty(self, path: str) -> None:
        """Remove a folder inside and those that lead to it, as far as they are empty. A store has none."""

    def drop_unfinished(
        self, names: Iterable[str], lease: Lease | None = None, only_empty: bool = False
    ) -> None:
        """Abort unfinished uploads to these names, in stores that keep them apart from the files."""

    @abstractmethod
    def destroy(self) -> None:
        """Remove the folder with all that it holds."""

    def flush(self, names: Iterable[str] = ()) -> None:
        """Make these files, and the list of names, survive a power cut. A store does so by itself."""

    def free_bytes(self) -> int | None:
        """None where the store has no limit to speak of."""
        return None


def is_plain_name(name: str) -> bool:
    """Whether a name read from an index, manifest or journal stays inside its folder."""
    return name not in ("", ".", "..") and not any(character in name for character in "/\\\0")


def is_inner_path(path: str) -> bool:
    """The same for a name that may lead into visible folders."""
    *folders, name = path.split("/")
    return all(map(is_plain_name, [*folders, name])) and not any(map(is_hidden, folders))


def is_hidden(folder: str) -> bool:
    return folder.startswith(".") or folder == "lost+found"


def each_file(place: Folder | File, work: Callable[[Name], T], names: Sequence[Name]) -> list[T]:
    """Several files at a time where each request has to wait for the network."""
    if not place.remote or len(names) < 2:
        return list(map(work, names))
    stop, pool = threading.Event(), ThreadPoolExecutor(8)

    def stoppable(name: Name) -> T:
        with stopped_by(stop):
            return work(name)

    try:
        return finish([pool.submit(stoppable, name) for name in names])
    finally:
        stop.set()
        pool.shutdown(wait=False)
