"""Options that are valid, but would do nothing to this source. None of them passes in silence."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from shardflow.layouts.layout import Layout
from shardflow.layouts.table import Form
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.keymap import Arrangement
from shardflow.mapping.tabulation import constants, table
from shardflow.models.model import Model
from shardflow.schema.recipe import Recipe


def impossible_options(mapped: MappedSource, layout: Layout, recipe: Recipe) -> list[str]:
    """Without a table the tensors stay as they are, and here their keys show another variant."""
    if mapped.identity.model is not None or not recipe.layout_option:
        return []
    if family := mapped.identity.family:
        return [f"--layout-option cannot be used: {family.model_class} has only one form in {layout.name}"]
    shown = layout.variants.shown_by(mapped.remapped.origins)
    return [
        f"--layout-option {name}={value} cannot be done: the source has {name}={shown[name]}, "
        f"and only a table could change that. {mapped.identity.obstacle}".strip()
        for name, value in recipe.layout_option.items()
        if shown.get(name, value) != value
    ]


def idle_option_warnings(mapped: MappedSource, after: Arrangement, recipe: Recipe) -> Iterator[str]:
    model, variants = mapped.identity.model, after.layout.variants
    for name, value in recipe.layout_option.items():
        if name in variants.without_table:
            continue
        idle = f"--layout-option {name}={value} has no effect"
        if model is None and name not in variants.shown_by(mapped.remapped.origins):
            yield f"{idle}: without a table, the tensors stay as they are. {mapped.identity.obstacle}".strip()
        elif model is not None and not _matters(name, after.layout, model, after.form):
            yield f"{idle}: this model has nothing that it changes"


def _matters(option: str, layout: Layout, model: Model, form: Form) -> bool:
    """Whether any two of its choices give the model different tables."""

    def outcome(choice: str) -> Iterator[object]:
        chosen = replace(form, options={**form.options, option: choice})
        yield layout.variants.configure(model, chosen.options)
        yield from table(layout, model, chosen)
        yield constants(layout, model, chosen)

    pairs = itertools.pairwise(layout.variants.choices[option])
    return any(a != b for pair in pairs for a, b in itertools.zip_longest(*map(outcome, pair)))
