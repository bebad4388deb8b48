"""Folders on any other fsspec file system, through its plain calls."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import os
import posixpath
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from datetime import datetime
from typing import Any, TypeVar

import fsspec

from shardflow.storage.azure import is_azure, wait_for_copy
from shardflow.storage.driver import FileSystem
from shardflow.storage.errors import ChangedError
from shardflow.storage.folder import File, Folder, Lease, Stat, Tree, WritableFolder, Writer
from shardflow.storage.local_lease import LEASE_FILE
from shardflow.storage.ranged import RangedFile, Request
from shardflow.storage.remote_lease import RemoteLease, Slot
from shardflow.storage.retrying import TransientError
from shardflow.storage.urls import public_url, scheme

T = TypeVar("T")

_BLOCK = 8 << 20
_TIMES = ("mtime", "last_modified", "LastModified", "created")
_VERSIONS = ("blob_id", "generation", "etag", "ETag", *_TIMES)
_FLAT_STORES = ("gs", "gcs", "az", "abfs", "abfss")
"""Their drivers list all below a prefix at once."""


def _stat(info: dict[str, Any]) -> Stat:
    return Stat(int(info["size"]), next((f"{key}:{info[key]}" for key in _VERSIONS if info.get(key)), ""))


def _modified(info: dict[str, Any]) -> float | None:
    when = next(filter(None, map(info.get, _TIMES)), None)
    if isinstance(when, datetime):
        return when.timestamp()
    return when if isinstance(when, int | float) else None


class GenericFile(RangedFile):
    """Plain calls cannot name a version, so a change is found afterwards, by `check_unchanged`."""

    copies_replies = True

    def __init__(self, folder: GenericFolder, name: str) -> None:
        self._folder, self.slots = folder, folder.system.slots
        super().__init__(folder, name, folder.stat(name))

    async def fetch(self, request: Request) -> None:
        def read() -> bytes:
            data = self._folder.read_range(self.name, request.start, request.stop)
            if len(data) != request.stop - request.start:
                raise TransientError(f"asked for {request.header}, and got {len(data)} bytes")
            return data

        try:
            request.deal(
                request.start, memoryview(await self._folder.system.request(f"read {self.url}", read))
            )
        except OSError:
            await asyncio.to_thread(self.check_unchanged)  # a change would explain it
            raise

    def check_unchanged(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self._folder.stat(self.name) == Stat(self.size, self.identity):
                return
        raise ChangedError.at(self.url)


class GenericWriter(Writer):
    """Plain files are written in order, so a window that comes early waits for its turn."""

    def __init__(self, folder: GenericFolder, name: str) -> None:
        self._system, self._action = folder.system, f"write {folder.url_of(name)}"
        driver, path = folder.system.driver, folder.path_of(name)
        self._handle = self._system.call(self._action, lambda: driver.open(path, "wb", block_size=_BLOCK))
        self._lock, self._position = threading.Lock(), 0
        self._early: dict[int, tuple[memoryview, Future[None]]] = {}

    def start_writing(self, offset: int, data: memoryview, crc: int) -> list[Future[None]]:
        written: Future[None] = Future()
        self._early[offset] = (data, written)
        with self._lock:
            while self._position in self._early:
                data, future = self._early.pop(self._position)
                if not future.set_running_or_notify_cancel():
                    break
                for first in range(0, len(data), _BLOCK):
                    self._once(self._handle.write, bytes(data[first : first + _BLOCK]))
                self._position += len(data)
                future.set_result(None)
        return [written]

    def _once(self, call: Callable[..., object], *arguments: object) -> None:
        """A stream cannot be rewound, so retries here are the driver's own."""
        try:
            call(*arguments)
            return
        except Exception as error:
            failure = self._system.judge(error, self._action)
        raise OSError(f"cannot {self._action}: {failure}") if isinstance(failure, TransientError) else failure

    def complete(self) -> None:
        self._once(self._handle.close)

    def abandon(self) -> None:
        """Closing commits a short file, but only under a staged name, which is then removed."""
        with contextlib.suppress(Exception):
            self._handle.close()


class _GenericSlot(Slot):
    atomic = False

    def __init__(self, folder: GenericFolder) -> None:
        self._folder, self.private = folder, scheme(folder.url) == "memory"

    def read(self) -> tuple[bytes, str] | None:
        try:
            data: bytes = self._folder.fresh("read", LEASE_FILE, self._folder.system.driver.cat_file)
        except FileNotFoundError:
            return None
        return data, hashlib.sha256(data).hexdigest()

    def swap(self, data: bytes, version: str | None) -> str | None:
        self._folder.put(LEASE_FILE, data)
        return hashlib.sha256(data).hexdigest()

    def erase(self, fence: Callable[[], None]) -> None:
        fence()
        self._folder.remove(LEASE_FILE)


