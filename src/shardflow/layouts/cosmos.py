"""Cosmos-Predict1 autoregressive models in the pytorch backend."""

import re
from dataclasses import replace
from typing import Any

from shardflow.layouts import plain
from shardflow.layouts.layout import Detection, DetectionHints, ExtraKeys, Layout, Release, Table, Variants
from shardflow.layouts.names import Naming
from shardflow.layouts.table import COPY, Options
from shardflow.models.model import Model

_PREFIXED = re.compile(r"model\.layers\.\d+\.attention\.wq\.weight")
_BARE = re.compile(r"layers\.\d+\.attention\.q_norm\.weight")


def _recognises(hints: DetectionHints) -> bool:
    """Without the prefix these are Meta's names, or with qk norms those of torchtitan's Qwen3."""
    if not hints.has(".feed_forward.w2.weight") or hints.has(".qkv_linear.wq.weight"):
        return False
    likely = hints.has(".cross_attention.wq.weight") or (not hints.chunked and hints.family != "qwen3")
    return any(map(_PREFIXED.fullmatch, hints.rank)) or (likely and any(map(_BARE.fullmatch, hints.rank)))


def _configure(model: Model, options: Options) -> Model:
    stated: dict[str, Any] = {"rope": options.get("rope"), "qk_norm_order": options.get("qk_norm")}
    return replace(model, **{field: value for field, value in stated.items() if value})


def _rotary_warnings(model: Model) -> list[str]:
    if model.rope is None:
        return [
            "this is not a released model, so its rotary version is taken as v2, Cosmos's default. "
            "If it was trained with v1, give --layout-option rope=v1"
        ]
    if model.rope == "v1" and model.qk_norm and model.qk_norm_order is None:
        return [
            "rotary v1 reorders the q and k rows, but q_norm and k_norm keep their order, as in NVIDIA's "
            "converter. That changes the logits; --layout-option qk_norm=reorder preserves them"
        ]
    return []


def usage(release: Release, backend: str) -> str:
    path = f"{release.folder}/{release.name}.pt"
    if release.format != "torch":
        return f"{plain.usage(release)}\nCosmos training reads only --format torch."
    training = (
        f"Cosmos training: checkpoint.load_path={path}, tensor_model_parallel_size={release.tp}, "
        f"backend={backend}."
    )
    if release.files != [f"{release.name}.pt"]:
        return (
            f"{training}\nSet strict_resume=True, or a mismatch starts from random weights.\n"
            "Files of the same name in the job's own checkpoints/ folder win over these.\n"
            "Stock Cosmos inference reads no rank files: it needs --tp 1."
        )
    if backend == "pytorch":
        return f"{training}\nCosmos inference reads it as model.pt in a folder named for its size."
    return f"{training}\nCosmos inference needs --layout cosmos."


COSMOS = Layout(
    "cosmos",
    Naming(
        ranks={".pt": "{name}_model_mp_{rank}.pt"},
        patterns=(re.compile(r"(?P<name>.+)_model_mp_(?P<rank>[0-9]{1,6})\.pt"),),
        placeholder=True,
    ),
    lambda release: usage(release, "pytorch"),
    format="torch",
    table=Table(has_file=True, prefix="model."),
    extra_keys=ExtraKeys({"*medusa_head*": 0, "model.action_embedding_layers.*": COPY}, are_ignored=True),
    variants=Variants(
        {"rope": ("v1", "v2"), "qk_norm": ("keep", "reorder"), "files": ("auto", "numbered")},
        without_table=("files",),
        configure=_configure,
        warnings=_rotary_warnings,
    ),
    detection=Detection(_recognises),
)
