"""The engine's advice names flags. In a flow run, it names the fields of the form instead."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

from shardflow.wording import printable

_FLAG = r"(?<![^\s(])--[a-z]+(?:-[a-z]+)*(?![\w/=-]|\.\w)"
"""A word by itself. So it is never a part of a path or a key, unless that has a space in it."""


@dataclass(frozen=True)
class _Vocabulary:
    labels: Mapping[str, str]
    """What to say for each flag."""
    users_text: set[str] = field(default_factory=set)


_vocabulary: ContextVar[_Vocabulary | None] = ContextVar("vocabulary", default=None)


@contextlib.contextmanager
def naming_fields(labels: Mapping[str, str]) -> Iterator[None]:
    token = _vocabulary.set(_Vocabulary(labels))
    try:
        yield
    finally:
        _vocabulary.reset(token)


def keep_as_written(texts: Iterable[object]) -> None:
    """For users' paths, keys and rules, in which nothing is a flag. A path may be shown in part, or made
    absolute, so each of its names counts by itself."""
    if (vocabulary := _vocabulary.get()) is None:
        return
    for text in texts:
        if isinstance(text, list | tuple):
            keep_as_written(text)
        elif isinstance(text, str) and "--" in text:
            names = [name for name in text.split("/") if not re.fullmatch(_FLAG, name)]
            vocabulary.users_text.update(
                printable(piece.strip()) for piece in (text, *names) if re.search(_FLAG, piece)
            )


def in_form_words(text: str) -> str:
    """A flag for which the form has no field stays, as do those of other programs."""
    if (vocabulary := _vocabulary.get()) is None:
        return text
    kept = sorted(vocabulary.users_text, key=len, reverse=True)

    def replacement(match: re.Match[str]) -> str:
        return match[0] if match[0] in kept else vocabulary.labels.get(match[0], match[0])

    return re.sub("|".join([*map(re.escape, kept), _FLAG]), replacement, text)
