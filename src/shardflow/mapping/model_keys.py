"""A source's canonical tensors under the names that transformers has for them."""

from collections.abc import Iterator
from dataclasses import replace

from shardflow.layouts.hf import HF
from shardflow.layouts.table import Form, Row
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.family_tables import family_table
from shardflow.mapping.tabulation import table


def transformers_rows(mapped: MappedSource) -> Iterator[Row]:
    """Whole tensors, by their names both in a live model and on a disk. A key without a table is as it is."""
    family, model = mapped.identity.family, mapped.identity.model
    if family:
        yield from (
            row for row, _ in family_table(family, (*family.live, *family.saved, *family.read), Form())
        )
    if model and HF.holds(model.family):
        spellings = HF.resolve(model, Form()).spellings
        for choice in range(max((len(texts) for _, texts in spellings), default=1)):
            names = {name: texts[min(choice, len(texts) - 1)] for name, texts in spellings}
            for options in (names | {"experts": "stacked"}, names) if model.experts else (names,):
                yield from (row for row, _ in table(HF, model, Form(options=options)))
    yield from (replace(row, padding=None, length=None) for row in mapped.arrangement.rows if row.is_extra)
