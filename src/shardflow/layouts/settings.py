"""A model's settings in a layout's own terms, such as Meta's params.json or Megatron's args."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from shardflow.index.entries import Index, Rank
from shardflow.layouts.table import Form
from shardflow.models.configs import Config, parse_json
from shardflow.models.model import Model


@dataclass(frozen=True)
class SettingsFile:
    """A file of settings: JSON, or a torch file's index. It is parsed only if its layout asks."""

    url: str
    data: bytes = field(default=b"", repr=False)
    index: Index = field(default_factory=dict)
    fault: str | None = None
    """Why it has no index."""

    @property
    def json(self) -> Config:
        return parse_json(self.data, self.url)


@dataclass(frozen=True)
class SavedState:
    """What a source holds of its model's settings in its layout's own terms."""

    url: str
    settings_files: Mapping[str, SettingsFile]
    index: Index
    """Its first rank's, with all that is no weight."""
    rank: Rank
    form: Form
    virtual_stages: int = 1


@dataclass(frozen=True)
class Settings:
    """Those settings in transformers' terms."""

    origin: str
    config: Config | None
    """None where the table does not hold for this model."""
    gaps: Sequence[str] = ()
    """Why not; or why the config tells only the geometry, and must not be published."""
    warnings: Sequence[str] = ()
    """For when it is published."""
    stated: Config = field(default_factory=dict)
    """What they say outright, so that no config may differ: `rope_theta`, `rms_norm_eps`, the true
    `vocab_size`, a rotary scaling's `rope_type`, `factor` and YaRN settings, and the router's fields."""


@dataclass(frozen=True)
class SidecarFiles:
    """The small files that a consumer needs beside the weights, or why it could not run the model."""

    files: Mapping[str, bytes] = field(default_factory=dict)
    problems: Sequence[str] = ()
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Sidecars:
    """For a layout whose weights come with a config and a tokenizer."""

    needs_config: bool = False
    settings_files: tuple[str, ...] = ()
    """The files in which it keeps the model's settings in its own terms."""
    read_settings: Callable[[SavedState], Settings | None] = lambda saved: None
    without_settings: str = ""
    """The warning for a source that has none, where only they could show that the table holds."""
    make_files: Callable[[Model, Config, Form], SidecarFiles] = lambda model, config, form: SidecarFiles()
