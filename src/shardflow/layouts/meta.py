"""Meta's Llama: consolidated.NN.pth beside params.json, with adjacent rotary pairs."""

import re

from shardflow.layouts import meta_params, plain
from shardflow.layouts.layout import Detection, DetectionHints, ExtraKeys, Layout, Release, Table, Variants
from shardflow.layouts.names import Naming
from shardflow.layouts.settings import Sidecars
from shardflow.layouts.table import COPY, Options
from shardflow.models.configs import PARAMS
from shardflow.models.model import Model


def _recognises(hints: DetectionHints) -> bool:
    return (
        "layers.0.attention.wq.weight" in hints.rank
        and hints.has(".feed_forward.w2.weight")
        and not (hints.chunked or hints.has(".q_norm.weight") or hints.family == "cosmos")
    )


def _detect(hints: DetectionHints, model: Model) -> Options:
    embedding, options = hints.rank.get("tok_embeddings.weight"), {}
    if embedding is not None and embedding.shape[1:] != (model.dim,):
        options["embedding"] = "columns"
    if hints.tp > model.kv_heads:
        options["kv_heads"] = "repeat"
    return options


def _usage(release: Release) -> str:
    if release.format != "torch":
        return f"{plain.usage(release)}\nMeta's code reads only --format torch."
    line = (
        f"Meta's Llama.build takes ckpt_dir={release.folder!r}, under torchrun --nproc_per_node {release.tp}."
    )
    if release.tp == 1 or "embedding" in release.form.options:
        return line
    return f"{line}\nThe code of Llama 1 and 2 needs --layout-option embedding=columns."


META = Layout(
    "meta",
    Naming(
        ranks={".pt": "consolidated.{rank:02}.pth"},
        patterns=(re.compile(r"consolidated\.(?P<rank>[0-9]{2,6})\.pth"),),
        always_numbered=True,
        globbed_suffix=".pth",
    ),
    _usage,
    format="torch",
    table=Table(has_file=True),
    extra_keys=ExtraKeys(
        {"rope.freqs": COPY, "*.rope.freqs": COPY}, recomputed=("rope.freqs", "*.rope.freqs")
    ),
    variants=Variants({"embedding": ("rows", "columns"), "kv_heads": ("split", "repeat")}, _detect),
    detection=Detection(
        _recognises, "Its keys are Meta's, but no params.json tells its heads. Give one with --model."
    ),
    sidecars=Sidecars(
        needs_config=True,
        settings_files=(PARAMS,),
        read_settings=meta_params.settings,
        make_files=meta_params.sidecar_files,
    ),
)
