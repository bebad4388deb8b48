"""A table that was derived from transformers, written out as rows."""

from collections.abc import Iterator, Sequence

from shardflow.index.boxes import Shape
from shardflow.index.entries import Rank
from shardflow.layouts.table import Form, Row
from shardflow.mapping.rows import Entry, Placing, write_out
from shardflow.models.family import Family, Key, names_of
from shardflow.models.model import Axes


def family_table(family: Family, keys: Sequence[Key], form: Form) -> Iterator[Entry]:
    return write_out(family.model_class, family.tensors, keys, form, Placing())


def live_table(family: Family, form: Form, rank: Rank) -> Iterator[Entry]:
    """For a source of transformers' ranks, which may lack what the model does without."""
    optional = {name for key in family.live if key.optional for name in names_of(key)}
    entries = family_table(family, family.live, form)
    return (entry for entry in entries if entry[0].key in rank or entry[0].key not in optional)


def table_as_found(family: Family, rank: Rank) -> Iterator[Entry]:
    """For whole tensors under any names that `from_pretrained` takes.

    A name that has two meanings goes by its shape, and then by its meaning on a disk. A tensor whose shape
    fits neither has no row."""
    found: dict[str, Entry] = {}
    for row, axes in family_table(family, (*family.read, *family.saved, *family.live), Form()):
        if row.key in rank and row.key not in found and rank[row.key].shape == _whole_shape(row, axes):
            found[row.key] = row, axes
    return iter(found.values())


def _whole_shape(row: Row, axes: Axes) -> Shape:
    slab = [axes[part] for part in row.parts[: row.fused]]
    shape = [axis.length for axis in slab[0]]
    if shape:
        shape[row.axis] = sum(own[row.axis].length for own in slab)
    return (*([row.stack] if row.stack else []), *(shape[::-1] if row.transposed else shape))
