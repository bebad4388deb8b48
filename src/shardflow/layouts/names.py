"""What rank files are called, for writing them and for finding them again."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from shardflow.layouts.table import Form

GENERIC_RANK = re.compile(r"(?P<name>.+)-tp-(?P<rank>[0-9]{1,6})-of-(?P<tp>[0-9]{1,6})\.(?:pt|safetensors)")
STAGED_RANK_NAME = "{name}-stage-{stage}-rank-{rank}-of-{tp}{suffix}"
STAGED_RANK = re.compile(
    r"(?P<name>.+)-stage-(?P<stage>[0-9]{1,6})-rank-(?P<rank>[0-9]{1,6})-of-(?P<tp>[0-9]{1,6})\.(?:pt|safetensors)"
)
"""For a layout file's stages."""
PART = re.compile(
    r"(?P<name>.+)-(?P<part>[0-9]{5})-of-(?P<parts>[0-9]{5,6})(?P<suffix>\.(?:safetensors|bin))"
)
WORLD_RANK = re.compile(
    r"(?P<name>.+)_world_size_(?P<world>[0-9]{1,6})_rank_(?P<rank>[0-9]{1,6})(?P<suffix>\.pt)"
)
"""verl's files of DTensors."""
DCP_SHARD = re.compile(
    r"shard-(?P<shard>[0-9]{5})-model-(?P<part>[0-9]{5})-of-(?P<parts>[0-9]{5})\.safetensors"
)
"""What each rank writes through DCP's HuggingFaceStorageWriter. Shards and parts count from 1."""
INDEX_SUFFIX = ".index.json"


@dataclass(frozen=True)
class Envelope:
    """The dict in which a consumer's rank files hold the weights."""

    container: str
    beside: Mapping[str, float | None]


@dataclass(frozen=True)
class Naming:
    single: Mapping[str, str] = field(default_factory=dict)
    """By suffix, the one name under which the consumer looks for an unsharded model."""
    ranks: Mapping[str, str] = field(default_factory=dict)
    """By suffix, a template of `name`, `rank` and `part`. Ranks are counted on through the stages."""
    staged: str | None = None
    """The template where there are several stages, if it has a `stage` and counts ranks within it."""
    hides_stages: bool = False
    """Several stages can be told only by their keys."""
    patterns: tuple[re.Pattern[str], ...] = ()
    """Match the consumer's rank files, with groups named like the templates' fields."""
    rank_folder: re.Pattern[str] | None = None
    """Matches the folders in which such files lie, where each has its own."""
    always_numbered: bool = False
    placeholder: bool = False
    """The consumer needs NAME.pt to exist beside such ranks."""
    placeholder_fields: Mapping[str, object] = field(default_factory=dict)
    globbed_suffix: str | None = None
    """The consumer takes every file with this suffix for a rank."""
    pointer: str | None = None
    """A file that names the folder in which the weights lie."""
    pointed: Callable[[str], str | None] = lambda text: None
    """The folder that it names by this text."""
    folder: str = ""
    """The one that we write into, with its slash."""
    local_layers: re.Pattern[str] | None = None
    """Finds the layer's number in a key, where each stage's files count from 0."""
    local_experts: re.Pattern[str] | None = None
    """Likewise the expert's, on each expert-parallel rank."""
    by_mesh: Callable[[int, int | None, int | None], str] | None = None
    """In place of a template: a rank's file by its place in tp, and in pp and ep if those are above 1."""
    envelope: Envelope | None = None

    def match(self, file: str) -> re.Match[str] | None:
        file = file.removeprefix(self.folder)
        return next(filter(None, (pattern.fullmatch(file) for pattern in self.patterns)), None)

    @property
    def has_stages(self) -> bool:
        return self.staged is not None or self.hides_stages

    def has_parts(self, suffix: str) -> bool:
        return "{part}" in self.ranks.get(suffix, "")

    def file(self, name: str, suffix: str, form: Form, rank: int, part: int = 0) -> str:
        tp, pp, numbered = form.tp, form.pp, form.options.get("files") == "numbered"
        if self.by_mesh:
            stage, expert = divmod(rank // tp, form.ep)
            return self.folder + self.by_mesh(
                rank % tp, stage if pp > 1 else None, expert if form.ep > 1 else None
            )
        if tp * pp == 1 and not numbered and not (self.always_numbered and suffix in self.ranks):
            return self.single.get(suffix, name + suffix)
        if pp > 1 and self.staged:
            return self.staged.format(
                name=name, stage=rank // tp, rank=rank % tp, tp=tp, part=part, suffix=suffix
            )
        template = self.ranks.get(suffix, "{name}-tp-{rank}-of-{tp}" + suffix)
        return template.format(name=name, rank=rank, tp=tp, part=part)

    def mistakable(self, file: str, name: str, ours: list[str]) -> bool:
        """Whether a consumer of the files `ours` could pick up `file` with them, or in their place."""
        generic = GENERIC_RANK.fullmatch(file) if any(map(GENERIC_RANK.fullmatch, ours)) else None
        if any(
            match and match.groupdict().get("name", name) == name for match in (self.match(file), generic)
        ):
            return True
        if self.globbed_suffix and all(each.endswith(self.globbed_suffix) for each in (file, ours[0])):
            return True
        # An unsharded model: the forms that a loader tries before ours.
        forms = [
            form
            for single in (self.single.values() or [f"{name}.safetensors"])
            for form in (single, single + INDEX_SUFFIX)
        ]
        position = next((forms.index(form) for form in ours if form in forms), 0)
        return file in forms[:position]


PRETRAINED = Naming(single={".safetensors": "model.safetensors", ".pt": "pytorch_model.bin"})


def part_names(single: str, parts: int) -> list[str]:
    stem, _, suffix = single.rpartition(".")
    return [f"{stem}-{part:05}-of-{parts:05}.{suffix}" for part in range(1, parts + 1)]
