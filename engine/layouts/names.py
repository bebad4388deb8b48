"""What rank files are called, for writing them and for finding them again."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

GENERIC_RANK = re.compile(r"(?P<name>.+)-tp-(?P<rank>[0-9]{1,6})-of-(?P<tp>[0-9]{1,6})\.(?:pt|safetensors)")
PART = re.compile(
    r"(?P<name>.+)-(?P<part>[0-9]{5})-of-(?P<parts>[0-9]{5,6})(?P<suffix>\.(?:safetensors|bin))"
)
WORLD_RANK = re.compile(
    r"(?P<name>.+)_world_size_(?P<world>[0-9]{1,6})_rank_(?P<rank>[0-9]{1,6})(?P<suffix>\.pt)"
)
"""verl's files of DTensors."""
INDEX_SUFFIX = ".index.json"


@dataclass(frozen=True)
class Naming:
    single: Mapping[str, str] = field(default_factory=dict)
    """By suffix, the one name under which the consumer looks for an unsharded model."""
    ranks: Mapping[str, str] = field(default_factory=dict)
    """By suffix, a template of `name` and `rank`."""
    pattern: re.Pattern[str] = GENERIC_RANK
    """Matches what `ranks` writes."""
    placeholder: bool = False
    """The consumer needs NAME.pt to exist beside such ranks."""

    def files(self, name: str, suffix: str, tp: int, numbered: bool = False) -> list[str]:
        if tp == 1 and not numbered:
            return [self.single.get(suffix, name + suffix)]
        template = self.ranks.get(suffix, "{name}-tp-{rank}-of-{tp}" + suffix)
        return [template.format(name=name, rank=rank, tp=tp) for rank in range(tp)]

    def mistakable(self, file: str, name: str, ours: list[str]) -> bool:
        """Whether a consumer of the files `ours` could pick up `file` with them, or in their place."""
        for pattern in (self.pattern, GENERIC_RANK):
            match = pattern.fullmatch(file)
            in_use = pattern is not GENERIC_RANK or any(map(pattern.fullmatch, ours))
            if match and match["name"] == name and in_use:
                return True
        # An unsharded model: the forms that a loader tries before ours.
        forms = [
            form
            for single in (self.single.values() or [f"{name}.safetensors"])
            for form in (single, single + INDEX_SUFFIX)
        ]
        position = next((forms.index(form) for form in ours if form in forms), 0)
        return file in forms[:position]


def part_names(single: str, parts: int) -> list[str]:
    stem, _, suffix = single.rpartition(".")
    return [f"{stem}-{part:05}-of-{parts:05}.{suffix}" for part in range(1, parts + 1)]
