"""Folders in an S3 bucket: the tuned remote path."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import parse_qs

from shardflow.storage.checksum import checksum_text, checksum_value, crc32
from shardflow.storage.errors import BadUrlError, ChangedError, DeniedError, PermanentError
from shardflow.storage.folder import File, Folder, Lease, Stat, Tree, WritableFolder, Writer
from shardflow.storage.local_lease import LEASE_FILE
from shardflow.storage.ranged import RangedFile, Request
from shardflow.storage.remote_lease import RemoteLease, Slot
from shardflow.storage.retrying import Moved, TransientError, start
from shardflow.storage.s3_checked import (
    CheckedUpload,
    CheckedWriter,
    checks_parts,
    combined,
    upload_outlives_delete,
)
from shardflow.storage.s3_client import Bucket, PreconditionError, Reply, UnsupportedError, content_md5
from shardflow.storage.s3_uploads import S3Writer, abort_upload, abort_uploads, copy, least_part
from shardflow.storage.transfers import finish
from shardflow.storage.urls import public_url

_BRIEF = 1 / 6
"""A stalled request about the lease must be given up, and tried again, well before the lease ends."""
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")
"""How AWS ends their names, and those of their access points."""


def _stat(size: int, tag: str, modified: float | None = None) -> Stat:
    return Stat(size, "etag:" + tag.strip('"'), modified)


def _skew(reply: Reply) -> float:
    """How far this machine's clock is ahead of the store's, or up to a second more."""
    try:
        return (
            time.time() - parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"]).timestamp()
        )
    except (KeyError, ValueError):
        return 0.0


class S3File(RangedFile):
    """Every read names the pinned ETag, so the store itself refuses to mix two versions."""

    def __init__(self, folder: S3Folder, name: str, version: dict[str, Any]) -> None:
        self._bucket, self._key, self._version = folder.bucket, folder.key_of(name), version
        head = self._bucket.call("head_object", self._key, **version)
        modified = head["LastModified"].timestamp() + _skew(head) if "LastModified" in head else None
        super().__init__(folder, name, _stat(head["ContentLength"], head["ETag"], modified))
        self._tag, self.slots = head["ETag"], folder.bucket.slots

    async def fetch(self, request: Request) -> None:
        async def consume(reply: Reply, moved: Moved) -> None:
            if reply.get("ETag", self._tag) != self._tag:  # a store that ignores If-Match
                raise ChangedError.at(self.url)
            if reply["ContentLength"] != request.stop - request.start:
                raise TransientError(f"asked for {request.header}, and got {reply['ContentLength']} bytes")
            await request.receive(reply["Body"].read, moved)

        conditions = {"Range": request.header, "IfMatch": self._tag} | self._version
        try:
            await self._bucket.request("get_object", self._key, consume=consume, **conditions)
        except (PreconditionError, FileNotFoundError):
            raise ChangedError.at(self.url) from None

    def check_unchanged(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self._bucket.call("head_object", self._key, **self._version)["ETag"] == self._tag:
                return
        raise ChangedError.at(self.url)


class _S3Slot(Slot):
    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key = bucket, key

    def read(self) -> tuple[bytes, str] | None:
        async def consume(reply: Reply, moved: Moved) -> None:
            reply["data"] = await reply["Body"].read()

        try:
            reply = self._bucket.call("get_object", self._key, consume=consume, patience=_BRIEF)
        except FileNotFoundError:
            return None
        return reply["data"], reply["ETag"]

    def swap(self, data: bytes, version: str | None) -> str | None:
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        try:
            return self._put(data, **condition if self.atomic else {})
        except (PreconditionError, FileNotFoundError):
            return None
        except UnsupportedError:
            if not self.atomic:
                raise
            self.atomic = False
            return self._put(data)

    def erase(self, fence: Callable[[], None]) -> None:
        self._bucket.call("delete_object", self._key, fence=fence, patience=_BRIEF)

    def _put(self, data: bytes, **condition: Any) -> str:
        tag: str = self._bucket.call(
            "put_object", self._key, body=data, patience=_BRIEF, ContentMD5=content_md5(data), **condition
        )["ETag"]
        return tag


class S3Folder(WritableFolder):
    remote = checks_uploads = joinable = True

    def __init__(self, bucket: Bucket, prefix: str, versions: dict[str, str] | None = None) -> None:
        self.bucket, self._prefix, self._versions = bucket, prefix, versions or {}
        self.url = bucket.url_of(prefix)

    def key_of(self, name: str) -> str:
        return f"{self._prefix}/{name}" if self._prefix else name

    def address_of(self, name: str) -> str:
        """Without the endpoint: one store can go by several, and a source must be recognised under each."""
        return self.url_of(name)

    def _pages(self, **parameters: Any) -> Iterator[Reply]:
        pages = self.bucket.pages("list_objects_v2", self.key_of(""), **parameters)

        async def turn() -> Reply | None:
            return await anext(pages, None)

        while (page := finish([start(turn())])[0]) is not None:
            yield page

    def is_empty(self) -> bool:
        return not any(page.get("Contents") for page in self._pages(MaxKeys=1))

    def _objects(self, **parameters: Any) -> Iterator[tuple[str, Stat]]:
        for reply in self._pages(**parameters):
            skew = _skew(reply)
            for item in reply.get("Contents", ()):
                if (path := item["Key"].removeprefix(self.key_of(""))) and not path.endswith("/"):
                    yield path, _stat(item["Size"], item["ETag"], item["LastModified"].timestamp() + skew)

    def files(self) -> dict[str, Stat]:
        return dict(self._objects(Delimiter="/"))

    def children(self) -> list[str]:
        prefixes = (item for reply in self._pages(Delimiter="/") for item in reply.get("CommonPrefixes", ()))
        return [item["Prefix"].removeprefix(self.key_of("")).removesuffix("/") for item in prefixes]

    def tree(self) -> Tree:
        """One flat listing, which takes a request for a thousand objects, however they are nested."""
        return Tree.of(self._objects())

    def open(self, name: str) -> File:
        return S3File(self, name, {"VersionId": self._versions[name]} if name in self._versions else {})

    def child(self, name: str) -> S3Folder:
        return S3Folder(self.bucket, self.key_of(name).rstrip("/"))

    def lease(self, waiting: Callable[[str], None]) -> Lease:
        return RemoteLease(_S3Slot(self.bucket, self.key_of(LEASE_FILE)), self.url, waiting)

    def put(self, name: str, data: bytes) -> None:
        self.bucket.call("put_object", self.key_of(name), body=data, ContentMD5=content_md5(data))

    def least_window(self, size: int) -> int:
        return least_part(size)

    def create(self, name: str, size: int, window: int, checked: bool = False) -> Writer:
        return S3Writer(self.bucket, self.key_of(name), size, window, checked)

    def join(self, name: str, size: int, window: int, ticket: str) -> Writer:
        return S3Writer(self.bucket, self.key_of(name), size, window, False, ticket)

    def begin_uploads(self, names: Sequence[str], probe: str) -> dict[str, str]:
        replaces = not self.files_with(names).keys().isdisjoint(names)
        if replaces and not upload_outlives_delete(self.bucket, self.key_of(probe)):
            return {}
        if not checks_parts(self.bucket, self.key_of(probe)):
            return {}
        uploads = finish([start(CheckedUpload.begin(self.bucket, self.key_of(name))) for name in names])
        return {name: upload.id for name, upload in zip(names, uploads, strict=True)}

    def staging(self, hidden: str, uploads: Mapping[str, str]) -> S3Folder:
        return _UnfinishedUploads(self, hidden, uploads) if uploads else self.child(hidden)

    def take(self, staging: WritableFolder, name: str, checksum: str, lease: Lease) -> None:
        assert isinstance(staging, S3Folder)
        staging.hand_over(name, checksum, self.key_of(name), lease)

    def hand_over(self, name: str, checksum: str, key: str, lease: Lease) -> None:
        """Give a staged file this final key."""
        copy(self.bucket, self.key_of(name), key, lease)

    def drop_taken(self, name: str) -> None:
        finish([start(self._erase(name))])

    def retire(self, name: str, stat: Stat, lease: Lease) -> None:
        """If-Match keeps a delete that was long on its way from hitting a successor's file, where the store
        honours it."""
        lease.check()
        key, tag = self.key_of(name), f'"{stat.identity.removeprefix("etag:")}"'
        with contextlib.suppress(FileNotFoundError):
            try:
                self.bucket.call("delete_object", key, fence=lease.fence, IfMatch=tag)
            except (UnsupportedError, DeniedError):
                self.bucket.call("delete_object", key, fence=lease.fence)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.bucket.call("delete_object", self.key_of(name))

    def drop_unfinished(
        self, names: Iterable[str], lease: Lease | None = None, only_empty: bool = False
    ) -> None:
        abort_uploads(self.bucket, map(self.key_of, names), lease.fence if lease else None, only_empty)

    def destroy(self) -> None:
        finish([start(self._erase(name)) for name, _ in self._objects()])

    async def _erase(self, name: str) -> None:
        """In a versioned bucket a plain delete would keep, and bill, a second copy of every release."""
        key = self.key_of(name)
        async with self.bucket.slots:
            with contextlib.suppress(FileNotFoundError):
                version = (await self.bucket.request("head_object", key)).get("VersionId")
                with contextlib.suppress(PermanentError):
                    if version not in (None, "null"):
                        await self.bucket.request("delete_object", key, VersionId=version)
                        return
                await self.bucket.request("delete_object", key)


class _UnfinishedUploads(S3Folder):
    """A staging folder whose files are uploads to their final keys. Other names lie in its hidden folder."""

    readable = False

    def __init__(self, dest: S3Folder, hidden: str, uploads: Mapping[str, str]) -> None:
        super().__init__(dest.bucket, dest.key_of(hidden))
        self.uploads = uploads
        self._uploads = {
            name: CheckedUpload(self.bucket, dest.key_of(name), id) for name, id in uploads.items()
        }

    def files_with(self, names: Iterable[str]) -> dict[str, Stat]:
        begun = [name for name in names if name in self._uploads]
        listed = finish([start(self._uploads[name].parts()) for name in begun])
        crcs = {name: combined(parts) for name, parts in zip(begun, listed, strict=True) if parts is not None}
        return {name: Stat(crc.size, checksum_text(crc.value)) for name, crc in crcs.items()}

    def put(self, name: str, data: bytes) -> None:
        if name in self._uploads:
            finish([start(self._uploads[name].send(1, data, crc32(data)))])
        else:
            super().put(name, data)

    def create(self, name: str, size: int, window: int, checked: bool = False) -> Writer:
        return CheckedWriter(self._uploads[name], window)

    def join(self, name: str, size: int, window: int, ticket: str) -> Writer:
        return self.create(name, size, window)

    def hand_over(self, name: str, checksum: str, key: str, lease: Lease) -> None:
        lease.check()
        self._uploads[name].complete(checksum_value(checksum), lease.fence)

    def drop_taken(self, name: str) -> None:
        """The upload has become the file."""

    def drop_unfinished(
        self, names: Iterable[str], lease: Lease | None = None, only_empty: bool = False
    ) -> None:
        """By their ids, which are this run's alone. A successor's uploads have the same keys."""

        async def abort(upload: CheckedUpload) -> None:
            async with self.bucket.slots:
                await abort_upload(self.bucket, upload.key, upload.id)

        names = set(names)
        finish([start(abort(self._uploads[name])) for name in names & self._uploads.keys()])
        super().drop_unfinished(names - self._uploads.keys(), lease, only_empty)


def _parse(url: str, options: dict[str, Any], flag: str) -> tuple[Bucket, str, str | None]:
    path, _, query = url.partition("://")[2].partition("?")
    name, _, key = path.partition("/")
    fields = parse_qs(query)
    if not name or "@" in path.partition("/")[0] or ":" in name or (query and set(fields) != {"versionId"}):
        raise BadUrlError(
            f"cannot open {public_url(url)}: expected s3://BUCKET/KEY. Give credentials with {flag}"
        )
    if {".", "..", ""}.intersection(key.strip("/").split("/") if key.strip("/") else ()):
        raise BadUrlError(
            f"cannot open {public_url(url)}: stores disagree on what `.`, `..` and `//` mean in a key"
        )
    return Bucket(name, options, flag), key.strip("/"), fields.get("versionId", [None])[0]


def s3_folder(url: str, options: dict[str, Any], flag: str) -> S3Folder:
    bucket, key, version = _parse(url, options, flag)
    if version:
        raise BadUrlError(f"cannot write to {public_url(url)}: a folder has no versionId")
    if bucket.name.endswith(_DIRECTORY_BUCKETS):
        raise BadUrlError(
            f"cannot write to {public_url(url)}: an S3 Express directory bucket lacks Content-MD5 and "
            "listing by key, on which publishing relies. Publish to a general purpose bucket"
        )
    return S3Folder(bucket, key)


def locate_s3(url: str, options: dict[str, Any], flag: str) -> tuple[Folder, str | None]:
    bucket, key, version = _parse(url, options, flag)
    parent, _, name = key.rpartition("/")
    if not key:
        return S3Folder(bucket, ""), None
    if version is None:
        with contextlib.suppress(
            FileNotFoundError, PermanentError
        ):  # HEAD has no body, so the listing says why
            if not url.endswith("/"):
                bucket.call("head_object", key)
                return S3Folder(bucket, parent), name
        if not (folder := S3Folder(bucket, key)).is_empty():
            return folder, None
    return S3Folder(bucket, parent, {name: version} if version else {}), name
