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

_WORD = r"(?:global[-_]?)?(?:step|iter|iteration|checkpoint|ckpt|snapshot|epoch)"
_SURE = re.compile(rf"(?i)((?<![a-z])({_WORD}|model)|^steps|^(checkpoint|ckpt|epoch)[-_]?[0-9]+)[-_=.]?$")
"""What may stand before a step. In `bert-epochs3` and `checkpoints_1`, the number is a setting or a name."""
_SETTING = re.compile(rf"(?i)(?<![a-z])(from|max)[-_]{_WORD}[-_=.]?$")
_EPOCH_NUMBER = re.compile(r"(?i)(?<![a-z])epoch[-_=.]?[0-9]+|^(checkpoint|ckpt)[-_]?[0-9]+(?=[-_]$)")
_COUNTING_FOLDER = re.compile(rf"(?i)(?:(?P<epoch>epoch)|{_WORD})[-_=.]?(?P<number>[0-9]{{1,15}})")
_METRIC = re.compile(
    r"(?i)(?:(?<=[-_=])(?<!lr.)|(?<=loss)|(?<=acc))-?([0-9]+\.[0-9]+(e-?[0-9]+)?|nan|inf)(?![a-z0-9])"
)
"""A value such as a loss."""
_LIGHTNING_VERSION = re.compile(r"-v[0-9]+$")
"""Added to a name that is taken. Lightning's names have `=`, so `checkpoint-100-v2` is a user's variant."""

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


def series(path: str) -> str:
    """The path without what changes from step to step, for `keep`. A run may hold several series.

    It is stricter than `position`, because releases are deleted on its word. Where the number may as well
    be a seed, a job or a setting, the path is a series of its own."""
    parts = path.split("/")
    if len(parts) > 1 and parts[-1] == parts[-2]:  # a release's folder is named after its checkpoint
        parts.pop()
    if (step := _step(parts)) is None or not _is_sure(step[1]):
        return path
    at, number = step[0], step[1]
    before, after = parts[at][: number.start("number")], parts[at][number.end() :]
    if "=" in before:
        after = _LIGHTNING_VERSION.sub("", after)
    parts[at] = f"{_EPOCH_NUMBER.sub('*', before)}*{_METRIC.sub('', _EPOCH_NUMBER.sub('*', after))}"
    around = _COUNTING_FOLDER.fullmatch(parts[at - 1]) if at else None
    if around and (around["epoch"] or int(around["number"]) == _number(number)):
        parts[at - 1] = parts[at - 1][: around.start("number")] + "*"
    repeated = re.compile(rf"(?i)(?<![a-z]){_WORD}[-_=.]?0*{_number(number)}(?![0-9])")
    return "/".join([*parts[: at + 1], *(repeated.sub("*", part) for part in parts[at + 1 :])])


def _is_sure(step: re.Match[str]) -> bool:
    before = step.string[: step.start("number")]
    return bool(_SURE.search(before)) and not _SETTING.search(before)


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
