"""Two checkpoints brought to one naming: containers, legacy keys, the user's rules, ranks and layouts."""

import contextlib
import itertools
from collections import Counter
from dataclasses import dataclass, replace

from shardflow.errors import RequestError
from shardflow.index.chunks import Chunked
from shardflow.index.entries import Index, Rank, Value, unfolded
from shardflow.index.key_names import container_of, current_name, is_extra_state
from shardflow.index.stored import Stored
from shardflow.layouts import NAMINGS
from shardflow.layouts.hf import HF
from shardflow.layouts.layout import Layout
from shardflow.layouts.plain import PLAIN
from shardflow.mapping.binding import MappedSource, bind
from shardflow.mapping.identify import identify, plain_form
from shardflow.mapping.identity import Identity
from shardflow.mapping.key_rules import Unwrapping, selects
from shardflow.mapping.keymap import Arrangement
from shardflow.mapping.loose_keys import advice_on_rules
from shardflow.mapping.remap import Remapped, remap_keys
from shardflow.mapping.tabulation import table
from shardflow.operations.comparing.families import tied_keys, untied, with_families
from shardflow.operations.comparing.quantised import by_value
from shardflow.schema.recipe import Recipe
from shardflow.source.fetched import Source
from shardflow.source.sidecars import Description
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
    tied_names: list[str]
    """A tied embedding stands for all of these, whichever it was saved under."""
    ties: dict[str, str]
    """In a derived table: the tensor that stands for a name, if only the other side has that."""


def align(sources: list[Source], recipe: Recipe, has_tolerance: bool) -> tuple[list[Operand], bool]:
    """Both sides, and whether their tensors are matched through their layouts' tables instead of by key."""
    prepared = by_value(sources, _remap_both(sources, recipe), has_tolerance)
    sources, remapped = [each.source for each in prepared], [each.remapped for each in prepared]
    own = [_identity(source, keys, recipe) for source, keys in zip(sources, remapped, strict=True)]
    identities = [_settled(*side, recipe) for side in zip(sources, remapped, own, reversed(own), strict=True)]
    identities = _by_any_table(sources, remapped, identities, recipe)
    by_table = all(identity.model for identity in identities) and _differ_in_form(*identities)
    if by_table:
        identities = list(map(_with_lent_rotary_order, identities, reversed(identities)))
    elif tabled := with_families([s.url for s in sources], identities, [keys.ranks[0] for keys in remapped]):
        identities, by_table = tabled, True
    with_state = recipe.model_copy(update={"default_remap": False})
    sides = [bind(*side, with_state) for side in zip(sources, identities, remapped, strict=True)]
    with_head = any(mapped.arrangement.has_head for mapped in sides)
    operands = []
    for source, mapped, side in zip(sources, sides, prepared, strict=True):
        layout, tied = mapped.identity.layout, _tied_names(mapped, by_table) if with_head else []
        if by_table or mapped.arrangement.tp > 1:
            _check_fit(source, mapped)
        else:  # one rank is compared as it lies, whatever its config expects
            plain = Identity(PLAIN, mapped.identity.form)
            mapped = bind(source, plain, mapped.remapped, Recipe(source=recipe.source))
        ties = tied_keys(mapped.identity.family) if mapped.identity.family else {}
        mapped = side.finish(untied(mapped, ties) if ties else mapped)
        operands.append(_operand(source, layout, mapped, tied, ties))
    return operands, by_table


def _by_any_table(
    sources: list[Source], remapped: list[Remapped], usual: list[Identity], recipe: Recipe
) -> list[Identity]:
    """Between two layouts only a table can match the tensors, also one that a copy would do without."""
    if all(each.model for each in usual) or any(each.family for each in usual):
        return usual
    with contextlib.suppress(RequestError):
        tabled = [
            own if own.model else identify(source, keys.ranks, recipe, by_any_table=True)
            for source, keys, own in zip(sources, remapped, usual, strict=True)
        ]
        is_cut_by_hand = any(each.layout is HF and each.form.tp > 1 for each in tabled)
        is_needed = tabled[0].layout is not tabled[1].layout or any(each.model for each in usual)
        if is_needed and not is_cut_by_hand and all(each.model for each in tabled):
            return tabled
    return usual


def _differ_in_form(first: Identity, second: Identity) -> bool:
    """Whether the same key could stand for something else on the other side, even with the ranks merged."""
    if first.layout is not second.layout or first.form.options != second.form.options:
        return True
    rows = [row for row, _ in table(first.layout, first.model, first.form)]
    merging = first.form.tp > 1 or second.form.tp > 1
    return any(row.groups or row.repeats or (row.stack and merging) for row in rows)


def _tied_names(mapped: MappedSource, by_table: bool) -> list[str]:
    identity = mapped.identity
    if identity.model is None or not identity.model.tied:
        return []
    if by_table:
        return ["embedding", "head"]
    rows = (row for row, _ in table(identity.layout, identity.model, identity.form))
    return [row.key for row in rows if row.parts == ("embedding",) and row.key not in mapped.remapped.dropped]


