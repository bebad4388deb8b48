"""Whether the weights are the model that their config describes. Only headers are read."""

import itertools
from dataclasses import replace

from shardflow.errors import Objection
from shardflow.index.key_names import is_quantised_part
from shardflow.layouts.hf import HF
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.fit import Fit, not_checked
from shardflow.mapping.misfits import Trial, judge
from shardflow.mapping.references import (
    float32_plan,
    from_stated_weights,
    from_table,
    from_transformers,
    skips_the_check,
)
from shardflow.mapping.weight_signs import empty_weights, false_quantisation, missing_scales
from shardflow.models.configs import HF_FAMILIES, Config, task_head
from shardflow.models.model import Model
from shardflow.models.skeleton import UnknownModelError
from shardflow.schema.manifest import ConfigCheck
from shardflow.schema.recipe import Recipe
from shardflow.source.fetched import Source
from shardflow.source.sidecars import CONFIG
from shardflow.storage.checksum import checksum_text, crc32
from shardflow.wording import count, some


def check_config(source: Source, mapped: MappedSource, recipe: Recipe) -> MappedSource:
    """Adds the `fit`."""
    rank, description = mapped.remapped.ranks[0], mapped.identity.description
    objections = empty_weights(source.ranks[0], rank)
    if skips_the_check(source):
        fit = not_checked("the plain layout was asked for")
    elif (
        objections := objections or false_quantisation(description, rank) or missing_scales(description, rank)
    ):
        fit = Fit(ConfigCheck(verdict="does not fit", detail=objections[0].summary))
    elif mapped.identity.model is not None:
        fit = _by_table(source, mapped, mapped.identity.model, recipe)
    elif recorded := _as_when_published(source, mapped):
        fit = Fit(recorded)
    else:
        fit = _by_skeleton(source, mapped, recipe)
    if description.config is not None and description.config["model_type"] not in HF_FAMILIES:
        fit = replace(fit, needs_float32=float32_plan(description.config))
    return replace(mapped, fit=replace(fit, objections=(*objections, *fit.objections)))


def _as_when_published(source: Source, mapped: MappedSource) -> ConfigCheck | None:
    """Ranks that fit their manifest's table, beside the config that it was derived from, still fit that."""
    manifest, config = source.manifest, mapped.identity.description.sidecars.get(CONFIG)
    if not (manifest and config and mapped.identity.family) or mapped.faulty or mapped.absent:
        return None
    published = {file.checksum for file in manifest.files if file.name == CONFIG}
    return manifest.config_check if checksum_text(crc32(config.data)) in published else None


def _by_table(source: Source, mapped: MappedSource, model: Model, recipe: Recipe) -> Fit:
    """Binding has compared every row already, and made a problem of each fault."""
    identity, rank = mapped.identity, mapped.remapped.ranks[0]
    if identity.description.model is None:
        return not_checked(f"there is none, so the model was told by {identity.origin}")
    config = identity.description.config if identity.layout is HF else None
    is_headless = not (model.has_head or model.tied or mapped.arrangement.has_head)
    name = f"the {model.family} model" + " without an output head" * is_headless
    if faults := {*mapped.faulty, *mapped.absent}:
        detail = f"{count(len(faults), 'tensor')} missing or of another shape, against {name}"
        trial = Trial.best_of([from_table(model, config, rank)], mapped) if config else None
        advice = trial.mending_advice(recipe) if trial else ""
        return Fit(ConfigCheck(verdict="does not fit", detail=detail), advice=advice)
    if config and "auto_map" not in config and (head := task_head(config, model)):
        skeleton = replace(
            from_table(model, config, rank), shapes=head, ties=(), passes_over=lambda key: True
        )
        if identity.form.tp > 1:  # the user's rules may have split it
            skeleton = replace(
                skeleton, shapes={key: rank[key].shape if key in rank else head[key] for key in head}
            )
        return judge(source, Trial.best_of([skeleton], mapped), recipe)
    return Fit(ConfigCheck(verdict="fits", detail=f"keys and shapes of {name}"))


def _by_skeleton(source: Source, mapped: MappedSource, recipe: Recipe) -> Fit:
    identity, config = mapped.identity, mapped.identity.description.config
    if config is None:
        return not_checked("it has no config.json of transformers")
    if identity.layout.table.derived is None and identity.layout.declaration is None:
        return not_checked(
            f"its keys are not transformers', and no table tells them in {identity.layout.name}"
        )
    if mapped.arrangement.tp > 1 and (mapped.unknown or identity.quantised):
        return not_checked("its ranks cannot be put together")
    try:
        trial = _trial(mapped, config)
    except UnknownModelError as error:
        if (base := from_stated_weights(source, recipe)) is None:
            return not_checked(str(error))
        return judge(source, Trial.best_of([base], mapped), recipe)
    if trial.misfit.faulty and "auto_map" in config:
        reason = (
            f"its config names code of its own, and against {trial.skeleton.name} it has {trial.counts()}"
        )
        return not_checked(
            reason, f"not checked against a config: {reason}. {trial.mending_advice(recipe)}".strip()
        )
    return _with_unstated_quantisation(judge(source, trial, recipe), trial, recipe)


def _trial(mapped: MappedSource, config: Config) -> Trial:
    """A family's table is asked first, which saves importing transformers wherever it fits."""
    model = mapped.identity.description.model
    if model is None and mapped.identity.description.is_embedder:
        any_head = from_transformers({**config, "architectures": None})
        return Trial.best_of(itertools.chain(from_transformers(config), any_head), mapped)
    if model is None:
        return Trial.best_of(from_transformers(config), mapped)
    own = from_table(model, config, mapped.remapped.ranks[0])
    trial = Trial.best_of([own], mapped)
    if not trial.misfit.faulty or "auto_map" in config:
        return trial
    try:
        return Trial.best_of(itertools.chain([own], from_transformers(config)), mapped)
    except UnknownModelError:
        return trial


def _with_unstated_quantisation(fit: Fit, trial: Trial, recipe: Recipe) -> Fit:
    """Some quantisers keep their settings in a file of their own. A config from elsewhere has lost them."""
    description, rank = trial.mapped.identity.description, trial.mapped.remapped.ranks[0]
    scales = [key for key in rank if is_quantised_part(key) and not trial.skeleton.has(key)]
    is_stated = (description.config or {}).get(
        "quantization_config"
    ) or "quantize_config.json" in description.sidecars
    if is_stated or not scales or trial.misfit.faulty:
        return fit
    summary = (
        f"the weights are quantised ({some(scales, 2)}), but {description.origin} has no quantization_config"
    )
    fit = replace(fit, record=ConfigCheck(verdict="does not fit", detail=summary))
    if recipe.model:
        return replace(
            fit, objections=(Objection(summary, advice="Give the quantised model's config with --model."),)
        )
    return replace(fit, warnings=(*fit.warnings, f"{summary}, so from_pretrained will not load them rightly"))
