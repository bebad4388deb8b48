"""What the arguments in a Megatron checkpoint say of its model."""

from typing import Any

from pydantic import BaseModel

from shardflow.errors import IncompleteError, RequestError
from shardflow.index.entries import Index, Value, unfolded
from shardflow.layouts import megatron_experts
from shardflow.layouts.megatron_job import COMMON
from shardflow.layouts.meta_params import ADVICE, SCALED
from shardflow.layouts.settings import SavedState, Settings, SettingsFile
from shardflow.models.configs import Positive, Size, validated, yarn_settings

UNCHECKED = (
    "the source has no `args`, so nothing confirms that it was trained as its config says. Zero-centred "
    "norms, interleaved rotary pairs or another activation would have the same keys, and make another model"
)
COMMON_ITEM = "common_state/shard_0_1"
_SAME_TENSORS: dict[str, Any] = {
    "swiglu": True, "normalization": "RMSNorm", "position_embedding_type": "rope", "rotary_percent": 1.0,
    "softmax_type": "vanilla",
    **dict.fromkeys([
        "rotary_interleaved", "layernorm_zero_centered_gamma", "apply_layernorm_1p", "attention_output_gate",
        "moe_apply_probs_on_input", "moe_latent_size", "moe_shared_expert_gate",
        "experimental_attention_variant",
        "hybrid_override_pattern", "hybrid_layer_pattern", "heterogeneous_layers_config_path", "qk_l2_norm",
        "quick_geglu", "squared_relu", "apply_residual_connection_post_layernorm", "glu_linear_offset",
        "activation_func_clamp_value", "use_mup", "no_rope_freq", "softmax_scale", "enable_mhc_connections",
    ]),
}  # fmt: skip
"""With any other value, the weights mean something that no other layout can hold. None stands for off."""
_AXES = ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")
_NEEDED = ("rms_norm_eps", "rope_theta", "max_position_embeddings")
_OTHER_CONFIG = ("window_size", "rotary_seq_len_interpolation_factor")


class _Numbers(BaseModel):
    """Those that no tensor's shape is checked against."""

    layernorm_epsilon: Positive | None = None
    norm_epsilon: Positive | None = None
    rotary_base: Positive | None = None
    rope_scaling_factor: Positive = 8.0
    max_position_embeddings: Size | None = None
    vocab_size: Size | None = None
    padded_vocab_size: Size | None = None
    make_vocab_size_divisible_by: Size = 128
    tensor_model_parallel_size: Size = 1


