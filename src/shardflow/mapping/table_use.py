"""Whether a request is served by a built-in table, where it could also do without one.

Most tables are younger than the releases of their families. So a request that only copies keys, or cuts
them by the user's own rules, is still done that way, and makes the release that it always made.
"""

from shardflow.layouts.hf import HF
from shardflow.layouts.layout import Layout
from shardflow.layouts.plain import PLAIN
from shardflow.layouts.table import Form
from shardflow.layouts.transformers import TRANSFORMERS
from shardflow.models.configs import HF_FAMILIES
from shardflow.schema.recipe import Recipe
from shardflow.source.fetched import Source

_DENSE = ("llama", "mistral", "qwen2", "qwen3")
_ALWAYS = {"megatron": _DENSE, "torchtitan": _DENSE}
"""Elsewhere all of `HF_FAMILIES` are. This is frozen."""


def always_applies(layout: Layout, family: str) -> bool:
    return family == "cosmos" or family in _ALWAYS.get(layout.name, HF_FAMILIES)


def is_a_consumers(layout: Layout) -> bool:
    return layout.table.has_file and layout not in (HF, TRANSFORMERS)


def needs_a_table(source: Source, layout: Layout, form: Form, recipe: Recipe) -> bool:
    """Whether the request could not be done without one. `layout` and `form` are the source's."""
    target = source.stated_target
    if layout is HF:  # there, transformers' own table serves for all else
        return target is not None and is_a_consumers(target) and form.tp == 1
    if target is PLAIN:
        return False
    is_cut_by_hand = recipe.split or recipe.replicate
    reasons = {
        "a table made the source": (source.manifest and source.manifest.model) or layout.declaration,
        "only a table can count its ranks": not source.count_is_certain,
        "the layout changes": target is not None and target is not layout,
        "without one it would be plain": target is not None and layout.detection.needs_description,
        "there are stages or expert ranks": max(form.pp, form.ep, recipe.pp, recipe.ep) > 1,
        "tensors are cut or joined": max(form.tp, recipe.tp) > 1 and not is_cut_by_hand,
    }
    return any(reasons.values())
