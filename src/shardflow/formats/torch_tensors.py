"""The tensors in a torch.save pickle: plain ones, and a rank's share of a DTensor or a ShardedTensor."""

from dataclasses import dataclass
from typing import Any

from shardflow.errors import RequestError
from shardflow.formats.dtensor_spec import placed
from shardflow.formats.pickles import (
    Inert,
    Persistent,
    attributes,
    class_name,
    counts,
    kind_of,
    named_state,
    origin_of,
)
from shardflow.index.boxes import Box, Shape, is_possible
from shardflow.index.dtypes import DTYPES, DType
from shardflow.index.entries import NO_SHARD, Unreadable, UnreadableShard

_PLAIN_TENSORS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
_NEW_TENSOR = "torch._utils._rebuild_tensor_v3"
_DEVICE_TENSOR = "torch._utils._rebuild_device_tensor_from_cpu_tensor"
"""How torch saves from XLA, MTIA and other devices whose memory it cannot reach: around a CPU copy."""
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"
_STORAGES = {dtype.storage: dtype for dtype in DTYPES.values() if dtype.storage}
_STORAGES["UntypedStorage"] = DTYPES["uint8"]
_REFUSED = {
    "torch._utils._rebuild_qtensor": "a tensor in torch's quantised form; dequantize() it before saving",
    "torch._utils._rebuild_sparse_tensor": "a sparse tensor; save it with to_dense()",
    "torch._utils._rebuild_meta_tensor_no_storage": "a meta tensor, which has no data",
    "torch._utils._rebuild_device_tensor_from_numpy": (
        "an XLA or MTIA tensor that an older torch saved through numpy; save it after cpu()"
    ),
}
_FLAT_PARAMETER = UnreadableShard(
    "one of FSDP1's flat parameters, which have no names. Save the model again with "
    "StateDictType.SHARDED_STATE_DICT, or with torch.distributed.checkpoint"
)


@dataclass(frozen=True, slots=True)
class View:
    """A tensor as the pickle describes it. `offset` and `strides` count elements."""

    storage: str
    storage_bytes: int
    dtype: DType
    offset: int
    shape: Shape
    strides: Shape


@dataclass(frozen=True, slots=True)
class LocalView:
    """A DTensor or a ShardedTensor: the view that this rank holds, and the fields of a Shard."""

    local: View
    shape: Shape
    box: Box | None
    world: int


def tensor_of(key: str, value: object) -> View | LocalView | Unreadable | None:
    for _ in range(4):  # a parameter around a tensor with attributes is the deepest that torch writes
        if not isinstance(value, Inert):
            return None
        match value.arguments:
            case (inner, *_) if value.origin in _PARAMETERS:
                value = inner
            case (type() as rebuild, kind, tuple(arguments), state) if value.origin == _WITH_ATTRIBUTES:
                if (name := class_name(kind)) in ("DTensor", "ShardedTensor"):
                    is_dtensor = name == "DTensor"
                    local = _local_view(key, arguments, state) if is_dtensor else _local_shard(key, state)
                    return UnreadableShard(local.reason) if isinstance(local, Unreadable) else local
                if origin_of(kind) not in ("torch.Tensor", "torch.nn.parameter.Parameter"):
                    return Unreadable(f"a {kind_of(kind)}, not a plain tensor")
                value = rebuild(*arguments)
            case (inner, dtype, *_) if value.origin == _DEVICE_TENSOR:
                return _cpu_copy(key, inner, dtype)
            case arguments if value.origin in (*_PLAIN_TENSORS, _NEW_TENSOR):
                return _view(key, arguments, value.origin == _NEW_TENSOR)
            case _:
                return Unreadable(_REFUSED[value.origin]) if value.origin in _REFUSED else None
    return None


def _cpu_copy(key: str, copy: object, dtype: object) -> View | Unreadable:
    view = tensor_of(key, copy) if origin_of(copy) in (*_PLAIN_TENSORS, _NEW_TENSOR, *_REFUSED) else None
    if not isinstance(view, View):
        return view if isinstance(view, Unreadable) else Unreadable("a device tensor around no plain tensor")
    if kind_of(dtype) != f"torch.{view.dtype.name}":
        return Unreadable(f"a device tensor stored as {view.dtype.name}, to be cast when it is loaded")
    return view