def _true_vocabulary(numbers: _Numbers, args: dict[str, Any]) -> int | None:
    """`vocab_size` is a flag that most tokenizers ignore, so it counts only if it explains the padding.
    NullTokenizer adds a token to it in some releases."""
    vocab = numbers.vocab_size
    step = numbers.make_vocab_size_divisible_by * numbers.tensor_model_parallel_size
    if vocab is None or str(args.get("tokenizer_type")).startswith("Null"):
        return None
    return vocab if numbers.padded_vocab_size in (None, -(-vocab // step) * step) else None


def _arguments(saved: SavedState) -> dict[str, Any]:
    common = saved.settings_files.get(COMMON, SettingsFile(""))
    if common.fault:
        raise RequestError(f"cannot read the args of {saved.url}", [common.fault])
    return arguments_in(saved.index | common.index)


def arguments_in(index: Index) -> dict[str, Any]:
    """A container comes as a list of its innermost values, and any other object as True."""
    holders = {path: entry for path, entry in index.items() if path[:1] in (("args",), (COMMON_ITEM,))}
    found = (e.fields for path, e in unfolded(holders) if path[-1] == "args" and isinstance(e, Value))
    args: dict[str, Any] = {}
    for fields in filter(None, found):
        lists: dict[str, list[object]] = {}
        for path, entry in (item for item in fields().items() if item[0]):
            value = entry.content if isinstance(entry, Value) and entry.plain else True
            if len(path) > 1:
                lists.setdefault(path[0], []).append(value)
            args[path[0]] = lists.get(path[0], value)
    return args


def settings(saved: SavedState) -> Settings | None:
    if not (args := _arguments(saved)):
        return None
    origin = f"the args of {saved.url}"
    _check_files_are_all_there(saved, args)
    if odd := _unlike_any_table(args, saved):
        return Settings(origin, None, odd)
    numbers = validated(_Numbers, {name: value for name, value in args.items() if value is not None}, origin)
    vocab = _true_vocabulary(numbers, args)
    config = _config(args, numbers, vocab)
    stated = {"rope_theta": config["rope_theta"], "rms_norm_eps": config["rms_norm_eps"], "vocab_size": vocab}
    warnings = [f"config.json is made from Megatron's args, which do not tell the special tokens. {ADVICE}"]
    if args.get("num_experts"):
        routing = megatron_experts.config_fields(args, origin)
        config |= routing
        stated |= {name: routing[name] for name in megatron_experts.SHOWN_BY_NO_SHAPE if name in routing}
        if yarn := routing.get("rope_scaling"):
            stated |= {"rope_type": "yarn", "factor": yarn["factor"]} | yarn_settings(yarn)
    if args.get("use_rope_scaling"):
        stated |= (scaling := {"rope_type": "llama3", "factor": numbers.rope_scaling_factor})
        config["rope_scaling"] = scaling | SCALED
    gaps = [f"they set {name}" for name in _OTHER_CONFIG if args.get(name)]
    gaps += [f"they do not tell {field}" for field in _NEEDED if not config[field]]
    if vocab is None:
        warnings.append("the args do not tell the true vocabulary, so Megatron's padding stays a part of it")
    return Settings(origin, config, gaps, warnings, stated)


def _check_files_are_all_there(saved: SavedState, args: dict[str, Any]) -> None:
    form = saved.form
    if form.chunked:
        return
    tp, pp, ep, etp = (args.get(f"{axis}_parallel_size") for axis in _AXES)
    if args.get("num_experts") and etp not in (None, tp):
        raise RequestError(
            f"{saved.url} was saved at tp {tp}, but its experts at {etp}",
            advice="Experts with a tensor-parallel size of their own are read only from torch_dist.",
        )
    if tp not in (None, form.tp) or pp not in (None, form.pp) or ep not in (None, form.ep):
        was, found = (f" with ep {size}" if ep not in (None, 1) else "" for size in (ep, form.ep))
        files = f"the files of tp {form.tp} and pp {form.pp}{found}"
        raise IncompleteError(f"{saved.url} was saved at tp {tp} and pp {pp}{was}, but has {files}")


def _unlike_any_table(args: dict[str, Any], saved: SavedState) -> list[str]:
    odd = [
        f"{name} is {args[name]!r}"
        for name, usual in _SAME_TENSORS.items()
        if name in args and (args[name] or None) != usual
    ]
    virtual = args.get("virtual_pipeline_model_parallel_size") or 1
    if not saved.form.chunked and virtual != saved.virtual_stages:
        odd.append(f"it has {virtual} virtual stages, where its files hold {saved.virtual_stages}")
    return odd or megatron_experts.unlike_any_family(args)


def _config(args: dict[str, Any], numbers: _Numbers, vocab: int | None) -> dict[str, Any]:
    heads, biased = args.get("num_attention_heads"), bool(args.get("add_bias_linear"))
    qkv_bias = biased or bool(args.get("add_qkv_bias"))
    family = "qwen3" if args.get("qk_layernorm") else "qwen2" if qkv_bias and not biased else "llama"
    return {
        "model_type": family,
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "num_hidden_layers": args.get("num_layers"),
        "hidden_size": args.get("hidden_size"),
        "num_attention_heads": heads,
        "num_key_value_heads": args.get("num_query_groups") if args.get("group_query_attention") else heads,
        "head_dim": args.get("kv_channels"),
        "intermediate_size": args.get("ffn_hidden_size"),
        "vocab_size": vocab or numbers.padded_vocab_size,
        "hidden_act": "silu",
        "rms_norm_eps": numbers.layernorm_epsilon or numbers.norm_epsilon,
        "rope_theta": numbers.rotary_base,
        "max_position_embeddings": numbers.max_position_embeddings,
        "tie_word_embeddings": not args.get("untie_embeddings_and_output_weights"),
        "bos_token_id": None,
        "eos_token_id": None,
    } | ({"attention_bias": True, "mlp_bias": True} if biased else {})
