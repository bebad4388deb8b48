"""What becomes of a key: the default rules, then the user's. Every reader of legacy names asks here."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Literal

from shardflow.index.entries import CopyName, Index, Path
from shardflow.index.key_names import (
    CONTAINERS,
    WRAPPERS,
    container_of,
    current_name,
    is_extra_state,
    is_training_state,
    matches,
    without_wrappers,
)
from shardflow.schema.recipe import Recipe
from shardflow.schema.values import parse_rename
from shardflow.wording import suggestion


class Reason(Enum):
    """Why an entry is left out, with the words for it."""

    TRAINING_STATE = "training state"
    EXTRA_STATE = "_extra_state"
    USER_DROP = "--drop"
    UNSELECTED = "outside --select"
    NOT_A_TENSOR = "not a tensor ({})"
    RECOMPUTED = "it follows from the config"
    NOT_LOADED = "transformers does not load it"
    NOT_SAVED = "transformers does not save it"
    OTHER_WEIGHTS = "the other set of weights was chosen"
    DRAFT = "it is for multi-token prediction"
    FOR_ACTIVATIONS = "it is for quantised activations"
    BESIDE_CONTAINER = "beside the container {}, which the other side lacks"


@dataclass(frozen=True)
class Omission:
    reason: Reason
    detail: str = ""

    def __str__(self) -> str:
        return self.reason.value.format(self.detail)


@dataclass(frozen=True)
class UnusedRule:
    option: Literal["select", "drop", "rename"]
    value: str
    hint: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"--{self.option} {self.value} matches no key{self.hint}"


@dataclass(frozen=True)
class KeptNames:
    """What the default remap leaves as it is."""

    segments: frozenset[str] = frozenset()
    """Containers and wrappers."""
    is_own: Callable[[str], bool] | None = None
    """Whether the model has a tensor of this name."""

    @functools.cached_property
    def wrappers(self) -> tuple[str, ...]:
        """Those that are removed."""
        return tuple(name for name in WRAPPERS if name not in self.segments)


NOTHING_KEPT = KeptNames()


@dataclass(frozen=True)
class Unwrapping:
    """How the default remap treats one checkpoint's nesting."""

    container: Path = ()
    keeps_state: bool = False
    beside: frozenset[str] | None = None
    """If given, the only top-level entries that stay beside the container."""
    extra_state: frozenset[str] = frozenset()
    """The keys of such state that stay."""
    kept: KeptNames = NOTHING_KEPT

    def _taken_out(self, path: Path) -> tuple[bool, str]:
        """Whether the entry lies in the container, and its key without that."""
        inside = bool(self.container) and path[: len(self.container)] == self.container
        return inside, ".".join(path[len(self.container) :] if inside else path)

    def key(self, path: Path) -> tuple[str, Omission | None]:
        """The entry's key, and why it is left out if it is."""
        name, omission = self._usual_key(path)
        own = self._own_key(path, name, omission)
        return (name, omission) if own is None else (own, None)

    def own_key(self, path: Path) -> str | None:
        """The model's name for the entry, if the usual steps would spoil that."""
        return self._own_key(path, *self._usual_key(path))

    def _own_key(self, path: Path, name: str, omission: Omission | None) -> str | None:
        whole = ".".join(path)
        if self.kept.is_own is None or (omission is None and name == whole):
            return None
        # A model may call a part of its own `module`. No model has the other wrappers' names.
        _, key = self._taken_out(path)
        partly = without_wrappers(key, set(self.kept.wrappers) - {"module"}).removeprefix("module.")
        own = next(filter(self.kept.is_own, (key, partly, name, whole)), None)
        return None if own == name and omission is None else own

    def _usual_key(self, path: Path) -> tuple[str, Omission | None]:
        inside, key = self._taken_out(path)
        outer = self.container[:1] == path[:1] and path[0] not in CONTAINERS and len(path) > 1
        nested = len(path) > 1 or bool(self.container)
        if not inside and not self.keeps_state and nested and is_training_state(path[outer]):
            return key, Omission(Reason.TRAINING_STATE)
        if not inside and self.beside is not None and key.partition(".")[0] not in self.beside:
            return key, Omission(Reason.BESIDE_CONTAINER, ".".join(self.container))
        name = current_name(key, self.kept.wrappers)
        if is_extra_state(key) and name not in self.extra_state:
            return key, Omission(Reason.EXTRA_STATE)
        return name, None

    def steps(self, path: Path) -> list[str]:
        """What `key` does to a name, in words."""
        (inside, key), (name, _) = self._taken_out(path), self.key(path)
        if name == ".".join(path):
            return []
        before, after = key.split("."), name.split(".")
        steps = [f"taken out of the container {'.'.join(self.container)}"] if inside else []
        steps += [f"wrapper {each} stripped" for each in WRAPPERS if before.count(each) > after.count(each)]
        is_legacy = after.count("experts") > before.count("experts")
        return [*steps, "legacy expert name updated"] if is_legacy else steps


