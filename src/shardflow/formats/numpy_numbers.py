"""A NumPy scalar in a pickle, such as a learning rate that `numpy.cos` gave."""

import struct

from shardflow.formats.pickles import Inert, class_name, origin_of

_CODES = {"f8": "<d", "f4": "<f", "i8": "<q", "i4": "<i"}


def numpy_number(value: object) -> float | None:
    """It is pickled as its dtype and its bytes."""
    if not (isinstance(value, Inert) and value.origin.startswith("numpy.") and class_name(value) == "scalar"):
        return None
    match value.arguments:
        case Inert(arguments=(str(code), *_), state=(_, "<", *_)), data if code in _CODES:
            try:
                number: float = struct.unpack(_CODES[code], _bytes(data))[0]
            except (struct.error, UnicodeError):
                return None
            return number
    return None


def _bytes(data: object) -> bytes:
    """Protocol 2 has no bytes, and spells them as text to encode."""
    match data:
        case Inert(arguments=(str(text), "latin1")) if origin_of(data) == "_codecs.encode":
            return text.encode("latin-1")
    return data if isinstance(data, bytes) else b""
