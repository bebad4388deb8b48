"""Pickles spelled out opcode by opcode.

The pickle module can only name classes that it can import, and planning imports no torch.
"""

import pickle
import struct
from collections.abc import Callable, Iterable, Mapping


def document(content: bytes) -> bytes:
    """In protocol 2, which torch's weights-only loader takes."""
    return pickle.PROTO + b"\x02" + content + pickle.STOP


def name(module: str, attribute: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{attribute}\n".encode()


def text(value: str) -> bytes:
    data = value.encode()
    return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data


def integer(number: int) -> bytes:
    if 0 <= number < 1 << 31:
        return pickle.BININT + number.to_bytes(4, "little")
    return pickle.LONG1 + b"\x08" + number.to_bytes(8, "little", signed=True)


class Size(tuple[int, ...]):
    """It becomes a torch.Size."""


def plain(value: object, other: Callable[[object], bytes] = lambda value: pickle.NONE) -> bytes:
    """None, numbers and text, and lists, tuples and dicts of them. `other` spells out all else."""
    match value:
        case None:
            return pickle.NONE
        case bool():
            return pickle.NEWTRUE if value else pickle.NEWFALSE
        case str():
            return text(value)
        case int():
            return integer(value)
        case float():
            return pickle.BINFLOAT + struct.pack(">d", value)
        case Size():
            return call(name("torch", "Size"), tuple_of(map(integer, value)))
        case list() | tuple():
            return (list_of if isinstance(value, list) else tuple_of)(plain(each, other) for each in value)
        case dict():
            return dict_of((plain(key), plain(each, other)) for key, each in value.items())
    return other(value)


def tuple_of(items: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def list_of(items: Iterable[bytes]) -> bytes:
    return pickle.EMPTY_LIST + pickle.MARK + b"".join(items) + pickle.APPENDS


def dict_of(pairs: Iterable[tuple[bytes, bytes]]) -> bytes:
    return pickle.EMPTY_DICT + pickle.MARK + b"".join(key + value for key, value in pairs) + pickle.SETITEMS


def ordered_dict_of(pairs: Iterable[tuple[bytes, bytes]]) -> bytes:
    return call(name("collections", "OrderedDict")) + dict_of(pairs).removeprefix(pickle.EMPTY_DICT)


def call(function: bytes, *arguments: bytes) -> bytes:
    return function + tuple_of(arguments) + pickle.REDUCE


def instance(kind: bytes, state: bytes | Mapping[str, bytes]) -> bytes:
    state = state if isinstance(state, bytes) else dict_of((text(key), value) for key, value in state.items())
    return kind + pickle.EMPTY_TUPLE + pickle.NEWOBJ + state + pickle.BUILD


def remember(slot: int, value: bytes) -> bytes:
    """Keeps a value for `recall`, and leaves nothing on the stack."""
    return value + pickle.BINPUT + bytes([slot]) + pickle.POP


def recall(slot: int) -> bytes:
    return pickle.BINGET + bytes([slot])