def _remap_both(sources: list[Source], recipe: Recipe) -> list[Remapped]:
    """A rule need match on one side only. A side that lacks the subtree of --select is taken for the result
    of selecting and renaming, as an export would be."""
    ranks = [[_opened(source.url, index) for index in source.ranks] for source in sources]
    indexes = [each[0] for each in ranks]
    unwrappings = _unwrappings(indexes, recipe)
    if all(_is_in_envelopes(source, recipe) for source in sources):
        unwrappings = [Unwrapping(container_of(index)) for index in indexes]
    elif all(len(each) == 1 for each in ranks):
        unwrappings = _with_extra_state(indexes, unwrappings)
    selected = [
        not recipe.select or selects(recipe, *side) for side in zip(indexes, unwrappings, strict=True)
    ]
    if not any(selected):
        raise RequestError("the request is not valid", [f"--select {recipe.select} matches no key"])
    exported = recipe.model_copy(update={"select": None, "rename": ()})
    remapped = [
        remap_keys(source.url, each, recipe if has else exported, unwrapping)
        for source, each, unwrapping, has in zip(sources, ranks, unwrappings, selected, strict=True)
    ]
    first, second = (keys.unused_rules for keys in remapped)
    unused = [rule for rule in first if rule in second]
    if not all(selected):
        unused += [rule for rule in (*first, *second) if rule.option == "rename"]
    if unused:
        raise RequestError("the request is not valid", map(str, unused))
    return [replace(keys, unused_rules=()) for keys in remapped]


def _is_in_envelopes(source: Source, recipe: Recipe) -> bool:
    """A trainer's rank files can be put together only as their layout's weights, without the state."""
    name = "/".join(source.files[0].name.split("/")[-2:])
    is_a_trainers = any(naming.envelope and naming.match(name) for naming in NAMINGS)
    needs_a_table = source.manifest or max(len(source.ranks), source.pp, source.ep) > 1
    return bool(is_a_trainers and needs_a_table and not (recipe.select or recipe.split or recipe.replicate))


def _opened(url: str, index: Index) -> Index:
    entries = list(unfolded(index))
    if twice := [key for key, number in Counter(".".join(path) for path, _ in entries).items() if number > 1]:
        raise RequestError(f"{url} has several entries of one name", [(key, "") for key in twice])
    return dict(entries)


def _with_extra_state(indexes: list[Index], unwrappings: list[Unwrapping]) -> list[Unwrapping]:
    """Extra state is compared where both sides have a tensor of it. Most exports have none."""
    first, second = (
        {
            current_name(unwrapping.key(path)[0])
            for path, entry in index.items()
            if is_extra_state(".".join(path)) and isinstance(entry, Stored | Chunked)
        }
        for index, unwrapping in zip(indexes, unwrappings, strict=True)
    )
    return [replace(unwrapping, extra_state=frozenset(first & second)) for unwrapping in unwrappings]


def _unwrappings(indexes: list[Index], recipe: Recipe) -> list[Unwrapping]:
    """A container is opened where the other side has no such one, unless fewer keys would then match."""
    closed, containers = Unwrapping(keeps_state=True), [container_of(index) for index in indexes]
    choices = []
    for index, container, other, others in zip(
        indexes, containers, indexes[::-1], containers[::-1], strict=True
    ):
        if not container or container == others or (recipe.select and selects(recipe, index, closed)):
            choices.append([closed])
        else:
            beside = frozenset(path[0].partition(".")[0] for path in other) - {container[0]}
            choices.append([Unwrapping(container, True, None if others else beside), closed])

    def shared(pair: tuple[Unwrapping, ...]) -> int:
        first, second = (
            {unwrapping.key(path)[0] for path, entry in index.items() if not isinstance(entry, Value)}
            for unwrapping, index in zip(pair, indexes, strict=True)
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
    return Identity(PLAIN, plain_form(source, keys.ranks))


def _with_lent_rotary_order(own: Identity, other: Identity) -> Identity:
    """No shape shows it, so where only one side's manifest or config tells it, that holds for both."""
    if own.model is None or other.model is None or not own.is_measured or other.is_measured:
        return own
    return replace(
        own, model=replace(own.model, rope=other.model.rope, qk_norm_order=other.model.qk_norm_order)
    )


def _check_fit(source: Source, mapped: MappedSource) -> None:
    """Keys may be missing, which is a difference. But a table that does not fit cannot put ranks together."""
    arrangement, misfits = mapped.arrangement, mapped.faulty.difference(mapped.absent)
    problems: list[Problem] = [p for p in mapped.problems if not isinstance(p, str) and p[0] in misfits]
    advice = ""
    if arrangement.tp > 1 and mapped.unknown:
        problems += [(key, "no rule tells how it was split") for key in mapped.unknown]
        advice = f"{mapped.identity.obstacle}\n{advice_on_rules(mapped.unknown)}".strip()
    if problems:
        raise RequestError(f"cannot put the tensors of {source.url} together", problems, advice)


def _operand(
    source: Source, layout: Layout, mapped: MappedSource, tied_names: list[str], ties: dict[str, str]
) -> Operand:
    keys = mapped.remapped
    values = {key: value for key, (_, value) in keys.values.items()}
    compared = {origin for origin, _ in keys.values.values()}
    left_out = {key: str(omission) for key, omission in keys.left_out.items() if key not in compared}
    left_out |= dict.fromkeys(source.unread, "training state in files of its own; compare those by name")
    return Operand(source, layout, mapped.arrangement, keys.ranks, values, left_out, tied_names, ties)
