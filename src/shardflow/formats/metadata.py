"""What a container holds about its tensors, beside them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from shardflow.index.entries import Path

ModuleFacts = Mapping[str, bool | int | float | str | None]
USUAL_FACTS: ModuleFacts = {"version": 1}


@dataclass(frozen=True)
class Metadata:
    notes: Mapping[str, str] = field(default_factory=dict)
    """safetensors' `__metadata__`, without what only describes that file."""
    modules: Mapping[Path, ModuleFacts] = field(default_factory=dict)
    """A state dict's `_metadata`, from which a module learns the version that saved it. A path ends in the
    module's name."""
    lost: tuple[str, ...] = ()
    """What cannot be carried over, and why."""
    container: str | None = None
    """For a torch file that is written with its tensors in an inner dict: the key of that."""
    beside: Mapping[str, float | None] = field(default_factory=dict)
    """The other entries of the outer one."""
    keeps_order: bool = False
    """Tensors should lie in the order given, as scales beside the values that they are computed with."""


NO_METADATA = Metadata()


def combined(parts: Iterable[Metadata]) -> Metadata:
    """Of the files of one checkpoint. A note on which they disagree cannot be true of all."""
    notes: dict[str, str] = {}
    modules: dict[Path, ModuleFacts] = {}
    lost: list[str] = []
    disputed: set[str] = set()
    for part in parts:
        disputed |= {name for name, text in part.notes.items() if notes.setdefault(name, text) != text}
        modules |= part.modules
        lost += part.lost
    lost += [f"the note {name}, which differs between the files" for name in sorted(disputed)]
    agreed = {name: text for name, text in notes.items() if name not in disputed}
    return Metadata(agreed, modules, tuple(dict.fromkeys(lost)))
