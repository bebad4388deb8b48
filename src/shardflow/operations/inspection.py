"""Describing a checkpoint from its headers, as far as it can be described."""

import contextlib
import math
from dataclasses import replace

from shardflow.errors import RequestError, refusal, storage_errors
from shardflow.layouts import LAYOUTS
from shardflow.layouts.hf import HF
from shardflow.layouts.layout import Layout
from shardflow.layouts.plain import PLAIN
from shardflow.layouts.transformers import TRANSFORMERS
from shardflow.mapping.binding import MappedSource, bind
from shardflow.mapping.identify import identify, plain_form
from shardflow.mapping.identity import Identity
from shardflow.mapping.keymap import Arrangement
from shardflow.mapping.mapper import bind_and_check, with_family
from shardflow.mapping.preparation import Prepared, unpacked
from shardflow.mapping.references import kept_names
from shardflow.mapping.remap import Remapped, remap_keys
from shardflow.mapping.table_use import is_a_consumers
from shardflow.mapping.unpacking import sign_of_quantisation
from shardflow.planning.accounting import left_out_records
from shardflow.planning.targeting import legal_tp, resolve_target
from shardflow.schema.recipe import Recipe
from shardflow.schema.results import Inspection, TensorRecord
from shardflow.source.fetch import locate_source, read_source
from shardflow.source.fetched import Source
from shardflow.source.record import source_record
from shardflow.tokenizer.description import describe_tokenizer, is_tokenizer_folder
from shardflow.wording import Problem, collapse, some


def inspect_source(recipe: Recipe, clip: object = None) -> Inspection:
    with storage_errors():
        folder, name = locate_source(recipe)
        with contextlib.closing(folder):
            if name is None and is_tokenizer_folder(folder):
                return describe_tokenizer(folder, clip)
            if clip is not None:
                raise RequestError("--clip is for a tokenizer's folder")
            return _inspect(read_source(folder, name, recipe), recipe)


def _inspect(source: Source, recipe: Recipe) -> Inspection:
    """While its files are open: a DCP's settings are read only when they are asked for."""
    remapped = remap_keys(source.url, source.ranks, recipe, kept=kept_names(source, recipe))
    if sign_of_quantisation(source.description, remapped.ranks[0]):
        return _quantised(source, remapped, recipe)
    return _described(Prepared(source, remapped), recipe)


def _quantised(source: Source, remapped: Remapped, recipe: Recipe) -> Inspection:
    """Its tensors as they are stored. What can be made of them follows from its scheme, if that is known."""
    stored = _described(Prepared(source, remapped), recipe)
    try:
        prepared = unpacked(source, remapped, is_kept=True)
    except RequestError as error:
        reason = "; ".join(collapse(error.problems)[:3])
        warning = f"it can only be copied: {error.headline}{f' ({reason})' if reason else ''}"
        return stored.model_copy(update={"warnings": (*stored.warnings, warning)})
    plain, quantisation = _described(prepared, recipe), prepared.quantisation
    schemes = quantisation.schemes if quantisation else ()
    if plain.problems or not plain.legal_tp:  # a copy may still be made
        reasons = (f"it can only be copied: {problem}" for problem in plain.problems if not stored.problems)
        return stored.model_copy(update={"schemes": schemes, "warnings": (*stored.warnings, *reasons)})
    own = {"tensors": stored.tensors, "sidecars": stored.sidecars, "layouts": stored.layouts | plain.layouts}
    return plain.model_copy(update={"schemes": schemes, **own})


