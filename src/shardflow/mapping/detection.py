"""Which layout a source is in."""

from shardflow.errors import RequestError
from shardflow.layouts import LAYOUTS
from shardflow.layouts.hf import HF
from shardflow.layouts.layout import DetectionHints, Layout
from shardflow.layouts.plain import PLAIN, declared_layout
from shardflow.layouts.transformers import TRANSFORMERS
from shardflow.schema.recipe import Recipe
from shardflow.source.fetched import Source


def detect_layout(source: Source, hints: DetectionHints, recipe: Recipe) -> Layout:
    """By the user's word, then by a manifest's, then by its keys and files, then by its config."""
    manifest, target = source.manifest, source.stated_target
    if source.stated_source:
        return source.stated_source
    if (
        target and target.declaration and not target.table.has_file and hints.tp == 1
    ):  # whole tensors can be cut by any rules
        return target
    if target and target.own_rules:
        return target
    if manifest and manifest.declaration:
        return declared_layout(manifest.declaration, source.description.config is not None)
    if target is PLAIN and hints.tp == 1:
        return PLAIN
    if manifest and manifest.layout == TRANSFORMERS.name:
        return TRANSFORMERS
    if manifest and manifest.model and manifest.layout in LAYOUTS and not (recipe.select or recipe.rename):
        return LAYOUTS[manifest.layout]
    if by_rules := _by_own_rules(source, hints, recipe):
        return by_rules
    telling = [layout for layout in LAYOUTS.values() if layout.detection.recognises(hints)]
    if len(telling) > 1:
        raise RequestError(f"{source.url} mixes keys of {' and '.join(layout.name for layout in telling)}")
    return telling[0] if telling else by_description(source)


def _by_own_rules(source: Source, hints: DetectionHints, recipe: Recipe) -> Layout | None:
    """Such a model is `plain` to a request that only copies it, or cuts it by the user's own rules."""
    needs_rules = max(hints.tp, recipe.tp) > 1 and not (
        recipe.split or recipe.replicate or source.stated_target
    )
    for layout in LAYOUTS.values():
        is_wanted = (
            needs_rules
            or any(option in layout.variants.choices for option in recipe.layout_option)
            or (source.manifest and source.manifest.layout == layout.name)
        )
        if layout.own_rules and is_wanted and layout.own_rules.ranks(hints.rank):
            return layout
    return None


def by_description(source: Source) -> Layout:
    description = source.description
    if description.config is not None:
        return HF
    family = description.model.family if description.model else None
    return next((layout for layout in LAYOUTS.values() if layout.holds(family)), PLAIN)
