"""What the public calls return. `--json` prints the same fields."""

from collections.abc import Iterator
from operator import attrgetter
from typing import ClassVar, Literal

from pydantic import Field

from shardflow.models.model import Model
from shardflow.schema.manifest import (
    ConfigCheck,
    FileRecord,
    Findings,
    InputRecord,
    KeyRecord,
    Mesh,
    Record,
    SourceRecord,
    StoreCheck,
)


class Result(Record):
    """Prints as one line, in which lists are only counted: the whole can be thousands of keys."""

    repr_fields: ClassVar[tuple[str, ...]]

    def __repr_args__(self) -> Iterator[tuple[str, object]]:
        for name in self.repr_fields:
            value = attrgetter(name)(self)
            yield (f"len({name})", len(value)) if isinstance(value, tuple) else (name, value)

    def __str__(self) -> str:
        return repr(self)


class Streaming(Record):
    """How the weights are written, within the budget."""

    passes: int
    """How often the source is read: once for each group of ranks."""
    one_pass_memory: int | None
    """The least --memory with which one pass would do. None on a disk, where any does."""
    part_size: int | None
    parts: int | None
    """Of the largest file."""


class Conversion(Result):
    repr_fields = ("status", "dest", "layout", "format", "tp", "files", "warnings")
    status: Literal["published", "already-published", "planned"]
    source: SourceRecord
    dest: str
    name: str
    manifest: str
    """Its URL."""
    layout: str
    format: str
    tp: int
    mesh: Mesh
    model: Model | None
    files: tuple[FileRecord, ...]
    key_map: tuple[KeyRecord, ...]
    streaming: Streaming
    verification: Findings | None
    """None in a dry run."""
    usage: str
    """How the consumer loads it."""
    warnings: tuple[str, ...]
    device: str | None
    """None where no weight was moved."""
    seconds: dict[str, float]
    """By stage."""
    remapped: dict[str, int] = Field(default_factory=dict)
    """How many keys each step of the default remap changed."""
    config_check: ConfigCheck | None = None
    spared: dict[str, str] = Field(default_factory=dict)
    """Why, for each key that the cast passed over without being told to."""
    left_behind: dict[str, str] = Field(default_factory=dict)
    """Why, for each file or folder beside the weights that is not published."""
    store_check: StoreCheck | None = None
    """None in a dry run, and for a release from before it was recorded."""
    inputs: tuple[InputRecord, ...] = ()


class TensorRecord(Record):
    key: str
    dtype: str
    shape: tuple[int, ...]
    """On one rank."""
    split: int | None = None


class TokenizerRecord(Record):
    model: str
    kind: str
    spatial_compression: int
    temporal_compression: int | None
    channels: int
    """Of the latent, or of a discrete tokenizer's codes."""
    codes: int | None
    statistics_frames: int | None
    """The longest chunk that its statistics cover."""
    clip: tuple[int, ...]
    latent_shape: tuple[int, ...]
    """For that clip, without the batch axis. For a discrete tokenizer, that of the indices."""


class Inspection(Result):
    repr_fields = ("source.url", "source.layout", "source.format", "source.tp", "tensors", "problems")
    source: SourceRecord
    name: str
    model: Model | None = None
    parameters: int = 0
    tensors: tuple[TensorRecord, ...] = ()
    left_out: tuple[KeyRecord, ...] = ()
    legal_tp: tuple[int, ...] = ()
    """Empty where there are problems."""
    layouts: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    """Each layout that it can go to, with the TP sizes there."""
    sidecars: tuple[str, ...] = ()
    tokenizer: TokenizerRecord | None = None
    problems: tuple[str, ...]
    """What would stop any conversion."""
    warnings: tuple[str, ...]
    config_check: ConfigCheck | None = None
    schemes: tuple[str, ...] = ()
    """How its matrices are quantised."""


class Verification(Result):
    """Returned only for a release that passed."""

    repr_fields = ("manifests", "files", "against")
    manifests: tuple[str, ...]
    files: tuple[FileRecord, ...]
    against: str | None
    comparison: Findings | None
    """None where only checksums were checked."""


class ValueGap(Record):
    count: int
    """Elements that differ, `of` so many."""
    of: int
    non_finite: int
    """Of those, the ones that are NaN or infinite on either side. The next two figures leave them out."""
    largest: float | None
    """The largest absolute difference. None for types that are no numbers."""
    relative_l2: float | None
    """‖A - B‖ / ‖B‖. None also where B is all zeros."""
    first: tuple[int, ...]
    """The first differing element's index in the unsharded tensor."""


class Mismatch(Record):
    """An entry that both sides have. Pairs hold A's, then B's, and are None where the two agree."""

    key: str
    dtypes: tuple[str, str] | None = None
    shapes: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    values: ValueGap | None = None
    note: str | None = None
    """For plain numbers and strings, and for copies that differ within one side."""


class Comparison(Result):
    repr_fields = ("equal", "tensors", "mismatches", "only_in_a", "only_in_b")
    equal: bool
    a: SourceRecord
    b: SourceRecord
    atol: float | None
    rtol: float | None
    """Both are None where bytes were compared."""
    tensors: int
    """That both sides have."""
    bytes: int
    """Of A that were compared."""
    values: int
    """Plain numbers and strings that both sides have."""
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    mismatches: tuple[Mismatch, ...]
    """Worst first."""
    not_compared: tuple[KeyRecord, ...]
    warnings: tuple[str, ...]
    seconds: float


Outcome = Literal["published", "already-published", "planned", "waiting", "older", "passed-over", "failed"]


class Swept(Record):
    source: str
    dest: str
    step: int | None
    outcome: Outcome
    detail: str = ""
    warnings: tuple[str, ...] = ()
    """Of its conversion, if this sweep ran one."""


PruneOutcome = Literal["pruned", "planned", "left", "failed"]


class Pruned(Record):
    """A release that `keep` has no room for."""

    manifest: str
    """Its folder, where the trouble is not with one release."""
    step: int | None
    outcome: PruneOutcome
    """Planned: in a dry run. Left: it was not safe to remove."""
    bytes: int = 0
    """Of the files that go."""
    detail: str = ""
    """Why it, or a file of it, stays."""


class Sweep(Result):
    repr_fields = ("source", "dest", "checkpoints")
    source: str
    dest: str
    checkpoints: tuple[Swept, ...]
    """By training run, newest first."""
    pruned: tuple[Pruned, ...] = ()
    warnings: tuple[str, ...] = ()
    """Of the sweep itself."""


class Audited(Record):
    manifest: str
    files: int
    bytes: int
    problems: tuple[str, ...]
    in_flux: bool = False
    """It was being replaced, so it could not be judged."""


class Audit(Result):
    repr_fields = ("prefix", "releases", "unlisted")
    prefix: str
    releases: tuple[Audited, ...]
    unlisted: tuple[str, ...]
    """Folders with weights but no manifest: sources, or releases that have lost theirs."""
