"""What makes two requests the same release."""

import hashlib
import json
import posixpath
import secrets
from typing import Any

from shardflow.layouts.hf import HF
from shardflow.layouts.transformers import TRANSFORMERS
from shardflow.models.model import Model
from shardflow.planning.plan import Plan
from shardflow.planning.targeting import Target
from shardflow.schema.manifest import Manifest
from shardflow.schema.recipe import OPTIONS, Recipe
from shardflow.source.fetched import Source
from shardflow.source.layout_files import layout_name
from shardflow.source.record import files_of
from shardflow.storage.folder import File
from shardflow.storage.urls import public_url

OUTPUT_REVISION = 1
"""Raising this makes every published release another one. A fix belongs in earlier_releases.py instead."""

_SHAPING = {name for name, option in OPTIONS.items() if option.shapes_output}
_INPUTS = ("average_with", "adapter")
"""As the source, they count by their files, however those are named."""
_MODEL_FACTS = (
    "family", "layers", "dim", "heads", "kv_heads", "head_dim", "ffn", "vocab", "embedding_rows",
    "context_dim", "qk_norm", "qkv_bias", "out_bias", "mlp_bias", "tied", "has_head", "rope", "qk_norm_order",
    "experts", "expert_ffn", "dense_layers",
)  # fmt: skip
_RULE_FACTS = {"split", "parts", "heads", "repeat", "pad"}
"""What is hashed of a model and of a layout file's rule. Both are frozen: a change here would make every
published release look like another one."""


def shaping_options(recipe: Recipe) -> dict[str, Any]:
    """Companions go by their names, because a URL could hold a secret."""
    companions = [posixpath.basename(public_url(url).rstrip("/")) or "/" for url in recipe.companion]
    return recipe.model_dump(mode="json", include=_SHAPING - {"dp_shard", "companion"}) | {
        "dp_shard": recipe.mesh.dp_shard,
        "companion": companions,
        **{name: list(map(public_url, getattr(recipe, name))) for name in _INPUTS},
        "layout": layout_name(recipe.layout),
        "source_layout": layout_name(recipe.source_layout),
    }


def changed_options(recipe: Recipe, release: Manifest) -> list[str]:
    """Where the recipe asks for other output than the release's did. What it leaves open cannot differ."""
    made = shaping_options(Recipe(source=".")) | release.recipe
    by_its_plan = release.family and release.source.layout == HF.name and recipe.tp > 1
    usual = TRANSFORMERS.name if by_its_plan else release.source.layout
    asked = shaping_options(recipe) | ({} if recipe.layout else {"layout": usual})
    if recipe.training_state and (asked["layout"], made["layout"]) == (HF.name, TRANSFORMERS.name):
        made["layout"] = HF.name  # a trainer that needs live names got them
    detected = ("format", "name", "source_layout", "source_tp")
    for name in _INPUTS:  # their files tell whether they are the same
        asked[name], made[name] = len(asked[name]), len(made[name])
    return [f for f, value in asked.items() if value != made[f] and (value is not None or f not in detected)]


def resolved_recipe(recipe: Recipe, source: Source, target: Target, plan: Plan) -> dict[str, Any]:
    """The fields that shape the output, with what was detected filled in. None of them can hold a secret."""
    keymap = target.keymap
    return shaping_options(recipe) | {
        "layout": keymap.target.layout.name,
        "format": target.format.name,
        "name": plan.name,
        "source_layout": keymap.source.layout.name,
        "source_tp": keymap.source.tp if source.numbered else source.savers,
    }


def fingerprint(
    recipe: dict[str, Any], source: Source, model: Model | None, target: Target, plan: Plan
) -> str:
    """Fields at their default are left out, so that adding an option changes no release's fingerprint.

    A file whose store tells no version is never taken for the one that an earlier run read."""
    defaults = Recipe(source=".").model_dump(mode="json")
    facts: dict[str, Any] = {
        "revision": OUTPUT_REVISION,
        "source": list(map(_version, source.files)),
        "recipe": {
            field: value
            for field, value in recipe.items()
            if value != defaults[field] and field not in _INPUTS
        },
        "model": model and {fact: value for fact in _MODEL_FACTS if (value := getattr(model, fact))},
        "sidecars": {f.name: hashlib.sha256(f.data).hexdigest() for f in plan.small if f.role == "sidecar"},
    }
    facts |= {"companions": {c.name: _version(c.file) for c in plan.companions}} if plan.companions else {}
    inputs = [*(each.files for each in source.averaged), *map(files_of, source.adapters)]
    inputs += [list(source.training.files)] if source.training else []
    facts |= {"inputs": [list(map(_version, files)) for files in inputs]} if inputs else {}
    facts |= {"quantisation": target.quantisation} if target.quantisation else {}
    if inputs_settings := [each.description.config for each in source.averaged]:
        facts["configs of inputs"] = inputs_settings
    after = target.keymap.target
    facts |= {"variant": dict(after.form.options)} if after.form.options != recipe["layout_option"] else {}
    facts |= {"names": "as saved"} if target.family and after.layout is HF else {}
    for side, arrangement in (("source rules", target.keymap.source), ("rules", after)):
        if rules := arrangement.layout.declaration:
            facts[side] = rules.model_dump(include={"name": True, "tensors": {"__all__": _RULE_FACTS}})
            facts[side] |= {"table": rules.table.model_dump(mode="json")} if rules.table else {}
    return "sha256:" + hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def _version(file: File) -> tuple[str, int, str]:
    return file.address, file.size, file.identity or secrets.token_hex()
