"""A run's record of its files, by which the lease's next holder can finish or undo its work."""

import json
import re
import secrets
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Literal

from shardflow.storage.errors import PermanentError
from shardflow.storage.folder import Folder, Stat, is_inner_path

_NAME = re.compile(r"(\.shardflow-[0-9a-f]{16}\.journal)(\.draft)?")


@dataclass(frozen=True)
class Journal:
    """Each run has its own, so one that wakes after losing its lease cannot spoil its successor's."""

    names: list[str]
    """Every file that may be staged."""
    elsewhere: str | None
    """The URL at which the files are written and verified, if not in the destination."""
    staging: str = field(default_factory=lambda: f".shardflow-{secrets.token_hex(8)}")
    """The name of the run's folder: in the destination, and in `elsewhere`."""
    state: Literal["writing", "verified", "delivered", "retired", "pruning"] = "writing"
    """Delivered: the verified files lie in the destination's staging folder. Retired: the old are gone.
    Pruning: nothing is staged, and the `retire` files go with none in their place."""
    place: dict[str, tuple[int, str]] = field(default_factory=dict)
    """Each verified file's size and checksum, in order, the manifest last."""
    retire: dict[str, tuple[int, str]] = field(default_factory=dict)
    """The size and identity of each file to remove, manifests first."""
    uploads: dict[str, str] = field(default_factory=dict)
    """Where the files are staged as unfinished uploads to their final names, the id of each."""
    read_back: bool = False
    """The store's word for the files is not enough."""

    @property
    def file(self) -> str:
        return f"{self.staging}.journal"

    @property
    def probe(self) -> str:
        return f"{self.staging}.probe"

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    def strangers(self, present: dict[str, Stat]) -> list[str]:
        """Files in our way that are not the ones which this run was allowed to remove."""
        return [
            name
            for name in {**self.retire, **self.place}
            if name in present and (name not in self.retire or present[name] != Stat(*self.retire[name]))
        ]


def journal_names(names: Iterable[str]) -> list[str]:
    """There are some wherever a run is at work, or died."""
    return sorted({match[1] for match in map(_NAME.fullmatch, names) if match})


def read_journal(folder: Folder, name: str) -> Journal | None:
    """None where its run died while creating it."""
    try:
        if not (data := folder.open(name).read()):
            return None
        journal = Journal(**json.loads(data))
        sound = all(type(size) is int for size, _ in [*journal.place.values(), *journal.retire.values()])
        if (
            sound
            and all(type(upload) is str for upload in journal.uploads.values())
            and journal.file == name
            and all(map(is_inner_path, [*journal.names, *journal.retire, *journal.place, *journal.uploads]))
        ):
            return journal
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, AttributeError):
        pass
    finally:
        folder.close()
    raise PermanentError(f"{folder.url_of(name)} is damaged. Check the folder's files, then remove it.")
