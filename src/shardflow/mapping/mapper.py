"""The remap stage, step by step."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from shardflow.errors import RequestError, refusal
from shardflow.formats import DCP
from shardflow.layouts.hf import HF
from shardflow.layouts.plain import PLAIN
from shardflow.layouts.table import Form
from shardflow.layouts.transformers import TRANSFORMERS
from shardflow.mapping.adapted_model import adapted
from shardflow.mapping.adapter_keys import take_adapters
from shardflow.mapping.averaging import averaged
from shardflow.mapping.binding import MappedSource, bind
from shardflow.mapping.config_check import check_config
from shardflow.mapping.derivation import family_of
from shardflow.mapping.family_tables import family_table
from shardflow.mapping.identify import identify, layout_of
from shardflow.mapping.identity import Identity
from shardflow.mapping.key_rules import KeptNames
from shardflow.mapping.linear_layers import modules_of
from shardflow.mapping.merging import merged
from shardflow.mapping.preparation import Prepared, prepare
from shardflow.mapping.references import kept_names, skips_the_check
from shardflow.mapping.remap import Remapped, remap_keys
from shardflow.mapping.table_use import is_a_consumers
from shardflow.models.configs import HF_FAMILIES, Config, has_other_head, has_own_code
from shardflow.models.skeleton import UnknownModelError
from shardflow.schema.recipe import Recipe
from shardflow.source.fetched import Source
from shardflow.wording import some

_Need = Literal["nothing", "built-in", "derived"]
"""The kind of table by which other tensors are matched with the source's."""
_Binder = Callable[[Source, Remapped, Recipe, _Need], MappedSource]


def map_source(source: Source, recipe: Recipe) -> MappedSource:
    return _map(source, recipe, kept_names(source, recipe), _bind_as_asked)


def map_unchecked(source: Source, recipe: Recipe, kept: KeptNames) -> MappedSource:
    """For a release that exists: what was decided then holds, whichever transformers is installed now."""
    return _map(source, recipe, kept, _bind_unchecked)


def _map(source: Source, recipe: Recipe, kept: KeptNames, binder: _Binder) -> MappedSource:
    if recipe.has_formulas and recipe.replicas == "mean":
        advice = "Merge the ranks with it first, or give --replicas first."
        raise RequestError("--replicas mean cannot be combined with computing new values", advice=advice)
    remapped, adapters = take_adapters(source, remap_keys(source.url, source.ranks, recipe, kept=kept))
    own = prepare(source, remapped, recipe)
    others = [_prepared_alike(other, source, recipe, kept) for other in source.averaged]
    if recipe.dequantize and not any(
        each.quantisation and each.quantisation.origins for each in (own, *others)
    ):
        own = replace(own, warnings=("--dequantize has no effect: no matrix is quantised",))
    own, *others = (adapted(each, adapters, recipe) for each in (own, *others))
    mapped = own.finish(binder(own.source, own.remapped, recipe, _need(own, others, recipe)))
    if (others or adapters) and (mapped.problems or mapped.fit.objections):  # the cause of any further ones
        raise refusal(
            f"cannot convert {source.url}", mapped.fit.objections, mapped.problems, [mapped.fit.advice]
        )
    mapped = merged(averaged(mapped, others, recipe), adapters)
    return replace(mapped, modules=modules_of(mapped)) if recipe.quantize else mapped


def _prepared_alike(other: Source, source: Source, recipe: Recipe, kept: KeptNames) -> Prepared:
    """One that nothing describes is taken for the source's model."""
    own = other.description
    lent = source.description if not (own.origin or own.settings_files) else own
    other = replace(other, description=replace(lent, warnings=()), stated_target=source.stated_target)
    return prepare(other, remap_keys(other.url, other.ranks, recipe, kept=kept), recipe)


def _need(own: Prepared, others: list[Prepared], recipe: Recipe) -> _Need:
    if recipe.training_state:
        layout = layout_of(own.source, own.remapped.ranks, recipe)
        return (
            "built-in"
            if any(map(is_a_consumers, (layout, own.source.stated_target or layout)))
            else "derived"
        )
    if not (recipe.adapter or others):
        return "derived" if recipe.quantize else "nothing"
    sides = [own, *others]
    layouts = [layout_of(each.source, each.remapped.ranks, recipe) for each in sides]
    if any(map(is_a_consumers, layouts)):
        return "built-in"
    shapes = [{key: tensor.shape for key, tensor in each.remapped.ranks[0].items()} for each in sides]
    are_alike = all(each == shapes[0] for each in shapes) and TRANSFORMERS not in layouts
    return "nothing" if are_alike and not (recipe.adapter or recipe.quantize) else "derived"


def _bind_unchecked(source: Source, remapped: Remapped, recipe: Recipe, need: _Need) -> MappedSource:
    return bind(source, identify(source, remapped.ranks, recipe, need == "built-in"), remapped, recipe)


