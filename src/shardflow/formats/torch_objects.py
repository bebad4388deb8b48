"""What the inert objects of a torch.save pickle stand for: tensors, containers and everything else."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from shardflow.errors import RequestError
from shardflow.formats.dtensor_spec import placed
from shardflow.formats.limits import MAX_DEPTH, MAX_KEYS
from shardflow.formats.metadata import Metadata, combined
from shardflow.formats.numpy_numbers import numpy_number
from shardflow.formats.pickles import (
    Inert,
    Persistent,
    attributes,
    class_name,
    counts,
    named_state,
    origin_of,
)
from shardflow.index.boxes import Box, Shape, is_possible
from shardflow.index.dtypes import DTYPES, DType
from shardflow.index.entries import NO_SHARD, Index, ListIndex, Path, Unreadable, UnreadableShard, Value
from shardflow.wording import is_text

_PLAIN_TENSORS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
_NEW_TENSOR = "torch._utils._rebuild_tensor_v3"
_DEVICE_TENSOR = "torch._utils._rebuild_device_tensor_from_cpu_tensor"
"""How torch saves from XLA, MTIA and other devices whose memory it cannot reach: around a CPU copy."""
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"
_MOST_FACTS = 64
_NAMESPACES = (
    "argparse.Namespace",
    "types.SimpleNamespace",
    "deepspeed.utils.tensor_fragment.fragment_address",
)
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


Leaf = View | LocalView | Value | Unreadable


def flatten(root: object) -> tuple[dict[Path, Leaf], Metadata]:
    """Every entry by its path. Containers are opened only where they hold tensors; the root always is."""
    entries: dict[Path, Leaf] = {}
    weightless: set[int] = set()
    state_dicts: list[Metadata] = []

    def visit(path: Path, value: object) -> None:
        leaf: Leaf | None = tensor_of(".".join(path), value)
        if leaf is None:
            items, weighty = _items(value), _holds_tensor(value, weightless)
            if items is not None and (weighty or not path):
                if isinstance(value, Inert) and (modules := _items(attributes(value).get("_metadata"))):
                    state_dicts.append(_module_facts(path, modules))
                for key, item in items:
                    visit((*path, _name(key)), item)
                return
            if weighty:
                leaf = Unreadable(
                    f"tensors inside a pickled {_kind(value)}; save a plain state_dict() instead"
                )
            else:
                leaf = value_of(value)
        if not path:
            kind = "tensor" if isinstance(leaf, View | LocalView) else _kind(value)
            raise RequestError(f"it holds a bare {kind}, not a state dict")
        if path in entries:
            raise RequestError(f"two entries are both called {'.'.join(path)}")
        entries[path] = leaf

    _size(root, weightless, {}, 0)
    visit((), root)
    return entries, combined(state_dicts)


def _module_facts(path: Path, modules: Iterable[tuple[Any, Any]]) -> Metadata:
    """Only plain values are taken, since anything else would have to be pickled again."""
    found, lost = {}, []
    for name, stated in modules:
        facts = list(itertools.islice(_items(stated) or (), _MOST_FACTS + 1))
        names_are_text = all(
            isinstance(key, str) and is_text(key) for key in (name, *(key for key, _ in facts))
        )
        if names_are_text and len(facts) <= _MOST_FACTS and all(_is_plain(value) for _, value in facts):
            found[*path, name] = dict(facts)
        else:
            lost.append(f"the _metadata of {_name(name)!a}, which holds more than plain values")
    return Metadata(modules=found, lost=tuple(lost))


def _size(
    value: object, weightless: set[int], known: dict[int, tuple[int, int]], depth: int
) -> tuple[int, int]:
    """A container's entries and levels, within the limits. A small pickle can nest one container many
    times over, so each is counted only once."""
    if id(value) not in known:
        items = _items(value)
        if items is None or (depth and not _holds_tensor(value, weightless)):
            return 1, 0
        inner = [_size(item, weightless, known, depth + 1) for _, item in items] if depth < MAX_DEPTH else []
        known[id(value)] = sum(size for size, _ in inner), 1 + max((levels for _, levels in inner), default=0)
    size, levels = known[id(value)]
    if size > MAX_KEYS or depth + levels > MAX_DEPTH:
        raise RequestError(f"it nests deeper than {MAX_DEPTH} or has over {MAX_KEYS:,} entries")
    return size, levels


def unfold(root: object) -> Index:
    """The innermost entries of a container without tensors."""
    entries: Index = {}
    stack: list[tuple[Path, object]] = [((), root)]
    for _ in range(MAX_KEYS):
        if not stack:
            return entries
        path, value = stack.pop()
        if len(path) > MAX_DEPTH or len(stack) > MAX_KEYS:
            break
        if (items := _items(value)) is None:
            entries[path] = value_of(value)
        else:
            step = ListIndex if isinstance(value, list | tuple) else str
            stack += reversed([((*path, step(_name(key))), item) for key, item in items])
    return {(): Value(_kind(root))}


def value_of(value: object) -> Value:
    if isinstance(value, bool | int | float | str):
        return Value(_kind(value), value)
    if origin_of(value) in _NAMESPACES:
        return Value(_kind(value), fields=functools.partial(unfold, attributes(value)))
    if origin_of(value) == "torch.Size" and (shape := counts(value)) is not None:
        return Value(_kind(value), fields=functools.partial(unfold, shape))
    if (number := numpy_number(value)) is not None:
        return Value(_kind(value), literal=lambda: number)
    if _items(value) is None:
        return Value(_kind(value))
    return Value(
        _kind(value), unfold=functools.partial(unfold, value), literal=functools.partial(_literal, value)
    )


def _literal(root: object) -> object:
    visited = itertools.count()

    def copy(value: object, depth: int) -> object:
        if depth > MAX_DEPTH or next(visited) > MAX_KEYS:
            raise ValueError(f"more than {MAX_DEPTH} levels or {MAX_KEYS:,} entries")
        if _is_plain(value):
            return value
        if (number := numpy_number(value)) is not None:
            return number
        if isinstance(value, list | tuple):
            return type(value)(copy(each, depth + 1) for each in value)
        pairs = _items(value)
        if pairs is None or not all(_is_plain(key) for key, _ in pairs):
            raise ValueError(f"a {_kind(value)}")
        return {key: copy(each, depth + 1) for key, each in pairs}

    return copy(root, 0)


def _is_plain(value: object) -> bool:
    if isinstance(value, str):
        return is_text(value)
    return value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 1 << 63)


def _name(key: object) -> str:
    plain = isinstance(key, str | float) or (isinstance(key, int) and key.bit_length() <= 256)
    return str(key) if plain else _kind(key)


def _kind(value: object) -> str:
    return origin_of(value) or type(value).__name__


def _items(value: object) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if not isinstance(value, Inert):
        return None
    match value.origin, value.arguments:
        case "collections.OrderedDict", (list(pairs),) if all(
            isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs
        ):
            return [*pairs, *value.pairs]
        case "collections.OrderedDict", ():
            return value.pairs
        case "collections.Counter", (dict(counted),):
            return counted.items()
    # Some other dict subclass: its items are all there. Its attributes must not hide further tensors.
    if value.pairs:
        state = value.state.values() if isinstance(value.state, dict) else [value.state]
        items = {id(item) for _, item in value.pairs}
        rest = [value.arguments, [item for item in state if id(item) not in items]]
        return None if _holds_tensor(rest, set()) else value.pairs
    return None


def _holds_tensor(root: object, weightless: set[int]) -> bool:
    """`weightless` remembers the objects already found to hold none, so shared ones are searched once."""
    seen: set[int] = set()
    stack = [root]
    while stack:
        value = stack.pop()
        if id(value) in seen or id(value) in weightless:
            continue
        if isinstance(value, Persistent) or (origin_of(value) or "").startswith("torch._utils._rebuild"):
            return True
        if isinstance(value, dict):
            stack += value.values()
        elif isinstance(value, list | tuple | set | frozenset):
            stack += value
        elif isinstance(value, Inert):
            stack += [value.arguments, value.state, value.pairs, value.members]
        else:
            continue
        seen.add(id(value))
    weightless |= seen
    return False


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
                    return Unreadable(f"a {_kind(kind)}, not a plain tensor")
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
    if _kind(dtype) != f"torch.{view.dtype.name}":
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
        dtype = DTYPES.get(_kind(kind).removeprefix("torch."))
    if stored_as is None or dtype is None:
        return Unreadable(f"a tensor of the unknown type {_kind(kind)}")
    if any(isinstance(flag, dict) and any(flag.values()) for flag in flags):
        return Unreadable(
            "a lazily conjugated or negated view; save it after resolve_conj() and resolve_neg()"
        )
    return View(storage, length * stored_as.size, dtype, offset, shape, strides)
