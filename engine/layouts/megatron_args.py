"""Megatron's arguments: what a checkpoint's say of its model, and those that load a release."""

from __future__ import annotations

import shlex
from typing import Any

from shardflow.configs import Config, as_json, rotary
from shardflow.errors import IncompleteError, RequestError
from shardflow.formats import torch_writer
from shardflow.index import Value, unfolded
from shardflow.layouts.layout import Evidence, Form, Note, Paperwork, Published, Settings, spread
from shardflow.layouts.meta_params import ADVICE, SCALED, is_built_in
from shardflow.model import Model

TRACKER, COMMON = "latest_checkpointed_iteration.txt", "common.pt"
_COMMON_ITEM = "common_state/shard_0_1"
_SAME_TENSORS: dict[str, Any] = {
    "swiglu": True, "normalization": "RMSNorm", "position_embedding_type": "rope", "rotary_percent": 1.0,
    **dict.fromkeys([
        "rotary_interleaved", "layernorm_zero_centered_gamma", "apply_layernorm_1p", "attention_output_gate",
        "multi_latent_attention", "num_experts", "mtp_num_layers", "experimental_attention_variant",
        "hybrid_override_pattern", "hybrid_layer_pattern", "heterogeneous_layers_config_path", "qk_l2_norm",
        "quick_geglu", "squared_relu", "apply_residual_connection_post_layernorm", "glu_linear_offset",
        "activation_func_clamp_value", "use_mup", "no_rope_freq",
    ]),
}  # fmt: skip
"""With any other value, the weights mean something that no other layout can hold. None stands for off."""
_NEEDED = ("rms_norm_eps", "rope_theta", "max_position_embeddings")
_OTHER_CONFIG = ("window_size", "rotary_seq_len_interpolation_factor")


def _arguments(evidence: Evidence) -> dict[str, Any]:
    """A setting that is a list or an object counts as True."""
    common = evidence.notes.get(COMMON, Note(""))
    if common.fault:
        raise RequestError(f"cannot read the args of {evidence.url}", [common.fault])
    holders = {
        path: e for path, e in (evidence.index | common.index).items() if path[0] in ("args", _COMMON_ITEM)
    }
    found = (e.fields for path, e in unfolded(holders) if path[-1] == "args" and isinstance(e, Value))
    return {
        name: entry.content if isinstance(entry, Value) and entry.plain and not inner else True
        for fields in filter(None, found)
        for (name, *inner), entry in (item for item in fields().items() if item[0])
    }


def settings(evidence: Evidence) -> Settings | None:
    if not (args := _arguments(evidence)):
        return None
    origin, form = f"the args of {evidence.url}", evidence.form
    odd = [
        f"{name} is {args[name]!r}"
        for name, usual in _SAME_TENSORS.items()
        if name in args and (args[name] or None) != usual
    ]
    if not form.chunked:
        if args.get("virtual_pipeline_model_parallel_size") not in (None, 1):
            odd.append("its layers lie in virtual pipeline stages; save it as torch_dist")
        saved = [args.get(f"{kind}_model_parallel_size") for kind in ("tensor", "pipeline")]
        if any(size not in (None, found) for size, found in zip(saved, (form.tp, form.pp), strict=True)):
            raise IncompleteError(
                f"{evidence.url} was saved at tp {saved[0]} and pp {saved[1]}, "
                f"but has the files of tp {form.tp} and pp {form.pp}"
            )
    if odd:
        return Settings(origin, None, odd)
    heads, biased = args.get("num_attention_heads"), bool(args.get("add_bias_linear"))
    qkv_bias = biased or bool(args.get("add_qkv_bias"))
    family = "qwen3" if args.get("qk_layernorm") else "qwen2" if qkv_bias and not biased else "llama"
    config = {
        "model_type": family,
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "num_hidden_layers": args.get("num_layers"),
        "hidden_size": args.get("hidden_size"),
        "num_attention_heads": heads,
        "num_key_value_heads": args.get("num_query_groups") if args.get("group_query_attention") else heads,
        "head_dim": args.get("kv_channels"),
        "intermediate_size": args.get("ffn_hidden_size"),
        "vocab_size": args.get("vocab_size") or args.get("padded_vocab_size"),
        "hidden_act": "silu",
        "rms_norm_eps": args.get("layernorm_epsilon") or args.get("norm_epsilon"),
        "rope_theta": args.get("rotary_base"),
        "max_position_embeddings": args.get("max_position_embeddings"),
        "tie_word_embeddings": not args.get("untie_embeddings_and_output_weights"),
        "bos_token_id": None,
        "eos_token_id": None,
    } | ({"attention_bias": True, "mlp_bias": True} if biased else {})
    if args.get("use_rope_scaling"):
        config["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": args.get("rope_scaling_factor", 8.0),
            **SCALED,
        }
    gaps = [f"they set {name}" for name in _OTHER_CONFIG if args.get(name)]
    gaps += [f"they do not tell {field}" for field in _NEEDED if not config[field]]
    warnings = [f"config.json is made from Megatron's args, which do not tell the special tokens. {ADVICE}"]
    if not args.get("vocab_size"):
        warnings.append("the args do not tell the true vocabulary, so Megatron's padding stays a part of it")
    return Settings(origin, config, gaps, warnings)


def paperwork(model: Model, config: Config, form: Form) -> Paperwork:
    """No `args` are saved: a job would refuse them over any flag that we cannot know."""
    files = {
        "release/metadata.json": as_json({"sharded_backend": "torch_dist", "sharded_backend_version": 1}),
        f"release/{COMMON}": torch_writer.small({"checkpoint_version": 3.0, "iteration": 0}),
        TRACKER: b"release",
    }
    problems, warnings = [], []
    if model.out_bias != model.mlp_bias:
        problems.append("Megatron gives a bias to the attention's output and the MLP together, or to neither")
    if config.get("hidden_act", "silu") != "silu":
        problems.append(f"Megatron's gated MLP has no flag for the activation {config['hidden_act']}")
    _, scaling = rotary(config)
    if scaling and not is_built_in(scaling):
        warnings.append(
            f"the flags for Megatron leave out the config's {scaling.get('rope_type')} rotary scaling"
        )
    if config.get("sliding_window") and config.get("use_sliding_window", model.family == "mistral"):
        warnings.append("the flags for Megatron leave out the config's sliding window")
    return Paperwork(files, problems, warnings)


def usage(release: Published) -> str:
    model, config, form = release.model, release.config or {}, release.form
    flags: dict[str, Any] = {"load": release.folder, "ckpt-format": "torch_dist"}
    flags |= {"tensor-model-parallel-size": form.tp, "pipeline-model-parallel-size": form.pp}
    if model is not None:
        theta, scaling = rotary(config)
        shares = spread(model.layers, form.pp, range(form.pp))
        flags |= {
            "decoder-last-pipeline-num-layers": len(set(shares[:-1])) == 1
            and shares[0] != shares[-1]
            and shares[-1],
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
            "norm-epsilon": config.get("rms_norm_eps", 1e-6),
            "swiglu": True,
            "disable-bias-linear": not model.mlp_bias,
            "add-qkv-bias": model.qkv_bias,
            "qk-layernorm": model.qk_norm,
            "untie-embeddings-and-output-weights": not model.tied,
        }
    words = [f"--{k}" if v is True else f"--{k} {shlex.quote(str(v))}" for k, v in flags.items() if v]
    return f"Megatron-LM: {' '.join(words)}\nIt loads at any other tp and pp too."
