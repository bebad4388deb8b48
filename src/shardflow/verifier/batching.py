"""Which small tensors of a file can be compared at once, because they differ only in where they lie."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Set
from dataclasses import dataclass, field, fields
from operator import attrgetter

from shardflow.index.stored import Stored
from shardflow.layouts.table import Row
from shardflow.verifier.checkpoint import Checkpoint, Place
from shardflow.verifier.file_maps import FileMap, Item

_LARGEST = 256 << 10
"""A batch is gathered by a copy, which for larger tensors costs more than it saves."""
_traits = attrgetter(
    *(each.name for each in fields(Row) if each.name not in ("key", "holds", "in_file", "stages"))
)
"""All that a row says but its names and stages."""


@dataclass(frozen=True)
class Batch:
    """What is worked out for the first item holds for the others."""

    items: list[Item]
    rows: list[Row]
    source: Checkpoint
    _source_keys: dict[str, list[str]] = field(default_factory=dict)

    def peers(self, place: Place) -> list[Stored]:
        """For a place of the first item's source, the tensors that play the same part for the others."""
        if len(self.items) == 1:
            return []
        if place.part not in self._source_keys:
            position = self.rows[0].parts.index(place.part)
            self._source_keys[place.part] = [
                self.source.home(row.parts[position])[0].key for row in self.rows[1:]
            ]
        rank = self.source.ranks[place.rank]
        return [tensor for key in self._source_keys[place.part] if isinstance(tensor := rank[key], Stored)]


def batches(
    file: FileMap,
    start: int,
    stop: int,
    source: Checkpoint,
    output: Checkpoint,
    rows: Mapping[str, Row],
    alone: Set[str],
) -> Iterator[Batch]:
    """Of the items between these offsets that are among the rows. Some keys are to be `alone`."""
    alike: dict[Hashable, list[Item]] = defaultdict(list)
    for number in file.numbers_in(start, stop):
        if (item := file.items[number]).key in rows:
            is_small_and_whole = start <= item.start and item.stop <= min(stop, item.start + _LARGEST)
            likeness = (
                _likeness(rows[item.key], source, output)
                if is_small_and_whole and item.key not in alone
                else None
            )
            alike[(likeness, item.box) if likeness else number].append(item)
    for items in alike.values():
        yield Batch(items, [rows[item.key] for item in items], source)


def _likeness(row: Row, source: Checkpoint, output: Checkpoint) -> Hashable | None:
    """All that the addresses of its values depend on, but for where each tensor starts."""
    if row.dealt and row.split is not None:  # each of its many chunks has a box of its own
        return None
    parts = []
    for part in row.parts:
        home, position = source.home(part)
        tensors = [rank[home.key] for rank in source.ranks]
        forms = tuple((each.shape, each.strides) for each in tensors if isinstance(each, Stored))
        if home.stack or len(forms) < len(tensors):
            return None
        weights = output.arrangement.weights[part], *(source.arrangement.weights[each] for each in home.parts)
        parts.append((_traits(home), position, forms, weights, output.home(part)[0] is row))
    return _traits(row), *parts
