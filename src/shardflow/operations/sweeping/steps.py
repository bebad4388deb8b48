"""A checkpoint's place in its training run, as far as its path tells it."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from shardflow.schema.manifest import SUFFIX, manifest_names
from shardflow.storage.folder import Folder

_NUMBER = r"s?[-_=.]?(?P<number>[0-9]{1,15})(?P<thousands>k?)(?![a-z0-9])"
_STEP = re.compile(r"(?i)(?<![a-z])(?:global[-_]?)?(?:step|iter|iteration)" + _NUMBER)
_CHECKPOINT = re.compile(r"(?i)(?<![a-z])(?:checkpoint|ckpt|snapshot)" + _NUMBER)
_EPOCH = re.compile(r"(?i)(?<![a-z])epoch" + _NUMBER)
_EPOCH_AND_STEP = re.compile(
    r"(?i)(?<![a-z])(?:checkpoint|ckpt|epoch)[-_]?(?P<number>[0-9]{1,4})(?=[-_][0-9]+$)"
)
_TRAILING = re.compile(r"(?i)(?:^|[a-z].*[-_])(?P<number>[0-9]{1,15})$")
_BARE = re.compile(r"^(?P<number>[0-9]{1,15})$")

_Found = tuple[int, re.Match[str]]
"""A part of the path, and a number in it."""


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
    return int(match["number"]) * (1000 if match.groupdict().get("thousands") else 1)


def _innermost(parts: list[str], places: Iterable[int], *patterns: re.Pattern[str]) -> _Found | None:
    matches = (
        (at, match)
        for at in places
        for pattern in patterns
        for match in reversed([*pattern.finditer(parts[at])])
    )
    return next(matches, None)


def _step(parts: list[str]) -> _Found | None:
    name, folders = len(parts) - 1, range(len(parts) - 2, -1, -1)
    outer = _innermost(parts, folders, _STEP, _CHECKPOINT, _EPOCH)
    own = _innermost(parts, [name], _STEP)
    if own is not None and not (outer and outer[0] == name - 1 and _number(outer[1]) == _number(own[1])):
        return own
    # In a folder such as step-100, ckpt_0 and model_1 are parts. In from-iter_100 or epoch_3 they are steps.
    if outer is not None and (own or (outer[1].start() == 0 and outer[1].re is not _EPOCH)):
        return outer
    weak = (_TRAILING,) if _EPOCH_AND_STEP.search(parts[name]) else (_CHECKPOINT, _EPOCH, _TRAILING)
    return _innermost(parts, [name], *weak) or outer or _innermost(parts, folders[:1], _BARE)


def position(path: str) -> Position:
    """`path` ends in the checkpoint's name, without a suffix."""
    parts = path.split("/")
    if len(parts) > 1 and parts[-1] == parts[-2] and (own := position(path.rpartition("/")[0])).in_name:
        return replace(own, in_name=False)
    if (step := _step(parts)) is None:
        return Position(path)
    at, in_name = step[0], step[0] == len(parts) - 1
    epoch = _innermost(parts, range(at, max(at - 2, -1), -1), _EPOCH_AND_STEP, _EPOCH)
    # The folder around may repeat the step, as in checkpoint-500/global_step500.
    around = _innermost(parts, [at - 1] if at else [], _STEP, _CHECKPOINT)
    repeat = around if around and _number(around[1]) == _number(step[1]) else None
    # What precedes the numbers names the run. What follows them, such as a loss, changes with the step.
    for place, match in sorted(
        filter(None, (step, epoch, repeat)), key=lambda found: -found[1].start("number")
    ):
        parts[place] = parts[place][: match.start("number")] + "*"
    run = "/".join(parts if in_name else parts[:-1])
    return Position(run, _number(step[1]), _number(epoch[1]) if epoch else 0, in_name)


def release_position(folder: str, manifest: str = "") -> Position:
    """Of a release in a sweep's destination, or of its folder.

    A checkpoint with its step in its name gives that name to the folder, and a layout may add to it."""
    name, last = manifest.removesuffix(SUFFIX), folder.rpartition("/")[2]
    is_named_after_it = not name or name.startswith(f"{last}_")
    return position(posixpath.join(folder, last if is_named_after_it else name))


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
            least = position("/".join([*parts[: depth + 1], parts[depth]]))
            for name in folder.children():
                other = position("/".join([*found, name, name]))
                if other.run == least.run and other.order >= least.order:
                    yield from search([*found, name])

    return search([]) if ours.step is not None else iter(())
