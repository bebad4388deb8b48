"""What a source's keys and shapes can be held against: a table, transformers' model, or --model's weights."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from shardflow.errors import RequestError
from shardflow.index.dtypes import DTYPES
from shardflow.index.entries import Rank
from shardflow.layouts.hf import HF
from shardflow.layouts.layout import DetectionHints
from shardflow.layouts.plain import PLAIN
from shardflow.layouts.table import Form
from shardflow.layouts.transformers import TRANSFORMERS
from shardflow.mapping.key_rules import KeptNames
from shardflow.mapping.keymap import Arrangement, Weight
from shardflow.mapping.remap import remap_keys
from shardflow.mapping.tabulation import table
from shardflow.mapping.yielding import named_by_rules
from shardflow.models.configs import HF_FAMILIES, Config, task_head
from shardflow.models.family import names_of
from shardflow.models.model import Model
from shardflow.models.skeleton import Skeleton, UnknownModelError
from shardflow.schema.recipe import Recipe
from shardflow.source.fetch import read_source
from shardflow.source.fetched import Source
from shardflow.source.sidecars import Description
from shardflow.storage.locate import locate, options_for

_HEAD = "lm_head.weight"


def from_transformers(config: Config) -> Iterator[Skeleton]:
    from shardflow.models.transformers_models import skeletons

    return skeletons(config)


def float32_plan(config: Config) -> Callable[[str, str], bool]:
    """As `Fit.needs_float32`. It holds whether or not the weights fit, and is worked out only for a cast."""

    @functools.cache
    def models() -> list[Skeleton]:
        try:
            return list(from_transformers(config))
        except UnknownModelError:
            return []

    return lambda key, dtype: any(model.needs_float32(model.own_name(key), dtype) for model in models())


def from_table(model: Model, config: Config, rank: Rank) -> Skeleton:
    """The `hf` table as a skeleton, in the form of experts that the rank has."""
    form = Form(options=HF.variants.detect(DetectionHints(rank, "", 1, False, model.family), model))
    entries = list(table(HF, model, form))
    weights = {part: Weight(axes, DTYPES["float32"]) for _, parts in entries for part, axes in parts.items()}
    whole = Arrangement(HF, form, (), weights)
    shapes = {row.key: whole.stored_shape(row) for row, _ in entries} | task_head(config, model)
    embedding, head = (row.key for row, _ in entries if row.parts in (("embedding",), ("head",)))
    needs_head = model.has_head and bool(config.get("architectures"))
    return Skeleton(
        f"the {model.family} model",
        shapes,
        ties=[{embedding, head}] if model.tied else [],
        may_lack=lambda key: key == head and not needs_head,
        passes_over=lambda key: key.endswith("rotary_emb.inv_freq"),
        own_name=lambda key: prefixed if (prefixed := HF.table.prefix + key) in shapes else key,
    )


def skeleton_for(description: Description, rank: Rank) -> Skeleton | None:
    """The model that the config describes, if anything can tell it."""
    config, model = description.config, description.model
    if config is None:
        return None
    if model and model.family in HF_FAMILIES:
        return from_table(model, config, rank)
    with contextlib.suppress(UnknownModelError):
        return closest_class(config, rank)
    return None


def closest_class(config: Config, rank: Rank) -> Skeleton:
    """Of transformers' classes for the config, the one with most of these keys. Raises UnknownModelError."""
    return max(from_transformers(config), key=lambda each: sum(map(each.has, rank)))


def from_stated_weights(source: Source, recipe: Recipe) -> Skeleton | None:
    """Where --model is a folder with one rank of weights, other than the source's own."""
    if not recipe.model:
        return None
    folder, name = locate(recipe.model, options_for(recipe.model, recipe.source, recipe.source_option))
    plain = Recipe(source=recipe.model, source_layout=PLAIN.name)
    with contextlib.closing(folder), contextlib.suppress(RequestError):
        base = None if name else read_source(folder, None, plain)
        if base is None or len(base.ranks) > 1 or base.files[0].address in source.addresses:
            return None
        (rank,) = remap_keys(base.url, base.ranks, plain.model_copy(update={"default_remap": False})).ranks
        is_tied = (source.description.config or {}).get("tie_word_embeddings")
        return Skeleton(
            f"the weights in {folder.url}",
            {key: tensor.shape for key, tensor in rank.items()},
            may_lack=lambda key: (
                key.endswith((".inv_freq", ".position_ids")) or bool(is_tied and key == _HEAD)
            ),
        )
    return None


def skips_the_check(source: Source) -> bool:
    return (source.stated_target or source.stated_source) is PLAIN


def kept_names(source: Source, recipe: Recipe) -> KeptNames:
    """The default remap leaves what the user's rules deal with, and what the model calls its own."""
    config, segments = source.description.config, named_by_rules(source, recipe)
    if source.manifest and source.manifest.family and source.manifest.layout == TRANSFORMERS.name:
        live = {name for key in source.manifest.family.live for name in names_of(key)}
        return KeptNames(segments, live.__contains__)
    if config is None or source.description.model is not None or skips_the_check(source):
        return KeptNames(segments)  # no table has a key that the default remap would change

    @functools.cache
    def models() -> list[Skeleton]:
        try:
            return list(from_transformers(config))
        except UnknownModelError:
            return list(filter(None, [from_stated_weights(source, recipe)]))

    prefix = f"{recipe.select.removesuffix('.')}." if recipe.select else ""
    return KeptNames(segments, lambda key: any(model.has(key.removeprefix(prefix)) for model in models()))