def _local_view(key: str, arguments: tuple[Any, ...], state: object) -> LocalView | Unreadable:
    fields = named_state(state)
    local, shape = fields.get("_local_tensor"), counts(arguments[2]) if len(arguments) > 2 else None
    if shape is None or not is_possible(shape) or origin_of(local) is None:
        raise RequestError(f"{key} is not a well-formed DTensor")
    view = tensor_of(key, local) if origin_of(local) in (*_PLAIN_TENSORS, _NEW_TENSOR, *_REFUSED) else None
    if not isinstance(view, View):
        return view if isinstance(view, Unreadable) else Unreadable("a DTensor around a tensor subclass")
    place = placed(shape, fields.get("_spec"))
    return place if isinstance(place, Unreadable) else LocalView(view, shape, *place)


def _local_shard(key: str, state: object) -> LocalView | Unreadable:
    """Of a ShardedTensor, as FSDP1 makes them."""
    if key.endswith("flat_param"):
        return _FLAT_PARAMETER
    match state:
        case (list(shards), whole, group, *_) if (shape := counts(attributes(whole).get("size"))) is not None:
            world = attributes(group).get("global_world_size")
        case _:
            raise RequestError(f"{key} is not a well-formed ShardedTensor")
    if len(shards) != 1:
        return Unreadable("a ShardedTensor with several shards on one rank") if shards else NO_SHARD
    local, place = attributes(shards[0]).get("tensor"), attributes(attributes(shards[0]).get("metadata"))
    corner, sizes = counts(place.get("shard_offsets")), counts(place.get("shard_sizes"))
    if (
        corner is None
        or sizes is None
        or not len(shape) == len(corner) == len(sizes)
        or not is_possible(shape)
    ):
        raise RequestError(f"{key} is not a well-formed ShardedTensor")
    view = tensor_of(key, local) if origin_of(local) in (*_PLAIN_TENSORS, _NEW_TENSOR, *_REFUSED) else None
    if not isinstance(view, View):
        return (
            view if isinstance(view, Unreadable) else Unreadable("a ShardedTensor around a tensor subclass")
        )
    box = tuple((start, start + size) for start, size in zip(corner, sizes, strict=True))
    return LocalView(view, shape, box, world if type(world) is int else 1)


def storage_of(reference: object) -> tuple[str, DType, int] | None:
    """A storage's name, element type and length. None for an unknown type, or for a view of a storage."""
    match reference:
        case Persistent(("storage", kind, str(name), _, n, *view)) if counts([n]) and view in ([], [None]):
            dtype = _STORAGES.get(class_name(kind))
            return None if dtype is None else (name, dtype, n)
    return None


def _view(key: str, arguments: tuple[Any, ...], names_dtype: bool) -> View | Unreadable:
    match arguments:
        case (Persistent(("storage", kind, *_)) as reference, offset, tuple(shape), tuple(strides), *rest):
            are_counts = None not in map(counts, ([offset], shape, strides))
            is_well_formed = are_counts and len(shape) == len(strides) and is_possible(shape)
        case _:
            is_well_formed = False
    if not is_well_formed:
        raise RequestError(f"{key} is not a well-formed tensor")
    storage, stored_as, length = storage_of(reference) or ("", None, 0)
    dtype, flags = stored_as, rest[2:]
    if names_dtype and flags:
        kind, *flags = flags
        dtype = DTYPES.get(kind_of(kind).removeprefix("torch."))
    if stored_as is None or dtype is None:
        return Unreadable(f"a tensor of the unknown type {kind_of(kind)}")
    if any(isinstance(flag, dict) and any(flag.values()) for flag in flags):
        return Unreadable(
            "a lazily conjugated or negated view; save it after resolve_conj() and resolve_neg()"
        )
    return View(storage, length * stored_as.size, dtype, offset, shape, strides)