def _bind_as_asked(source: Source, remapped: Remapped, recipe: Recipe, need: _Need) -> MappedSource:
    identity = identify(source, remapped.ranks, recipe, need == "built-in")
    mapped = bind_and_check(source, identity, remapped, recipe)
    target, is_cut_by_hand = source.stated_target, bool(recipe.split or recipe.replicate)
    if target is TRANSFORMERS:
        return with_family(source, mapped, remapped, recipe)
    if target is None and recipe.tp > 1 and source.description.model is None and not is_cut_by_hand:
        return _by_its_plan(with_family(source, mapped, remapped, recipe), mapped)
    if mapped.identity.model is not None or recipe.layout_option:
        return mapped
    if need == "derived" and not (is_cut_by_hand or has_own_code(source.description.config or {})):
        return with_family(source, mapped, remapped, recipe, for_ranks=False)
    if target is HF and recipe.mesh.world_size == 1 and recipe.format != DCP.name:
        return _as_saved(with_family(source, mapped, remapped, recipe, for_ranks=False), mapped)
    return mapped


def with_family(
    source: Source, mapped: MappedSource, remapped: Remapped, recipe: Recipe, for_ranks: bool = True
) -> MappedSource:
    """With a table derived from transformers, where the built-in ones have none for its keys.

    The ranks of a model with its own code remember its names, so that merging gives them back."""
    identity, config = mapped.identity, mapped.identity.description.config
    if config is None or identity.layout is not HF or identity.quantised or identity.form.tp > 1:
        return mapped
    if identity.model is not None and not has_other_head(config):
        return mapped
    is_for_other_code = for_ranks and has_own_code(config)
    try:
        family = family_of(config, remapped.ranks[0], keeps_its_names=is_for_other_code)
    except UnknownModelError as error:
        return replace(mapped, identity=replace(identity, obstacle=f"It has no table: {error}."))
    form, origin = replace(identity.form, options={}), identity.description.origin
    doubt = f"these ranks are for transformers' {family.model_class}, not for the code that the config names"
    warnings = (doubt,) if is_for_other_code else ()
    identity = Identity(HF, form, None, identity.description, origin, warnings=warnings, family=family)
    return replace(bind(source, identity, remapped, recipe), fit=mapped.fit)


def _by_its_plan(tabled: MappedSource, plain: MappedSource) -> MappedSource:
    """Without a plan, only the user's rules could split it, and the error must ask for those."""
    family = tabled.identity.family
    if family is None or not family.no_tp:
        return tabled
    return replace(plain, identity=replace(plain.identity, obstacle=f"It has no table: {family.no_tp}."))


def _as_saved(tabled: MappedSource, plain: MappedSource) -> MappedSource:
    """A source that has the saved names already needs no table, and so makes the same release as ever."""
    family, obstacle = tabled.identity.family, tabled.identity.obstacle
    if family is None:
        failed = obstacle != plain.identity.obstacle and plain.fit.record.verdict == "fits"
        warning = f"the names stay as they are, and may not be those that save_pretrained writes. {obstacle}"
        return replace(plain, warnings=[*plain.warnings, warning]) if failed else plain
    if tabled is plain:  # transformers' own ranks
        return plain
    saved = {row for row, _ in family_table(family, family.saved, Form())}
    if all(row.is_extra or row in saved for row in tabled.arrangement.rows):
        return plain
    if has_own_code(plain.identity.description.config or {}):
        warning = "the names stay as they are, because the code that the config names may need them"
        return replace(plain, warnings=[*plain.warnings, warning])
    return tabled


def bind_and_check(source: Source, identity: Identity, remapped: Remapped, recipe: Recipe) -> MappedSource:
    """Where the keys or a table disagree with the config, the config may yet be right."""
    mapped, config = bind(source, identity, remapped, recipe), identity.description.config
    if config is not None and (second := _second_reading(source, mapped, config)) is not None:
        other = check_config(source, bind(source, second, remapped, recipe), recipe)
        if other.fit.record.verdict == "fits" or "auto_map" in config:
            return other
    return check_config(source, mapped, recipe)


def _second_reading(source: Source, mapped: MappedSource, config: Config) -> Identity | None:
    identity, model, classes = mapped.identity, mapped.identity.model, config.get("architectures") or ()
    if identity.layout is PLAIN and not (source.stated_source or skips_the_check(source)):
        return replace(identity, layout=HF)  # transformers saves some types under names like Meta's
    if model is None or model.family not in HF_FAMILIES or identity.layout is not HF or not mapped.faulty:
        return None
    takes_any_head = not classes or identity.description.is_embedder
    if takes_any_head and mapped.faulty == {"lm_head.weight"} == set(mapped.absent):
        return replace(identity, model=replace(model, has_head=False))
    # A table stands for its family's language model, not for other heads, nor for a repository's own code.
    is_language_model = classes and not has_other_head(config)
    if identity.form.tp > 1 or (is_language_model and "auto_map" not in config):
        return None
    obstacle = f"The table for {model.family} does not fit it: {some(sorted(mapped.faulty), 2)}."
    return replace(identity, model=None, form=replace(identity.form, options={}), obstacle=obstacle)
