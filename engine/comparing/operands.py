"""Two checkpoints brought to one naming: containers, legacy keys, the user's rules, ranks and layouts."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import dataclass, replace

from shardflow.binding import Bound, bind
from shardflow.errors import RequestError
from shardflow.identify import Identity, identify
from shardflow.index import Index, Rank, Value
from shardflow.key_rules import Opening, container_of, selects
from shardflow.keymap import Arrangement
from shardflow.layouts.plain import PLAIN
from shardflow.layouts.table import Layout
from shardflow.recipe import Recipe
from shardflow.remap import Remapped, remap_keys
from shardflow.sidecars import Description
from shardflow.source import Source
from shardflow.wording import Problem


@dataclass(frozen=True)
class Operand:
    source: Source
    layout: Layout
    arrangement: Arrangement
    ranks: list[Rank]
    values: dict[str, Value]
    """What is no tensor, with containers opened to their innermost entries."""
    left_out: dict[str, str]


def align(sources: list[Source], recipe: Recipe) -> tuple[list[Operand], bool]:
    """Both sides, and whether their tensors are matched through their layouts' tables instead of by key."""
    remapped = _remap_both(sources, recipe)
    own = [_identity(source, keys, recipe) for source, keys in zip(sources, remapped, strict=True)]
    identities = [_settled(*side, recipe) for side in zip(sources, remapped, own, reversed(own), strict=True)]
    by_table = all(identity.model for identity in identities) and identities[0].layout != identities[1].layout
    if by_table:
        identities = list(map(_with_lent_rotary_order, identities, reversed(identities)))
    operands = []
    for source, keys, identity in zip(sources, remapped, identities, strict=True):
        bound = bind(identity, keys, recipe, source.manifest.splits if source.manifest else {})
        if by_table or len(keys.ranks) > 1:
            _check_fit(source, bound)
        else:  # one rank is compared as it lies, whatever its config expects
            bound = bind(Identity(PLAIN, None), bound.remapped, Recipe(source=recipe.source), {})
        operands.append(_operand(source, identity.layout, bound))
    return operands, by_table


def _remap_both(sources: list[Source], recipe: Recipe) -> list[Remapped]:
    """A rule need match on one side only. The side that lacks the subtree of --select is taken whole."""
    indexes = [source.ranks[0] for source in sources]
    openings = _openings(indexes, recipe)
    selected = [selects(recipe, *side) for side in zip(indexes, openings, strict=True)]
    if recipe.select and not any(selected):
        raise RequestError("the request is not valid", [f"--select {recipe.select} matches no key"])
    remapped = [
        remap_keys(
            source.url, source.ranks, recipe.model_copy(update={} if has else {"select": None}), opening
        )
        for source, opening, has in zip(sources, openings, selected, strict=True)
    ]
    first, second = ({str(p).partition(" matches no key")[0]: p for p in keys.problems} for keys in remapped)
    if unused := [problem for rule, problem in first.items() if rule in second]:
        raise RequestError("the request is not valid", unused)
    return [replace(keys, problems=()) for keys in remapped]


def _openings(indexes: list[Index], recipe: Recipe) -> list[Opening]:
    """A container is opened where the other side has no such one, unless fewer keys would then match."""
    closed, containers = Opening(keeps_state=True), [container_of(index) for index in indexes]
    choices = []
    for index, container, other, others in zip(
        indexes, containers, indexes[::-1], containers[::-1], strict=True
    ):
        if not container or container == others or (recipe.select and selects(recipe, index, closed)):
            choices.append([closed])
        else:
            beside = frozenset(path[0].partition(".")[0] for path in other) - {container[0]}
            choices.append([Opening(container, True, None if others else beside), closed])

    def shared(pair: tuple[Opening, ...]) -> int:
        first, second = (
            {opening.key(path)[0] for path, entry in index.items() if not isinstance(entry, Value)}
            for opening, index in zip(pair, indexes, strict=True)
        )
        return len(first & second)

    return list(max(itertools.product(*choices), key=shared))


def _identity(source: Source, keys: Remapped, recipe: Recipe) -> Identity | RequestError:
    try:
        return identify(source, keys.ranks, recipe)
    except RequestError as error:
        return error


def _settled(
    source: Source,
    keys: Remapped,
    own: Identity | RequestError,
    other: Identity | RequestError,
    recipe: Recipe,
) -> Identity:
    """A side that does not tell its model is taken for the other's."""
    unknown = isinstance(own, RequestError) or (own.model is None and not own.quantised)
    if unknown and isinstance(other, Identity) and other.model and not source.description.origin:
        with contextlib.suppress(RequestError):
            lent = replace(source, description=Description("the other checkpoint", other.model))
            return identify(lent, keys.ranks, recipe)
    if isinstance(own, Identity):
        return own
    if source.numbered:
        raise own
    return Identity(PLAIN, None)


def _with_lent_rotary_order(own: Identity, other: Identity) -> Identity:
    """No shape shows it, so where only one side's manifest or config tells it, that holds for both."""
    if own.model is None or other.model is None or own.origin != "its shapes" or other.origin == "its shapes":
        return own
    return replace(
        own, model=replace(own.model, rope=other.model.rope, qk_norm_order=other.model.qk_norm_order)
    )


def _check_fit(source: Source, bound: Bound) -> None:
    """Keys may be missing, which is a difference. But a table that does not fit cannot put ranks together."""
    arrangement, tensors = bound.arrangement, bound.remapped.ranks[0]
    misfits = {row.key for row in arrangement.rows if tensors[row.key].shape != arrangement.stored_shape(row)}
    problems: list[Problem] = [p for p in bound.problems if not isinstance(p, str) and p[0] in misfits]
    advice = ""
    if arrangement.tp > 1 and bound.unknown:
        problems += [(key, "no rule tells how it was split") for key in bound.unknown]
        advice = f"{bound.identity.obstacle}\nCover such keys with --split, --replicate or --drop.".strip()
    if problems:
        raise RequestError(f"cannot put the tensors of {source.url} together", problems, advice)


def _operand(source: Source, layout: Layout, bound: Bound) -> Operand:
    keys = bound.remapped
    values = {
        ".".join((key, *path)): inner
        for key, (_, value) in keys.values.items()
        for path, inner in (value.unfold() if value.unfold else {(): value}).items()
    }
    compared = {origin for origin, _ in keys.values.values()}
    left_out = {key: reason for key, reason in keys.left_out.items() if key not in compared}
    return Operand(source, layout, bound.arrangement, keys.ranks, values, left_out)