def _described(prepared: Prepared, recipe: Recipe) -> Inspection:
    source, remapped = prepared.source, prepared.remapped
    problems: list[Problem] = []
    try:
        identity = _identity(source, remapped, recipe)
    except RequestError as error:
        identity = Identity(PLAIN, plain_form(source, remapped.ranks))
        problems += [error.headline, *error.problems, *error.advice.splitlines()]
    mapped = bind_and_check(source, identity, remapped, recipe)
    identity, fit = mapped.identity, mapped.fit
    arrangement, tensors = mapped.arrangement, mapped.remapped.ranks[0]
    objected = refusal("", fit.objections, mapped.problems, [fit.advice])
    problems += [*objected.problems, *objected.advice.splitlines()]
    warnings = [*source.warnings, *source.resume_warnings, *remapped.warnings(), *mapped.warnings]
    warnings += fit.warnings
    tabled = mapped if problems or identity.model else with_family(source, mapped, remapped, recipe)
    planned = {} if problems or tabled is mapped else _reachable(prepared, tabled, recipe, [TRANSFORMERS])
    sizes = planned.get(TRANSFORMERS.name, (1,)) if source.description.model is None else (1,)
    if mapped.unknown and not problems and sizes == (1,):
        obstacle = tabled.identity.obstacle
        if family := tabled.identity.family:
            obstacle = f"It has no table: {family.no_tp}." if family.no_tp else ""
        note = f"no rule tells how to split {some(tabled.unknown or mapped.unknown, 2)}. {obstacle}".strip()
        (problems if arrangement.tp > 1 else warnings).append(note)
    layouts = {} if problems else _reachable(prepared, mapped, recipe, _with_tables(mapped)) | planned
    layouts |= {} if problems or identity.model else _consumers(prepared, recipe)
    own_sizes = (
        layouts.get(identity.layout.name, (1,)) if prepared.quantisation else _sizes(mapped, arrangement)
    )
    return Inspection(
        source=source_record(source, identity.layout),
        name=source.name,
        model=identity.model,
        parameters=sum(math.prod(weight.shape) for weight in arrangement.weights.values()),
        tensors=tuple(
            TensorRecord(
                key=row.key,
                dtype=str(tensors[row.key].dtype),
                shape=tensors[row.key].shape,
                split=row.stored_split,
            )
            for row in arrangement.rows
        ),
        left_out=left_out_records(mapped.remapped),
        legal_tp=() if problems else max(own_sizes, sizes, key=len),
        layouts=layouts,
        sidecars=tuple(source.description.sidecars),
        problems=tuple(collapse(problems)),
        warnings=tuple(warnings),
        config_check=fit.record,
    )


def _identity(source: Source, remapped: Remapped, recipe: Recipe) -> Identity:
    """A consumer's files are told by their table. transformers' own are checked by transformers."""
    usual = identify(source, remapped.ranks, recipe)
    if usual.model or usual.layout is HF or recipe.split or recipe.replicate:
        return usual
    tabled = identify(source, remapped.ranks, recipe, by_any_table=True)
    return tabled if tabled.model else usual


def _consumers(prepared: Prepared, recipe: Recipe) -> dict[str, tuple[int, ...]]:
    """The layouts whose table or rules are laid over a source only when one of them is named."""
    source, remapped = prepared.source, prepared.remapped
    family = (source.description.config or {}).get("model_type")
    named = [each for each in LAYOUTS.values() if is_a_consumers(each) and each.holds(family)]
    named += [each for each in LAYOUTS.values() if each.own_rules and each.own_rules.ranks(remapped.ranks[0])]
    if not named:
        return {}
    asked = replace(source, stated_target=named[0])
    try:
        mapped = bind(asked, identify(asked, remapped.ranks, recipe), remapped, recipe)
    except RequestError:
        return {}
    return _reachable(prepared, mapped, recipe, named)


def _with_tables(mapped: MappedSource) -> list[Layout]:
    """Its own layout first."""
    own, model, family = mapped.arrangement.layout, mapped.identity.model, mapped.identity.family
    others = (layout for layout in LAYOUTS.values() if layout is not own)
    return [
        own,
        *(x for x in others if (model and x.holds(model.family)) or (family and x.table.derived)),
    ]


def _reachable(
    prepared: Prepared, mapped: MappedSource, recipe: Recipe, candidates: list[Layout]
) -> dict[str, tuple[int, ...]]:
    source, mapped = prepared.source, prepared.finish(mapped)
    own, layouts = mapped.arrangement.layout, {}
    request = recipe.model_copy(update={"tp": mapped.arrangement.tp if mapped.identity.quantised else 1})
    for layout in candidates:
        with contextlib.suppress(RequestError):
            asked = replace(source, stated_target=None if layout is own else layout)
            target = resolve_target(asked, mapped, request, "inspect")
            layouts[layout.name] = _sizes(mapped, target.keymap.target)
    return layouts


def _sizes(mapped: MappedSource, arrangement: Arrangement) -> tuple[int, ...]:
    if mapped.identity.quantised:
        return (mapped.arrangement.tp,)
    ruled = set(mapped.unknown).isdisjoint(row.key for row in arrangement.rows)
    return tuple(legal_tp(arrangement)) if ruled else (1,)
