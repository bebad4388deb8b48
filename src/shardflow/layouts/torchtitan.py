"""torchtitan's DCP. Llama's rotary pairs are adjacent and Qwen3's are not, under the very same names."""

import shlex

from shardflow.layouts import plain
from shardflow.layouts.layout import (
    Detection,
    DetectionHints,
    ExtraKeys,
    Layout,
    Release,
    Table,
    Variants,
    spread,
)
from shardflow.layouts.names import Naming
from shardflow.layouts.settings import Sidecars
from shardflow.layouts.table import COPY, Options
from shardflow.models.model import Model

_ROUTERS = (".moe.router.gate.weight", ".feed_forward.router.gate.weight")


def _is_older(hints: DetectionHints) -> bool:
    return "layers.0.attention.wq.weight" in hints.rank and hints.has(".feed_forward.w2.weight")


def _recognises(hints: DetectionHints) -> bool:
    """The older names are also Meta's and, with qk norms, those of Cosmos without its prefix."""
    if "tok_embeddings.weight" in hints.rank and any(map(hints.has, _ROUTERS)):
        return True
    if not _is_older(hints):
        return any(key.startswith("layers.0.attention.qkv_linear.") for key in hints.rank)
    is_cosmos = hints.family == "cosmos" or hints.has(".cross_attention.wq.weight")
    return not is_cosmos and (hints.chunked or (hints.family == "qwen3" and hints.has(".q_norm.weight")))


def _detect(hints: DetectionHints, model: Model) -> Options:
    if hints.has(".wqkv.weight") or hints.has(".w13.weight"):
        return {"names": "fused"}
    is_older = any(".moe.experts." in key for key in hints.rank) if model.experts else _is_older(hints)
    return {"names": "older"} if is_older else {}


def _usage(release: Release) -> str:
    if release.format != "dcp":
        return f"{plain.usage(release)}\ntorchtitan reads only --format dcp."
    names, path = release.form.options.get("names"), shlex.quote(release.url)
    if names == "fused":
        return f"torchtitan 0.4, at any mesh: checkpointer.initial_load_path {path}"
    flags = f"at any mesh: --checkpoint.enable --checkpoint.initial_load_path {path}"
    if names == "older":
        return f"torchtitan up to 0.2, {flags}"
    return (
        f"torchtitan 0.3, {flags}\nUp to 0.2 it needs --layout-option names=older, and from 0.4 names=fused."
    )


TORCHTITAN = Layout(
    "torchtitan",
    Naming(),
    _usage,
    format="dcp",
    table=Table(has_file=True, stages=lambda layers, pp: spread(layers, pp, range(pp))),
    extra_keys=ExtraKeys({"freqs_cis": COPY, "rope_cache": COPY}, recomputed=("freqs_cis", "rope_cache")),
    variants=Variants({"names": ("current", "older", "fused")}, _detect),
    detection=Detection(
        _recognises,
        "Its keys are torchtitan's, which tell neither the heads nor the rotary order: "
        "Llama's differs from Qwen3's. Give the model's config.json with --model.",
    ),
    sidecars=Sidecars(),
)
