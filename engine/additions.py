"""Entries that binding leaves out, put back for a target or a comparison that needs them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from shardflow.binding import TIED, Bound, table
from shardflow.errors import RequestError
from shardflow.index import DIFFERS_BY_RANK, Tensor
from shardflow.keymap import Weight, extra_row
from shardflow.layouts.table import COPY, Row
from shardflow.model import Axis


@dataclass(frozen=True)
class _Addition:
    row: Row
    weight: Weight
    tensors: list[Tensor]
    """By rank."""
    origin: str


def with_tied_head(bound: Bound) -> Bound:
    """A tied table under both its names."""
    model, arrangement, keys = bound.identity.model, bound.arrangement, bound.remapped
    embedding = next((row for row in arrangement.rows if row.parts == ("embedding",)), None)
    if model is None or not model.tied or embedding is None or "head" in arrangement.weights:
        return bound
    head = next(row for row, _ in table(arrangement.layout, model) if row.parts == ("head",))
    origin = next(
        (key for key, why in keys.left_out.items() if why.startswith(TIED)), keys.origins[embedding.key]
    )
    tensors = [rank[embedding.key] for rank in keys.ranks]
    return _with(bound, [_Addition(head, arrangement.weights["embedding"], tensors, origin)])


def with_pickled_entries(bound: Bound) -> Bound:
    """The entries of a DCP that are no tensors, as bytes to be carried over. Opening one checks its CRCs."""
    added, unequal = [], []
    for key, (origin, value) in bound.remapped.values.items():
        if value.stored is not None and value.unfold is not None and key not in bound.remapped.origins:
            if value.unfold() == {(): DIFFERS_BY_RANK}:
                unequal.append((key, ""))
            weight = Weight((Axis(value.stored.nbytes, "bytes"),), value.stored.dtype)
            added.append(_Addition(extra_row(key, COPY), weight, [value.stored], origin))
    if unequal:
        advice = "Leave them out with --drop."
        raise RequestError("the ranks saved different values, and a mesh has room for one", unequal, advice)
    return _with(bound, added)


def _with(bound: Bound, added: list[_Addition]) -> Bound:
    keys, before, restored = bound.remapped, bound.arrangement, {each.origin for each in added}
    remapped = replace(
        keys,
        ranks=[rank | {each.row.key: each.tensors[n] for each in added} for n, rank in enumerate(keys.ranks)],
        origins=keys.origins | {each.row.key: each.origin for each in added},
        left_out={key: why for key, why in keys.left_out.items() if key not in restored},
    )
    weights = before.weights | {each.row.parts[0]: each.weight for each in added}
    rows = (*before.rows, *(each.row for each in added))
    return replace(bound, remapped=remapped, arrangement=replace(before, rows=rows, weights=weights))
