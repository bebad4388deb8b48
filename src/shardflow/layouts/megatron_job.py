"""What a Megatron-LM job needs in order to load a release: the files beside the weights, and its flags."""

import shlex
from typing import Any

from shardflow.formats import torch_writer
from shardflow.layouts import megatron_experts
from shardflow.layouts.layout import Release, spread
from shardflow.layouts.meta_params import is_built_in
from shardflow.layouts.settings import SidecarFiles
from shardflow.layouts.table import Form
from shardflow.models.configs import Config, as_json, rotary, with_defaults
from shardflow.models.model import Model

TRACKER, COMMON = "latest_checkpointed_iteration.txt", "common.pt"
COUNTERS = {"checkpoint_version": 3.0, "iteration": 0}
_ONLY_THIS_MESH = "Keep to these flags: Megatron-LM only prints the keys that do not fit, and trains on."


def sidecar_files(model: Model, config: Config, form: Form) -> SidecarFiles:
    """No `args` are saved: a job would refuse them over any flag that we cannot know."""
    config = with_defaults(config)
    files = {
        "release/metadata.json": as_json({"sharded_backend": "torch_dist", "sharded_backend_version": 1}),
        f"release/{COMMON}": torch_writer.small(dict(COUNTERS)),
    }
    files = (files if form.chunked else {}) | {TRACKER: b"release"}
    problems, warnings = megatron_experts.problems(model, config), []
    if model.out_bias != model.mlp_bias:
        problems.append("Megatron gives a bias to the attention's output and the MLP together, or to neither")
    if config.get("hidden_act", "silu") != "silu":
        problems.append(f"Megatron's gated MLP has no flag for the activation {config['hidden_act']}")
    _, scaling = rotary(config)
    if scaling and not (
        megatron_experts.has_flags_for(scaling) if _is_latent(model) else is_built_in(scaling)
    ):
        warnings.append(
            f"the flags for Megatron leave out the config's {scaling.get('rope_type')} rotary scaling"
        )
    if config.get("sliding_window") and config.get(
        "use_sliding_window", model.family in ("mistral", "mixtral")
    ):
        warnings.append("the flags for Megatron leave out the config's sliding window")
    return SidecarFiles(files, problems, warnings)


def iteration_folder(iteration: int) -> str:
    return f"iter_{iteration:07}"


def _is_latent(model: Model) -> bool:
    return "kv_rank" in model.sizes


def stage_layers(layers: int, pp: int) -> list[int]:
    """As even as one flag can say: only the first stage, or only the last, differs from the others."""
    share, spare = divmod(layers, pp)
    return spread(layers, pp, range(pp)) if spare == pp - 1 else [share + spare, *[share] * (pp - 1)]


def usage(release: Release) -> str:
    model, config, form = release.model, with_defaults(release.config or {}), release.form
    flags: dict[str, Any] = {"load": release.folder, "ckpt-format": "torch_dist" if form.chunked else "torch"}
    flags |= {"tensor-model-parallel-size": form.tp, "pipeline-model-parallel-size": form.pp}
    flags["expert-model-parallel-size"] = form.ep > 1 and form.ep
    if not form.chunked or (model and model.experts):
        flags["transformer-impl"] = form.options.get("spec", "transformer_engine")
        flags["moe-grouped-gemm"] = form.options.get("experts") == "grouped" and model and bool(model.experts)
    if model is not None:
        theta, scaling = rotary(config)
        if len(set(shares := stage_layers(model.layers, form.pp))) > 1:
            end, layers = ("last", shares[-1]) if len(set(shares[:-1])) == 1 else ("first", shares[0])
            flags[f"decoder-{end}-pipeline-num-layers"] = layers
        flags |= {
            "num-layers": model.layers,
            "hidden-size": model.dim,
            "ffn-hidden-size": model.ffn,
            "num-attention-heads": model.heads,
            "group-query-attention": True,
            "num-query-groups": model.kv_heads,
            "kv-channels": model.head_dim,
            "position-embedding-type": "rope",
            "rotary-base": f"{theta:.0f}" if isinstance(theta, int | float) else None,
            "use-rope-scaling": is_built_in(scaling),
            "rope-scaling-factor": is_built_in(scaling) and scaling.get("factor"),
            "normalization": "RMSNorm",
            "norm-epsilon": config["rms_norm_eps"],
            "swiglu": True,
            "disable-bias-linear": not model.mlp_bias,
            "add-qkv-bias": model.qkv_bias,
            "qk-layernorm": model.qk_norm,
            "untie-embeddings-and-output-weights": not model.tied,
        }
        flags |= megatron_experts.flags(model, config)
    words = [f"--{k}" if v is True else f"--{k} {shlex.quote(str(v))}" for k, v in flags.items() if v]
    axes = "tp, pp and ep" if model and model.experts else "tp and pp"
    note = f"It also loads at any other {axes} that suit the model." if form.chunked else _ONLY_THIS_MESH
    return f"Megatron-LM: {' '.join(words)}\n{note}"