def selects(recipe: Recipe, index: Index, unwrapping: Unwrapping) -> bool:
    prefix = f"{(recipe.select or '').removesuffix('.')}."
    return any(key.startswith(prefix) and omission is None for key, omission in map(unwrapping.key, index))


def usual_unwrapping(index: Index, recipe: Recipe, kept: KeptNames) -> Unwrapping:
    """A --select that names the container itself, or training state, gets just that."""
    opened = Unwrapping(container_of(index, kept.segments), kept=kept)
    whole = Unwrapping(keeps_state=True, kept=kept)
    if recipe.select and not selects(recipe, index, opened) and selects(recipe, index, whole):
        return whole
    return opened


class KeyRules:
    """The recipe's rules, and which of them have matched something."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._renames = {rule: parse_rename(rule) for rule in recipe.rename}
        rules = [UnusedRule("drop", glob) for glob in recipe.drop]
        rules += [UnusedRule("rename", rule) for rule in recipe.rename]
        rules += [UnusedRule("select", recipe.select)] if recipe.select else []
        self._unused = dict.fromkeys(rules)
        self.number = len(self._unused)
        self._seen: list[str] = []
        self.before_rename: dict[str, str] = {}
        """For each key that --rename has changed, what it was."""

    def apply(self, path: Path, unwrapping: Unwrapping) -> tuple[str, Omission | None]:
        """The entry's new key, and why it is left out if it is."""
        recipe = self.recipe
        if isinstance(copy := path[-1], CopyName):
            key, omission = self.apply((*path[:-1], copy.original), unwrapping)
            return key + copy.removeprefix(copy.original), omission
        key, omission = unwrapping.key(path) if recipe.default_remap else (".".join(path), None)
        if omission is not None:
            return key, omission
        if recipe.select:
            prefix = recipe.select.removesuffix(".") + "."
            if not key.startswith(prefix):
                return key, Omission(Reason.UNSELECTED)
            key = key.removeprefix(prefix)
            self._unused.pop(UnusedRule("select", recipe.select), None)
        self._seen.append(before := key)
        globs = [glob for glob in recipe.drop if matches(key, glob)]
        for glob in globs:
            self._unused.pop(UnusedRule("drop", glob), None)
        for rule, (pattern, new) in self._renames.items():
            key, replaced = pattern.subn(new, key)
            if replaced and not globs:
                self._unused.pop(UnusedRule("rename", rule), None)
        if key != before and not globs:
            self.before_rename[key] = before
        return key, Omission(Reason.USER_DROP) if globs else None

    def unused(self) -> tuple[UnusedRule, ...]:
        return tuple(
            replace(rule, hint=suggestion(rule.value, self._seen[:2000])) if rule.option == "drop" else rule
            for rule in self._unused
        )
