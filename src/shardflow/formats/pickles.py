"""Reading a pickle without running it.

No name in the pickle is imported. Each becomes a fresh, inert class whose instances only remember what they
were built from, and the caller gives meaning to the few that it knows.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import IO, Any, ClassVar

from shardflow.errors import RequestError

_LARGEST_KEY = 256
"""Items in a tuple that is a key. Hashing one that nests itself twice at each level would never end."""


class Inert:
    """What a call to, or an instance of, some class or function would have been."""

    __slots__ = ("arguments", "members", "pairs", "state")
    origin: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any
    pairs: Sequence[tuple[Any, Any]]
    members: Sequence[Any]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Inert:
        if not isinstance(cls, type):  # protocol 2 pickles a nested class as getattr(Outer, "Inner")
            return cls(*arguments, *keywords.values())
        self = super().__new__(cls)
        self.arguments, self.state = (*arguments, *keywords.values()), None
        self.pairs = self.members = ()
        return self

    def __call__(self, *arguments: Any) -> Inert:
        """Bound methods are pickled as getattr(object, name), then called."""
        return type(self)(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(self.pairs, list):
            self.pairs = []
        self.pairs.append((key, value))

    def extend(self, members: Iterable[Any]) -> None:
        if not isinstance(self.members, list):
            self.members = []
        self.members.extend(members)

    def append(self, member: Any) -> None:
        self.extend([member])


@dataclass(frozen=True, slots=True, eq=False)
class Persistent:
    """A reference to something outside the pickle, such as a storage."""

    fields: Any

    def __setstate__(self, state: Any) -> None:
        raise pickle.UnpicklingError("a storage cannot be given a state")


def origin_of(value: object) -> str | None:
    """The dotted name behind a class or an instance from the pickle."""
    inert = isinstance(value, Inert) or (isinstance(value, type) and issubclass(value, Inert))
    return getattr(value, "origin", None) if inert else None


def kind_of(value: object) -> str:
    """The name of its type, for a message."""
    return origin_of(value) or type(value).__name__


def class_name(value: object) -> str:
    """Without its module, which moves between versions of torch."""
    return (origin_of(value) or "").rpartition(".")[2]


def attributes(value: object) -> dict[Any, Any]:
    return named_state(value.state if isinstance(value, Inert) else None)


def named_state(state: object) -> dict[Any, Any]:
    """An instance's state by name, whether it was kept in a dict or in slots."""
    if isinstance(state, dict):
        return state
    parts = state if isinstance(state, tuple) and len(state) == 2 else ()
    return {name: item for part in parts if isinstance(part, dict) for name, item in part.items()}


def counts(value: object) -> tuple[int, ...] | None:
    """The numbers of a shape or an offset, given as a torch.Size, a tuple or a list."""
    if isinstance(value, Inert) and value.origin == "torch.Size" and len(value.arguments) == 1:
        value = value.arguments[0]
    if not isinstance(value, tuple | list) or len(value) > 64:
        return None
    return tuple(value) if all(type(number) is int and 0 <= number < 1 << 63 for number in value) else None


class _Names(type):
    def __setattr__(cls, name: str, value: object) -> None:
        raise pickle.UnpicklingError("a class cannot be given a state")


def _check_keys(keys: Iterable[object]) -> None:
    for key in keys:
        stack, seen = [key], 0
        while stack:
            if isinstance(item := stack.pop(), tuple | frozenset):
                if (seen := seen + len(item)) > _LARGEST_KEY:
                    raise pickle.UnpicklingError(f"a key has over {_LARGEST_KEY} items")
                stack += item


def _hashing(opcode: bytes, keys: slice) -> tuple[int, Callable[[Any], None]]:
    load = pickle._Unpickler.dispatch[opcode[0]]

    def checked(unpickler: Any) -> None:
        _check_keys(unpickler.stack[keys])
        load(unpickler)

    return opcode[0], checked


def _load_bytearray(unpickler: Any) -> None:
    """pickle's own allocates whatever length the input claims."""
    unpickler.append(bytearray(unpickler.read(int.from_bytes(unpickler.read(8), "little"))))


# The Python unpickler, because the C one allocates its memo by the largest index that the input names.
class _Unpickler(pickle._Unpickler):
    dispatch = pickle._Unpickler.dispatch | dict(
        [
            _hashing(pickle.SETITEM, slice(-2, -1)),
            *(_hashing(opcode, slice(None, None, 2)) for opcode in (pickle.SETITEMS, pickle.DICT)),
            *(_hashing(opcode, slice(None)) for opcode in (pickle.ADDITEMS, pickle.FROZENSET)),
            (pickle.BYTEARRAY8[0], _load_bytearray),
        ]
    )

    def __init__(self, stream: IO[bytes], references: list[Persistent]) -> None:
        super().__init__(stream, encoding="utf-8", errors="replace")
        self._classes: dict[str, type] = {}
        self._references = references

    def find_class(self, module: str, name: str) -> Any:
        if (origin := f"{module}.{name}") not in self._classes:
            self._classes[origin] = _Names("Inert", (Inert,), {"origin": origin, "__slots__": ()})
        return self._classes[origin]

    def get_extension(self, code: int) -> None:
        raise pickle.UnpicklingError("extension codes are not supported")

    def persistent_load(self, pid: Any) -> Persistent:
        self._references.append(reference := Persistent(pid))
        return reference


def unpickle(data: bytes | IO[bytes], references: list[Persistent] | None = None) -> object:
    """A stream is left at the pickle's end. `references` gains all that the pickle refers to."""
    stream = io.BytesIO(data) if isinstance(data, bytes) else data
    try:
        return _Unpickler(stream, [] if references is None else references).load()
    except (OSError, RequestError):
        raise
    except Exception as error:  # a damaged pickle can fail in any opcode, with any type
        raise RequestError(f"its pickle is damaged ({type(error).__name__}: {str(error)[:200]})") from None
