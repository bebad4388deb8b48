"""Containers: torch.save, safetensors and DCP, read as an index and written from a blueprint.
A file's format is told by its first bytes, never by its name."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from shardflow.errors import STILL_WRITING, IncompleteError, RequestError
from shardflow.formats import (
    dcp_safetensors,
    dcp_writer,
    safetensors,
    torch_legacy,
    torch_reader,
    torch_writer,
)
from shardflow.formats.blueprint import Blueprint, Contents
from shardflow.formats.metadata import Metadata
from shardflow.index.dtypes import DType
from shardflow.index.entries import Index
from shardflow.storage.folder import File


@dataclass(frozen=True)
class Format:
    name: str
    objection: Callable[[str, DType, tuple[int, ...]], str | None]
    """Why the format cannot hold a tensor, if it cannot."""


@dataclass(frozen=True)
class FileFormat(Format):
    """Each file holds one rank's tensors, whole."""

    suffix: str
    blueprint: Callable[[Contents, Metadata], Blueprint]
    has_parts: bool = False


TORCH = FileFormat("torch", torch_writer.objection, ".pt", torch_writer.blueprint)
SAFETENSORS = FileFormat(
    "safetensors", safetensors.objection, ".safetensors", safetensors.blueprint, has_parts=True
)
DCP = Format("dcp", dcp_writer.objection)
DEEPSPEED = Format("deepspeed", torch_writer.objection)
"""A Universal Checkpoint: torch.save files for each parameter of an optimizer."""
FORMATS = {container.name: container for container in (TORCH, SAFETENSORS, DCP, DEEPSPEED)}

_READERS = [(TORCH, torch_reader), (SAFETENSORS, safetensors), (TORCH, torch_legacy)]
_PACKERS = {
    "gzip": (0, b"\x1f\x8b"),
    "zstd": (0, b"\x28\xb5\x2f\xfd"),
    "xz": (0, b"\xfd7zXZ"),
    "bzip2": (0, b"BZh"),
    "7-Zip": (0, b"7z\xbc\xaf"),
    "tar": (257, b"ustar"),
}
_WEB_PAGE = re.compile(rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|head|error)")


def read_index(file: File) -> tuple[Format, Index]:
    container, index, _ = read_header(file)
    return container, index


def read_header(file: File, as_shard: bool = False) -> tuple[Format, Index, Metadata]:
    """Touches headers only. The error's headline is one sentence that starts with the file's name.

    `as_shard` is for a file that will be joined with those of DCP's other ranks."""
    head = file.read(0, 512)
    try:
        for container, reader in [(SAFETENSORS, dcp_safetensors), *_READERS] if as_shard else _READERS:
            if reader.recognises(head):
                index, metadata = reader.read(file)
                return container, index, metadata
        raise (RequestError if head else IncompleteError)(unknown_content(head))
    except IncompleteError as error:
        raise IncompleteError(f"{file.name}: {error.headline}. {STILL_WRITING}") from None
    except RequestError as error:
        raise RequestError(f"{file.name}: {error.headline}") from None


def unknown_content(head: bytes) -> str:
    """What a file is that no reader recognises."""
    if not head:
        return "the file is empty"
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the weights. Run `git lfs pull`, or read hf://OWNER/NAME"
    if _WEB_PAGE.match(head):
        return "this is a web page, probably the error from a failed download. Download the file again"
    if head.startswith(b"\x80"):
        return "this is a bare pickle, which is never run. Save the weights with torch.save"
    for packer, (offset, magic) in _PACKERS.items():
        if head.startswith(magic, offset):
            return f"this was packed with {packer}. Unpack it first"
    if head.startswith(b"GGUF"):
        return "this is GGUF, which is not read. Use the weights that it was made from"
    if not any(head):
        return "it starts with zeros, as an unfinished download does"
    return f"this is neither a torch.save archive nor safetensors: it starts with {head[:12]!r}"
