"""The remap stage, step by step."""

from dataclasses import replace

from shardflow.formats import DCP
from shardflow.layouts.hf import HF
from shardflow.layouts.plain import PLAIN
from shardflow.layouts.table import Form
from shardflow.layouts.transformers import TRANSFORMERS
from shardflow.mapping.binding import MappedSource, bind
from shardflow.mapping.config_check import check_config
from shardflow.mapping.derivation import family_of
from shardflow.mapping.family_tables import family_table
from shardflow.mapping.identify import identify
from shardflow.mapping.identity import Identity
from shardflow.mapping.key_rules import KeptNames
from shardflow.mapping.references import kept_names, skips_the_check
from shardflow.mapping.remap import Remapped, remap_keys
from shardflow.models.configs import HF_FAMILIES, Config, has_other_head, has_own_code
from shardflow.models.skeleton import UnknownModelError
from shardflow.schema.recipe import Recipe
from shardflow.source.fetch import Source
from shardflow.wording import some


def map_source(source: Source, recipe: Recipe) -> MappedSource:
    remapped = remap_keys(source.url, source.ranks, recipe, kept=kept_names(source, recipe))
    mapped = bind_and_check(source, identify(source, remapped.ranks, recipe), remapped, recipe)
    target, is_cut_by_hand = source.stated_target, bool(recipe.split or recipe.replicate)
    if target is TRANSFORMERS:
        return with_family(source, mapped, remapped, recipe)
    if target is None and recipe.tp > 1 and source.description.model is None and not is_cut_by_hand:
        return _by_its_plan(with_family(source, mapped, remapped, recipe), mapped)
    is_one_file = recipe.mesh.world_size == 1 and recipe.format != DCP.name
    if target is HF and is_one_file and mapped.identity.model is None and not recipe.layout_option:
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


def map_unchecked(source: Source, recipe: Recipe, kept: KeptNames) -> MappedSource:
    """For a release that exists: what was decided then holds, whichever transformers is installed now."""
    remapped = remap_keys(source.url, source.ranks, recipe, kept=kept)
    return bind(source, identify(source, remapped.ranks, recipe), remapped, recipe)
