"""The containers and plain values of a torch.save pickle, with the way to each tensor in them."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

from shardflow.errors import RequestError
from shardflow.formats.limits import MAX_DEPTH, MAX_KEYS
from shardflow.formats.metadata import Metadata, combined
from shardflow.formats.numpy_numbers import numpy_number
from shardflow.formats.pickles import (
    Inert,
    Persistent,
    attributes,
    counts,
    kind_of,
    origin_of,
)
from shardflow.formats.torch_tensors import LocalView, View, tensor_of
from shardflow.index.entries import Index, ListIndex, Path, Unreadable, Value
from shardflow.wording import is_text

_MOST_FACTS = 64
_NAMESPACES = (
    "argparse.Namespace",
    "types.SimpleNamespace",
    "deepspeed.utils.tensor_fragment.fragment_address",
)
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
                    f"tensors inside a pickled {kind_of(value)}; save a plain state_dict() instead"
                )
            else:
                leaf = value_of(value)
        if not path:
            kind = "tensor" if isinstance(leaf, View | LocalView) else kind_of(value)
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
    return {(): Value(kind_of(root))}


def value_of(value: object) -> Value:
    if isinstance(value, bool | int | float | str):
        return Value(kind_of(value), value)
    if origin_of(value) in _NAMESPACES:
        return Value(kind_of(value), fields=functools.partial(unfold, attributes(value)))
    if origin_of(value) == "torch.Size" and (shape := counts(value)) is not None:
        return Value(kind_of(value), fields=functools.partial(unfold, shape))
    if (number := numpy_number(value)) is not None:
        return Value(kind_of(value), literal=lambda: number)
    if _items(value) is None:
        return Value(kind_of(value))
    return Value(
        kind_of(value), unfold=functools.partial(unfold, value), literal=functools.partial(_literal, value)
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
            raise ValueError(f"a {kind_of(value)}")
        return {key: copy(each, depth + 1) for key, each in pairs}

    return copy(root, 0)


def _is_plain(value: object) -> bool:
    if isinstance(value, str):
        return is_text(value)
    return value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 1 << 63)


def _name(key: object) -> str:
    plain = isinstance(key, str | float) or (isinstance(key, int) and key.bit_length() <= 256)
    return str(key) if plain else kind_of(key)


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
