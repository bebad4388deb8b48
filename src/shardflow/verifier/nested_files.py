"""A file in which tensors lie among plain values, as an optimizer's do, against what it should hold."""

from collections.abc import Iterator

from shardflow.formats.torch_writer import Held
from shardflow.index.entries import Entry, Index, Path, Value, unfolded
from shardflow.wording import Problem

ROOT = "content"
"""The file is read as if it lay under this key, because it need not be a dict."""


def unnested(name: str, index: Index, content: object, problems: list[Problem]) -> Index:
    """Its tensors by their keys in the key map."""
    found, tensors = dict(_opened(index)), {}
    for path, expected in _leaves((ROOT,), content):
        entry = found.pop(path, None)
        if isinstance(expected, Held) and entry is not None and not isinstance(entry, Value):
            tensors[expected.key,] = entry
        elif not (isinstance(entry, Value) and entry.plain and repr(entry.content) == repr(expected)):
            problems.append((".".join(path[1:]), f"is missing from {name}, or is not as it should be there"))
    return tensors | found


def _opened(index: Index) -> Iterator[tuple[Path, Entry]]:
    """With the lengths of a torch.Size as entries too."""
    for path, entry in unfolded(index):
        if isinstance(entry, Value) and entry.fields:
            yield from (((*path, *inner), length) for inner, length in entry.fields().items())
        else:
            yield path, entry


def _leaves(path: Path, value: object) -> Iterator[tuple[Path, object]]:
    if isinstance(value, dict | list | tuple):
        for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves((*path, str(step)), inner)
    else:
        yield path, value