class GenericFolder(WritableFolder):
    remote = True
    writer_buffer = 2 * _BLOCK
    immutable = False

    def __init__(self, system: FileSystem, path: str, url: str) -> None:
        self.system, self._path, self.url = system, path.rstrip("/"), url

    def path_of(self, name: str) -> str:
        return f"{self._path}/{name}" if name else self._path

    def address_of(self, name: str) -> str:
        on_disk = getattr(self.system.driver, "local_file", False)
        return os.path.realpath(self.path_of(name)) if on_disk else self.url_of(name)

    def fresh(self, verb: str, name: str, work: Callable[[str], T], patience: float = 4) -> T:
        """Call the driver on a name's path, past its cache of listings."""

        def uncached() -> T:
            if not self.immutable:
                self.system.driver.invalidate_cache()
            return work(self.path_of(name))

        return self.system.call(f"{verb} {self.url_of(name).rstrip('/')}", uncached, patience)

    def _listed(self, kind: str) -> dict[str, dict[str, Any]]:
        try:
            listed = self.fresh("list", "", lambda path: self.system.driver.ls(path, detail=True))
        except FileNotFoundError:
            return {}
        return {
            posixpath.basename(info["name"].rstrip("/")): info
            for info in listed
            if info["type"] == kind and info["name"].strip("/") != self._path.strip("/")
        }

    def files(self) -> dict[str, Stat]:
        return {name: self._dated(info) for name, info in self._listed("file").items()}

    def _dated(self, info: dict[str, Any]) -> Stat:
        return replace(_stat(info), modified=0.0 if self.immutable else _modified(info))

    def children(self) -> list[str]:
        return list(self._listed("directory"))

    def tree(self) -> Tree:
        if scheme(self.url) not in _FLAT_STORES:
            return super().tree()
        try:
            found = self.fresh("list", "", lambda path: self.system.driver.find(path, detail=True), 1000)
        except FileNotFoundError:
            return Tree()
        prefix = f"{self._path.strip('/')}/"
        paths = {name.lstrip("/"): info for name, info in found.items() if info["type"] == "file"}
        return Tree.of(
            (path.removeprefix(prefix), self._dated(info))
            for path, info in paths.items()
            if path.startswith(prefix) and not path.endswith("/")
        )

    def stat(self, name: str) -> Stat:
        return self._dated(self.fresh("read", name, self.system.driver.info))

    def read_range(self, name: str, first: int, stop: int) -> bytes:
        # The default cat_file opens a buffered file, which would read megabytes ahead.
        plain = type(self.system.driver).cat_file is fsspec.AbstractFileSystem.cat_file
        options = {"cache_type": "none"} if plain and not self.system.driver.async_impl else {}
        data: bytes = self.system.driver.cat_file(self.path_of(name), start=first, end=stop, **options)
        return data

    def open(self, name: str) -> File:
        return GenericFile(self, name)

    def child(self, name: str) -> GenericFolder:
        return type(self)(self.system, self.path_of(name), self.url_of(name).rstrip("/"))

    def lease(self, waiting: Callable[[str], None]) -> Lease:
        return RemoteLease(_GenericSlot(self), self.url, waiting)

    def _make(self) -> None:
        """Only real file systems need this. On an object store it could create a bucket."""
        if not self.system.driver.async_impl:
            self.fresh("write", "", lambda path: self.system.driver.makedirs(path, exist_ok=True))

    def put(self, name: str, data: bytes) -> None:
        self.child(posixpath.dirname(name))._make()
        self.fresh("write", name, lambda path: self.system.driver.pipe_file(path, data))

    def least_window(self, size: int) -> int:
        return 1 << 20

    def create(self, name: str, size: int, window: int, checked: bool = False) -> Writer:
        self.child(posixpath.dirname(name))._make()
        return GenericWriter(self, name)

    def take(self, staging: WritableFolder, name: str, checksum: str, lease: Lease) -> None:
        assert isinstance(staging, GenericFolder)
        driver, staged = self.system.driver, staging.path_of(name)

        def move(path: str) -> None:
            lease.fence()
            if type(driver).mv is not fsspec.AbstractFileSystem.mv and not driver.async_impl:
                driver.mv(staged, path)  # a real file system, which renames
            else:  # an object store's mv, like the default one, would take brackets in a name for a glob
                driver.cp_file(staged, path)

        if "/" in name:
            self.child(posixpath.dirname(name))._make()
        self._settle(name, lease)  # a dead run's copy may still be under way
        lease.check()
        self.fresh("write", name, move, patience=1000)
        if (outcome := self._settle(name, lease)) not in (None, "success"):
            lease.check()
            self.remove(name)
            raise OSError(f"the store's copy to {self.url_of(name)} has ended as {outcome}")

    def _settle(self, name: str, lease: Lease) -> str | None:
        """Wait for a copy that the store makes in the background, and tell how it has ended."""
        if is_azure(self.system):
            return wait_for_copy(self.system, self.path_of(name), self.url_of(name), lease)
        return None

    def drop_taken(self, name: str) -> None:
        self.remove(name)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.fresh("remove", name, self.system.driver.rm_file)

    def destroy(self) -> None:
        for name in self.children():
            self.child(name).destroy()
        for name in self.files():
            self.remove(name)
        with contextlib.suppress(Exception):  # most stores have no folders to remove
            self.system.driver.rmdir(self._path)


def generic_folder(url: str, options: dict[str, Any], flag: str) -> GenericFolder:
    system = FileSystem(url, options, flag)
    return GenericFolder(system, system.root, public_url(url).rstrip("/"))


def locate_in(
    system: FileSystem, path: str, url: str, kind: type[GenericFolder] = GenericFolder
) -> tuple[Folder, str | None]:
    shown, path = public_url(url).rstrip("/"), path.rstrip("/")
    with contextlib.suppress(FileNotFoundError):
        if system.call(f"read {shown}", lambda: system.driver.info(path))["type"] == "directory":
            return kind(system, path, shown), None
    return kind(system, posixpath.dirname(path), shown.rpartition("/")[0]), posixpath.basename(path)
