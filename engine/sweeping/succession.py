"""Whether a release is the newest of its training run, which is what a rollout must know."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass

from shardflow.discovery import stem
from shardflow.results import Conversion
from shardflow.storage.locate import Options, locate_writable
from shardflow.storage.urls import scheme
from shardflow.sweeping.steps import later_releases, position


@dataclass(frozen=True)
class Succession:
    run: str
    step: int | None
    newest: bool | None
    """None where the destination cannot tell."""


def succession(result: Conversion, options: Options, root: str | None = None) -> Succession:
    """Read off the destination as it is now, so it counts what other runs have published too.

    `root` is the sweep's destination, above which a number is no step."""
    folder = locate_writable(root or _top(result.dest), options)
    path = posixpath.join(result.dest.removeprefix(folder.url).strip("/"), result.name)
    place = position(path)
    if place.step is None:
        step = None if root else _source_step(result)
        return Succession(folder.url_of(place.run), step, True if step is None else None)
    try:
        newest = next(later_releases(folder, path), None) is None
    except OSError:
        return Succession(folder.url_of(place.run), place.step, None)
    return Succession(folder.url_of(place.run), place.step, newest)


def _top(url: str) -> str:
    return "/".join(url.split("/")[:3]) if scheme(url) else "/"


def _source_step(result: Conversion) -> int | None:
    source = result.source
    return position(posixpath.join(posixpath.dirname(source.url), stem(source.files[0].name))).step
