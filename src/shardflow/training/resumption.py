"""What the trainers' modules are given, and what each makes of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from shardflow.index.entries import Path
from shardflow.layouts.table import Row
from shardflow.schema.recipe import Recipe
from shardflow.source.fetched import Source
from shardflow.training.saved_state import SavedState
from shardflow.training.slots import Slots


@dataclass(frozen=True)
class Transfer:
    source: Source
    saved: SavedState
    """With names."""
    names: Mapping[str, Row | None]
    """The weight that each of those stands for."""
    slots: Slots
    recipe: Recipe

    @property
    def is_sharded(self) -> bool:
        return self.recipe.mesh.world_size > 1


@dataclass(frozen=True)
class Resumption:
    usage: str
    """How to resume from it, with `{}` for its folder."""
    files: Mapping[str, object] = field(default_factory=dict)
    """By name, what torch.save files of their own hold."""
    small_files: Mapping[str, bytes] = field(default_factory=dict)
    paths: Mapping[str, Path] = field(default_factory=dict)
    """The nesting of a DCP's keys."""
    warnings: tuple[str, ...] = ()
    values: tuple[str, ...] = ()
    """The source's names of the steps and settings that went into it."""
    folder: str = ""
    """Where the weights lie, if the trainer goes by a step's folder."""
    follows_usage: bool = False
    """The layout's own way to load it comes first."""
