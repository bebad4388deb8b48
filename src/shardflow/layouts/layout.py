"""What a layout declares, concern by concern, and what it is told in order to do so."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from shardflow.index.dtypes import DType
from shardflow.index.entries import Rank
from shardflow.index.schemes import Scheme
from shardflow.layouts.declaration import Declaration, Rule
from shardflow.layouts.names import Naming
from shardflow.layouts.resolution import Resolved, layout_file, resolve
from shardflow.layouts.settings import Sidecars
from shardflow.layouts.table import Constant, Form, Options
from shardflow.models.configs import Config
from shardflow.models.family import Family, Key
from shardflow.models.model import Model
from shardflow.models.table_files import built_in_families, family_file


@dataclass(frozen=True)
class DetectionHints:
    """What a source shows of its layout."""

    rank: Rank
    file: str
    """The first of its files."""
    tp: int
    chunked: bool
    family: str | None

    def has(self, ending: str) -> bool:
        return any(key.endswith(ending) for key in self.rank)


@dataclass(frozen=True)
class Release:
    """What a layout needs to know to say how its consumer loads a release."""

    url: str
    folder: str
    """The URL if it is a local path, and otherwise a stand-in for a copy."""
    name: str
    files: Sequence[str]
    """The weight files, by rank."""
    format: str
    form: Form
    model: Model | None
    config: Config | None
    family: Family | None = None
    flags: Sequence[str] = ()
    """What the table says that the consumer must be started with."""

    @property
    def tp(self) -> int:
        return self.form.tp


@dataclass(frozen=True)
class Table:
    """Which key holds each canonical tensor."""

    has_file: bool = False
    """tables/NAME.yaml says so, with the exceptions in each family's file."""
    constants: Callable[[Sequence[Key], Model, Form], Sequence[Constant]] = lambda keys, model, form: ()
    """Those that its file cannot state."""
    stages: Callable[[int, int], list[int]] | None = None
    """The layers on each stage, given the number of both. None where there are no stages."""
    prefix: str = ""
    """A start of the keys that a source may lack. Output always has it."""
    head_is_optional: bool = False
    """The consumer also has models without an output head."""
    derived: Callable[[Family], Sequence[Key]] | None = None
    """Its keys for any other family, among those that are derived from transformers."""
    has_ep: bool = False
    ep_adds_ranks: bool = False
    """Its expert-parallel ranks are not those of tensor parallelism, but multiply them."""


@dataclass(frozen=True)
class ExtraKeys:
    """What becomes of the keys that have no canonical name, by glob."""

    splits: Mapping[str, int | None] = field(default_factory=dict)
    recomputed: tuple[str, ...] = ()
    """Buffers that follow from the config, and so are left out of other layouts."""
    training_state: tuple[str, ...] = ()
    are_ignored: bool = False
    """The consumer passes over keys that it does not know."""


@dataclass(frozen=True)
class Selection:
    """Which of the sets of weights in a source is converted."""

    left_out: Sequence[str] = ()
    names: Mapping[str, str] = field(default_factory=dict)
    """For the keys that take the place of those."""
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class OwnRules:
    """For a layout without a table, whose keys keep their names."""

    rule: Callable[[str, Rank, int], Rule]
    """For a key of a rank, which is one of so many."""
    ranks: Callable[[Rank], int | None]
    """How many there are, by the shapes of one. None where it is not of such a model."""
    select: Callable[[Collection[str], Options], Selection]
    merged_name: Callable[[str, Options], str]
    """Of the release, where ranks become one file."""


@dataclass(frozen=True)
class Variants:
    """The forms that --layout-option chooses between."""

    choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    detect: Callable[[DetectionHints, Model], Options] = lambda hints, model: {}
    """The variant that a source is in."""
    shown_by: Callable[[Collection[str]], Options] = lambda keys: {}
    """What the keys alone show of it, for a model that has no table."""
    without_table: tuple[str, ...] = ()
    """The options that need none, such as those that only name files."""
    are_kept: bool = True
    """Unless a layout is named, the output has the source's variant."""
    configure: Callable[[Model, Options], Model] = lambda model, options: model
    """Puts the options that describe the model into it, so that its manifest remembers them."""
    warnings: Callable[[Model], Sequence[str]] = lambda model: ()
    """For a conversion between this layout and another."""


@dataclass(frozen=True)
class QuantisedSupport:
    """For a layout that holds quantised matrices."""

    objection: Callable[[Scheme, Model | None], str] = lambda scheme, model: ""
    """Why it cannot hold these, if it cannot."""
    constants: Callable[[Sequence[Constant], DType], Sequence[Constant]] = lambda usual, dtype: ()
    """Those that a quantised model of this dtype needs beside the usual ones."""
    takes_strays: bool = True
    """Whether it holds scales that no matrix has, such as those of a KV cache."""
    doubt: str = ""
    """For a warning, where no consumer has proven it."""


@dataclass(frozen=True)
class Detection:
    recognises: Callable[[DetectionHints], bool] = lambda hints: False
    """Whether this can be no other layout."""
    needs_description: str = ""
    """If its tensors alone do not tell the model: what the user is told where nothing else does."""


@dataclass(frozen=True)
class Layout:
    name: str
    naming: Naming
    usage: Callable[[Release], str]
    format: str | None = None
    """None keeps the source's."""
    only_formats: tuple[str, ...] = ()
    """Empty where any will do."""
    table: Table = field(default_factory=Table)
    declaration: Declaration | None = None
    """A user's rules, in place of a table."""
    own_rules: OwnRules | None = None
    extra_keys: ExtraKeys = field(default_factory=ExtraKeys)
    variants: Variants = field(default_factory=Variants)
    detection: Detection = field(default_factory=Detection)
    sidecars: Sidecars | None = None
    quantised: QuantisedSupport | None = None

    def holds(self, family: str | None) -> bool:
        proven = family_file(family or "").proven
        if self.declaration and (own := self.declaration.table):
            return own.like in proven if own.like else bool(proven)
        return self.table.has_file and self.name in proven

    @property
    def families(self) -> list[str]:
        """This reads every family's file, so it is only for messages."""
        return list(filter(self.holds, built_in_families()))

    def resolve(self, model: Model, form: Form) -> Resolved:
        own = self.declaration and self.declaration.table
        return resolve(self.name, own or layout_file(self.name), model, form)


def spread(layers: int, stages: int, favoured: Sequence[int]) -> list[int]:
    """Equal shares of the layers. What is left over goes to the favoured stages, one each."""
    share, spare = divmod(layers, stages)
    return [share + (stage in favoured[:spare]) for stage in range(stages)]
