"""Writing torch.save: a dict in which each tensor owns one contiguous storage.

`.format_version` is left out: it would let readers assume torch's own record offsets.
"""

import math
import pickle
from collections.abc import Iterator
from dataclasses import dataclass

from shardflow.formats import opcodes as op
from shardflow.formats.blueprint import Blueprint, Contents, Payload
from shardflow.formats.metadata import Metadata
from shardflow.formats.zip_writer import archive
from shardflow.index.boxes import Shape, row_major
from shardflow.index.dtypes import DType


@dataclass(frozen=True)
class Held:
    """The place of a tensor among plain values."""

    key: str


def objection(key: str, dtype: DType, shape: Shape) -> str | None:
    if dtype.packed_shape is not None:
        return f"torch cannot hold {dtype} {list(dtype.packed_shape)}; use --format safetensors"
    return None


def blueprint(contents: Contents, metadata: Metadata) -> Blueprint:
    items = [(op.text(key), _tensor(str(number), *contents[key])) for number, key in enumerate(contents)]
    payloads = [Payload(key, math.prod(shape) * dtype.size) for key, (dtype, shape) in contents.items()]
    content = _state_dict(items, metadata)
    if metadata.container is not None:
        beside = [(op.text(name), op.plain(value)) for name, value in metadata.beside.items()]
        content = op.dict_of([(op.text(metadata.container), content), *beside])
    return _archive(content, payloads)


def _state_dict(items: list[tuple[bytes, bytes]], metadata: Metadata) -> bytes:
    if not metadata.modules:
        return op.dict_of(items)
    modules = op.ordered_dict_of(
        (op.text(path[-1]), op.plain(facts)) for path, facts in metadata.modules.items()
    )
    attributes = op.dict_of([(op.text("_metadata"), modules)])
    return op.ordered_dict_of(items) + attributes + pickle.BUILD


def bare_tensor(key: str, dtype: DType, shape: Shape) -> Blueprint:
    """A file that torch loads as one tensor."""
    return _archive(_tensor("0", dtype, shape), [Payload(key, math.prod(shape) * dtype.size)])


def nested(value: object, contents: Contents) -> Blueprint:
    """A file that torch loads as this value, with a tensor for each Held in it."""
    payloads: list[Payload] = []

    def tensor(held: object) -> bytes:
        assert isinstance(held, Held)
        dtype, shape = contents[held.key]
        payloads.append(Payload(held.key, math.prod(shape) * dtype.size))
        return _tensor(str(len(payloads) - 1), dtype, shape)

    return _archive(op.plain(value, tensor), payloads)


def held_in(value: object) -> Iterator[str]:
    """The keys of its tensors."""
    if isinstance(value, Held):
        yield value.key
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from held_in(inner)


def small(value: object) -> bytes:
    """A file that torch loads as this value."""
    segments = _archive(op.plain(value), []).segments
    return b"".join(segment for segment in segments if isinstance(segment, bytes))


def _archive(content: bytes, payloads: list[Payload]) -> Blueprint:
    return archive(
        [
            ("archive/data.pkl", op.document(content)),
            ("archive/byteorder", b"little"),
            *((f"archive/data/{number}", payload) for number, payload in enumerate(payloads)),
            ("archive/version", b"3\n"),
        ]
    )


def _tensor(storage: str, dtype: DType, shape: Shape) -> bytes:
    if dtype.storage:
        rebuild, kind, length, extra = "v2", op.name("torch", dtype.storage), math.prod(shape), []
    else:
        rebuild, kind = "v3", op.name("torch.storage", "UntypedStorage")
        length, extra = math.prod(shape) * dtype.size, [op.name("torch", dtype.name)]
    reference = [op.text("storage"), kind, op.text(storage), op.text("cpu"), op.integer(length)]
    return op.call(
        op.name("torch._utils", f"_rebuild_tensor_{rebuild}"),
        op.tuple_of(reference) + pickle.BINPERSID,
        op.integer(0),
        op.tuple_of(map(op.integer, shape)),
        op.tuple_of(map(op.integer, row_major(shape))),
        pickle.NEWFALSE,  # requires_grad
        op.name("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE,  # backward hooks
        *extra,
    )
