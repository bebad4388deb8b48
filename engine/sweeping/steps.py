"""A checkpoint's place in its training run, as far as its path tells it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from shardflow.manifest import SUFFIX, manifest_names
from shardflow.storage.folder import Folder

_NUMBER = r"s?[-_=.]?([0-9]{1,15})(k?)(?![a-z0-9])"
_STEP = re.compile(r"(?:(?<![a-z])|(?<=global))(?:step|iter|iteration)" + _NUMBER, re.IGNORECASE)
_CHECKPOINT = re.compile(r"(?<![a-z])(?:checkpoint|ckpt)" + _NUMBER, re.IGNORECASE)
_EPOCH = re.compile(r"(?<![a-z])epoch" + _NUMBER, re.IGNORECASE)
_BARE = re.compile(r"^([0-9]{1,15})()$")
_TRAILING = re.compile(r"(?:^|(?<=[a-z])[-_])([0-9]{1,15})()$", re.IGNORECASE)
_ANY_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]+)?(?:k(?![a-z]))?", re.IGNORECASE)


@dataclass(frozen=True)
class Position:
    run: str
    """The path with `*` for what changes from one checkpoint of a run to the next."""
    step: int | None = None
    epoch: int = 0
    in_name: bool = False
    """The step stands in the checkpoint's own name, not in a folder's."""

    @property
    def order(self) -> tuple[int, int]:
        return self.epoch, -1 if self.step is None else self.step


def _number(match: re.Match[str]) -> int:
    return int(match[1]) * (1000 if match[2] else 1)


def _last(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return [None, *pattern.finditer(text)][-1]


def position(path: str) -> Position:
    """`path` ends in the checkpoint's name, without a suffix. The innermost step counts."""
    parts = path.split("/")
    name = len(parts) - 1
    tries = [(at, pattern) for at in range(name, -1, -1) for pattern in (_STEP, _CHECKPOINT, _EPOCH)]
    tries += [(name, _TRAILING), (max(0, name - 1), _BARE), (max(0, name - 1), _TRAILING)]
    at, step = next(
        ((at, match) for at, pattern in tries[:-1] if (match := _last(pattern, parts[at]))), (0, None)
    )
    if step is None:
        return Position(path)
    epochs = [
        (number, match) for number in range(max(0, at - 1), at + 1) if (match := _last(_EPOCH, parts[number]))
    ]
    # As in step-5/step-5.pt, a folder may repeat the step.
    repeats = [
        (number, match)
        for number, pattern in tries
        if number == at - 1 and (match := _last(pattern, parts[number])) and _number(match) == _number(step)
    ]
    # What follows the step, such as a loss, changes with it. What precedes it names the run.
    for number, match in sorted([(at, step), *epochs, *repeats], key=lambda item: -item[1].start(1)):
        parts[number] = parts[number][: match.start(1)] + _ANY_NUMBER.sub(
            "*", parts[number][match.start(1) :]
        )
    epoch = _number(epochs[-1][1]) if epochs else 0
    return Position("/".join(parts), _number(step), epoch, at == name and not repeats)


def later_releases(root: Folder, path: str) -> Iterator[str]:
    """The published checkpoints below `root` that follow the one at `path` in its run.

    Only the folders that could hold one are listed."""
    ours, parts = position(path), path.split("/")
    masks = ours.run.split("/")

    def search(found: list[str]) -> Iterator[str]:
        folder, depth = root.child("/".join(found)), len(found)
        if depth == len(parts) - 1:
            for name in manifest_names(folder.files()):
                other = position(later := "/".join([*found, name.removesuffix(SUFFIX)]))
                if other.run == ours.run and other.order > ours.order:
                    yield later
        elif masks[depth] == parts[depth]:
            yield from search([*found, parts[depth]])
        else:
            least = position("/".join([*parts[: depth + 1], ""]))
            for name in folder.children():
                other = position("/".join([*found, name, ""]))
                if other.run == least.run and other.order >= least.order:
                    yield from search([*found, name])

    return search([]) if ours.step is not None else iter(())
