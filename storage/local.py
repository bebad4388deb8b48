"""Folders on a mounted file system, read and written with positional system calls."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from pathlib import PurePosixPath

from shardflow.storage.descriptors import Descriptor, naming
from shardflow.storage.errors import ChangedError
from shardflow.storage.folder import File, Lease, Range, Stat, WritableFolder, Writer
from shardflow.storage.local_lease import LocalLease
from shardflow.storage.local_writer import JoinedWriter, LocalWriter, create_file, uncache


def _stat(result: os.stat_result) -> Stat:
    return Stat(result.st_size, f"mtime:{result.st_mtime_ns}", result.st_mtime)


class LocalFile(File):
    cheap_gap = 64 << 10

    def __init__(self, folder: LocalFolder, name: str) -> None:
        self._path = folder.path_of(name)
        self._handle = Descriptor(self._path, os.O_RDONLY)
        self._pinned = self._handle.pinned
        super().__init__(folder, name, _stat(self._pinned))

    def start_reading(self, ranges: Sequence[Range]) -> list[Future[None]]:
        with naming(self.url), self._handle.held() as descriptor:
            for offset, buffer in ranges:
                while len(buffer):
                    count = os.preadv(descriptor, [buffer], offset)
                    if count == 0:
                        raise ChangedError.at(self.url)
                    offset, buffer = offset + count, buffer[count:]
        return []

    def check_unchanged(self) -> None:
        try:
            now = os.stat(self._path)
        except FileNotFoundError:
            raise ChangedError.at(self.url) from None
        if _stat(now) != _stat(self._pinned) or not os.path.samestat(now, self._pinned):
            raise ChangedError.at(self.url)

    def close(self) -> None:
        self._handle.close()


class LocalFolder(WritableFolder):
    remote = False
    joinable = True

    def __init__(self, path: str, resolved: str | None = None) -> None:
        """A source gives `resolved`, where its path leads now. It is read there, even if a link moves on."""
        self.url, self._path = path, resolved or path
        self._opened: list[LocalFile] = []
        self._children: list[LocalFolder] = []
        self._created: dict[str, LocalWriter] = {}

    def path_of(self, name: str) -> str:
        return f"{self._path.rstrip('/')}/{name}"

    def address_of(self, name: str) -> str:
        return os.path.realpath(self.path_of(name))

    def files(self) -> dict[str, Stat]:
        found = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self._path) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):  # a link that leads nowhere, or a file just removed
                    if stat.S_ISREG((result := entry.stat()).st_mode):
                        found[entry.name] = _stat(result)
        return found

    def children(self) -> list[str]:
        try:
            return [entry.name for entry in os.scandir(self._path) if entry.is_dir(follow_symlinks=False)]
        except FileNotFoundError:
            return []

    def oddities(self) -> dict[str, str]:
        found = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self._path) as entries:
            for entry in entries:
                if not os.path.exists(entry.path):
                    found[entry.name] = "a link that leads nowhere"
                elif entry.is_dir():
                    found |= {entry.name: "a link to a folder"} if entry.is_symlink() else {}
                elif not entry.is_file():
                    found[entry.name] = "a pipe or a device, not a file"
        return found

    def obstacle(self, name: str) -> str | None:
        for folder in reversed(_folders_of(name)):
            if os.path.islink(self.url_of(folder)):
                return f"{folder} is a link, and nothing is changed through one"
            if os.path.isfile(self.url_of(folder)):
                return f"{folder} is a file, where a folder is needed"
        return f"{name} is a folder" if os.path.isdir(self.url_of(name)) else None

    def open(self, name: str) -> File:
        self._opened.append(file := LocalFile(self, name))
        return file

    def close(self) -> None:
        while self._opened:
            self._opened.pop().close()
        for child in self._children:
            child.close()

    def child(self, name: str) -> LocalFolder:
        child = (
            LocalFolder(self.url_of(name), self.path_of(name)) if name else LocalFolder(self.url, self._path)
        )
        self._children.append(child)
        return child

    def lease(self, waiting: Callable[[str], None]) -> Lease:
        return LocalLease(self.url, waiting)

    def put(self, name: str, data: bytes) -> None:
        os.makedirs(os.path.dirname(self.url_of(name)), exist_ok=True)
        draft = self._draft(name)
        try:
            with naming(draft), open(draft, "wb") as handle:
                handle.write(data)
                handle.flush()
                os.fsync(handle.fileno())
            os.replace(draft, self.url_of(name))
        finally:
            _unlink(draft)
        self.flush()

    def create(self, name: str, size: int, window: int, checked: bool = False) -> Writer:
        os.makedirs(os.path.dirname(self.url_of(name)), exist_ok=True)
        create_file(self.url_of(name), size)
        self._created[name] = LocalWriter(self.url_of(name), size, window)
        return self._created[name]

    def confirmed_content(self, name: str) -> Stat | None:
        return self._created[name].confirmed_content() if name in self._created else None

    def join(self, name: str, size: int, window: int, ticket: str) -> Writer:
        return JoinedWriter(self.url_of(name), size, window)

    def take(self, staging: WritableFolder, name: str, checksum: str, lease: Lease) -> None:
        lease.check()
        inner = _folders_of(name)
        if inner:
            os.makedirs(self.url_of(inner[0]), exist_ok=True)
        os.replace(staging.url_of(name), self.url_of(name))
        for folder in inner:
            self.child(folder).flush()

    def remove(self, name: str) -> None:
        _unlink(self._draft(name))
        _unlink(self.url_of(name))
        self.remove_if_empty(os.path.dirname(name))

    def remove_if_empty(self, path: str) -> None:
        with contextlib.suppress(OSError):
            for folder in [path, *_folders_of(path)] if path else ():
                with contextlib.suppress(FileNotFoundError):
                    os.rmdir(self.url_of(folder))

    def destroy(self) -> None:
        self.close()
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.url)

    def flush(self, names: Iterable[str] = ()) -> None:
        for name in names:
            _fsync(self.url_of(name))
            for folder in _folders_of(name):
                self.child(folder).flush()
        try:
            _fsync(self.url)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network mounts cannot sync a folder
                raise

    def free_bytes(self) -> int | None:
        path = self.url
        while not os.path.exists(path):
            path = os.path.dirname(path)
        usage = shutil.disk_usage(path)
        return usage.free if usage.total else None  # FUSE mounts of buckets report no size

    def _draft(self, name: str) -> str:
        """A fixed name, so that `remove` finds what a crash left."""
        folder, slash, file = name.rpartition("/")
        return self.url_of(f"{folder}{slash}.{file.lstrip('.')}.draft")


def _folders_of(name: str) -> list[str]:
    """Those that a name leads through, the innermost first."""
    return [str(folder) for folder in PurePosixPath(name).parents[:-1]]


def _unlink(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _fsync(path: str) -> None:
    """It also leaves the page cache, so that the next read of it meets the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(descriptor)
            uncache(descriptor, 0, 0)
    finally:
        os.close(descriptor)
