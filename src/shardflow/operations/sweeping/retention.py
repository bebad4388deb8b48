"""Which releases of a training run `keep` keeps, and which go. Nothing here touches a store."""

import functools
import heapq
import itertools
import math
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from shardflow.operations.sweeping.finding import Checkpoint
from shardflow.operations.sweeping.steps import Position, position, series

Order = tuple[int, int]


@dataclass(frozen=True)
class Step:
    """A checkpoint or its release, by its folder in the destination and the checkpoint's name."""

    folder: str
    name: str
    position: Position
    saved: float | None
    """When the checkpoint was written, if that is known."""
    created: float = math.inf
    """When the release was."""
    manifest: str = ""
    is_complete: bool = True

    @property
    def order(self) -> Order:
        return self.position.order

    @functools.cached_property
    def series(self) -> str:
        """A run may save several things at each step, such as model and ema. Each is counted apart."""
        return series(posixpath.join(self.folder, self.name))

    @property
    def saved_by(self) -> float:
        """The checkpoint is no younger than this. A manifest's time is cut to whole seconds."""
        return self.created + 1 if self.saved is None else self.saved

    @property
    def path(self) -> str:
        return posixpath.join(self.folder, self.manifest or self.name)


def step_of(checkpoint: Checkpoint) -> Step:
    place = position(posixpath.join(checkpoint.dest, checkpoint.name))
    return Step(checkpoint.dest, checkpoint.name, place, checkpoint.saved)


@dataclass(frozen=True)
class Policy:
    keep: int
    slack: float
    """Seconds by which two times from the source's store may be off."""


class NewerSteps:
    """Counts the complete steps above a checkpoint. It must be asked newest first within each series."""

    def __init__(self, policy: Policy, releases: Iterable[Step]) -> None:
        self._policy = policy
        self._ahead = {name: _complete_steps(steps)[::-1] for name, steps in _by_series(releases).items()}
        """Those that no question has passed yet, the newest last."""
        self._times: dict[str, list[float]] = defaultdict(list)
        """Of the others, a heap of the `keep` latest times."""

    def supersede(self, step: Step) -> bool:
        """Whether `keep` higher steps were saved after it. Those from before a restart do not count."""
        ahead, times = self._ahead.get(step.series, []), self._times[step.series]
        while ahead and ahead[-1][0].order > step.order:
            heapq.heappush(times, min(each.saved_by for each in ahead.pop()))
            if len(times) > self._policy.keep:
                heapq.heappop(times)
        return len(times) == self._policy.keep and (step.saved or 0) <= times[0] + self._policy.slack

    def add(self, step: Step) -> None:
        """Count the one that was last asked about, because it has a release or is about to get one."""
        ahead = self._ahead.setdefault(step.series, [])
        if not ahead or ahead[-1][0].order < step.order:
            ahead.append([step])


@dataclass(frozen=True)
class RunPlan:
    doomed: list[Step] = field(default_factory=list)
    replacements: list[list[list[Step]]] = field(default_factory=list)
    """For each series that loses a release, the releases of its kept steps, newest step first."""
    oldest_kept: Order | None = None
    """None until the run has `keep` complete steps."""
    restart: tuple[Step, Step] | None = None
    """A step, and a higher one that came before it."""
    alone: list[Step] = field(default_factory=list)
    """Releases that are old enough to go, but have no other in their series."""


def plan_run(policy: Policy, releases: Sequence[Step], checkpoints: Sequence[Step]) -> RunPlan:
    for steps in _by_series([*releases, *checkpoints]).values():
        if restart := _saved_out_of_order(steps, policy.slack) or _published_out_of_order(steps):
            return RunPlan(restart=restart)
    doomed, replacements, limits = [], [], []
    for steps in _by_series(releases).values():
        if len(kept := _complete_steps(steps)[: policy.keep]) == policy.keep:
            limits.append(kept[-1][0].order)
            if older := [step for step in steps if step.order < limits[-1]]:
                doomed += older
                replacements.append(kept)
    return RunPlan(doomed, replacements, min(limits, default=None), alone=_left_alone(policy, releases))


def _left_alone(policy: Policy, releases: Sequence[Step]) -> list[Step]:
    newest = sorted({step.order for step in releases if step.is_complete})[-policy.keep :]
    alone = (steps[0] for steps in _by_series(releases).values() if len(steps) == 1)
    return [step for step in alone if len(newest) == policy.keep and step.order < newest[0]]


def _newest_first(steps: Iterable[Step]) -> list[Step]:
    return sorted(steps, key=lambda step: step.order, reverse=True)


def _by_series(steps: Iterable[Step]) -> dict[str, list[Step]]:
    found = defaultdict(list)
    for step in _newest_first(steps):
        found[step.series].append(step)
    return found


def _by_order(steps: Sequence[Step]) -> list[list[Step]]:
    return [list(group) for _, group in itertools.groupby(steps, lambda step: step.order)]


def _complete_steps(releases: Sequence[Step]) -> list[list[Step]]:
    return [group for group in _by_order(releases) if all(each.is_complete for each in group)]


def _saved_out_of_order(steps: Sequence[Step], slack: float) -> tuple[Step, Step] | None:
    higher: list[Step] = []
    for group in _by_order(steps):
        for step in group:
            if higher and (step.saved or 0) > higher[0].saved_by + slack:
                return step, higher[0]
        higher = [min([*higher, *group], key=lambda step: step.saved_by)]
    return None


def _published_out_of_order(steps: Sequence[Step]) -> tuple[Step, Step] | None:
    """For releases that tell only when they were made. A sweep works from the newest step down, so falling
    steps prove nothing. Steps that climb again, below one that was published before, are a restart."""
    releases = sorted((step for step in steps if step.manifest), key=lambda step: step.created)
    peak = None
    for before, after in itertools.pairwise(releases):
        peak = before if peak is None or before.order > peak.order else peak
        if after.saved is None and before.order < after.order < peak.order:
            return after, peak
    return None
