"""Megatron's settings for experts and for latent attention, to and from those of transformers' config.

No shape shows how a router chooses and weighs its experts, so a setting that the other side lacks is refused.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from shardflow.models.configs import (
    Config,
    Layers,
    Positive,
    Size,
    rotary,
    validated,
    with_defaults,
    yarn_settings,
)
from shardflow.models.model import Model

SHOWN_BY_NO_SHAPE = (
    "num_experts_per_tok",
    "norm_topk_prob",
    "routed_scaling_factor",
    "n_group",
    "topk_group",
)
_YARN = {"original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
"""Megatron-LM has no flags for these."""
_Scale = Annotated[float, Field(strict=True, ge=0, lt=1e18)]


class _Args(BaseModel):
    """With Megatron-LM's defaults."""

    num_layers: Layers
    num_experts: Size
    ffn_hidden_size: Size
    qk_layernorm: bool = False
    add_bias_linear: bool = False
    add_qkv_bias: bool = False
    moe_ffn_hidden_size: Size | None = None
    moe_layer_freq: Size | list[Literal[0, 1]] = 1
    moe_shared_expert_intermediate_size: Size | None = None
    moe_router_topk: Size = 2
    moe_router_score_function: str = "softmax"
    moe_router_pre_softmax: bool = False
    moe_router_enable_expert_bias: bool = False
    moe_router_topk_scaling_factor: Positive = 1.0
    moe_router_num_groups: Size = 1
    moe_router_group_topk: Size = 1
    moe_router_load_balancing_type: str | list[str] = "aux_loss"
    multi_latent_attention: bool = False
    q_lora_rank: Size | None = None
    kv_lora_rank: Size = 32
    qk_head_dim: Size = 128
    qk_pos_emb_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_type: str = "yarn"
    rotary_scaling_factor: Positive = 1.0
    mscale: _Scale = 1.0
    mscale_all_dim: _Scale = 0.0

    @property
    def dense_layers(self) -> list[int]:
        every = self.moe_layer_freq
        if isinstance(every, list):
            return [layer for layer, has_experts in enumerate(every) if not has_experts]
        return [layer for layer in range(self.num_layers) if layer % every]

    @property
    def width(self) -> int:
        return self.moe_ffn_hidden_size or self.ffn_hidden_size


class _Router(BaseModel):
    num_experts_per_tok: Size
    norm_topk_prob: bool | None
    n_group: Size | None = None
    topk_group: Size | None = None
    routed_scaling_factor: Positive | None = None


def _parsed(args: dict[str, Any], origin: str) -> _Args:
    return validated(_Args, {name: value for name, value in args.items() if value is not None}, origin)


def _scores_groups_alike(chosen: int, groups: int, kept: int) -> bool:
    """transformers scores a group by its two best experts, and Megatron by its share of the chosen ones."""
    return kept >= groups or chosen // kept == 2


def unlike_any_family(args: dict[str, Any]) -> list[str]:
    if not args.get("num_experts"):
        return ["it has latent attention without experts"] if args.get("multi_latent_attention") else []
    own = _parsed(args, "Megatron's `args`")
    faults = {
        "its router balances by sinkhorn": "sinkhorn" in own.moe_router_load_balancing_type,
        "its experts and router have biases": own.add_bias_linear,
        "its attention has biases, which no family with such experts has": own.add_qkv_bias,
    } | (_unlike_deepseek(own) if own.multi_latent_attention else _unlike_qwen_or_mixtral(own))
    return [fault for fault, is_there in faults.items() if is_there]


def _unlike_deepseek(own: _Args) -> dict[str, bool]:
    groups = own.moe_router_topk, own.moe_router_num_groups, own.moe_router_group_topk
    is_scaled = own.rotary_scaling_factor > 1
    scales_alike = own.mscale > 0 and (own.mscale_all_dim > 0 or own.mscale == 1)
    return {
        "its latent attention has no norms": not own.qk_layernorm,
        "its router does not score by sigmoid": own.moe_router_score_function != "sigmoid",
        "its router has no expert bias": not own.moe_router_enable_expert_bias,
        "its router scores a group by other than its two best experts": not _scores_groups_alike(*groups),
        "its dense layers are not the first ones": own.dense_layers != list(range(len(own.dense_layers))),
        "its shared expert is not as wide as some routed ones": bool(
            (own.moe_shared_expert_intermediate_size or 1) % own.width
        ),
        "transformers cannot scale its rotary as it does": is_scaled
        and (not scales_alike if own.rope_type == "yarn" else own.mscale_all_dim > 0),
    }


def _unlike_qwen_or_mixtral(own: _Args) -> dict[str, bool]:
    is_mixtral = not own.qk_layernorm
    return {
        "its router does not score by softmax": own.moe_router_score_function != "softmax",
        "its router has an expert bias": own.moe_router_enable_expert_bias,
        "its router scales its scores": own.moe_router_topk_scaling_factor != 1,
        "its router chooses among groups": own.moe_router_group_topk < own.moe_router_num_groups,
        "it has a shared expert": bool(own.moe_shared_expert_intermediate_size),
        "it has dense layers, and Mixtral has none": is_mixtral and bool(own.dense_layers),
        "its router's softmax comes first, and Mixtral's does not": is_mixtral and own.moe_router_pre_softmax,
    }


def config_fields(args: dict[str, Any], origin: str) -> dict[str, Any]:
    """For args in which `unlike_any_family` finds nothing."""
    own = _parsed(args, origin)
    if own.multi_latent_attention:
        family, name, fields = "deepseek_v3", "DeepseekV3", _deepseek_fields(own)
    elif own.qk_layernorm:
        family, name = "qwen3_moe", "Qwen3Moe"
        fields = {"num_experts": own.num_experts, "moe_intermediate_size": own.width}
        fields |= {"norm_topk_prob": not own.moe_router_pre_softmax, "mlp_only_layers": own.dense_layers}
    else:
        family, name = "mixtral", "Mixtral"
        fields = {"num_local_experts": own.num_experts, "intermediate_size": own.width}
    named = {"model_type": family, "architectures": [f"{name}ForCausalLM"]}
    return named | {"num_experts_per_tok": own.moe_router_topk} | fields


def _deepseek_fields(own: _Args) -> dict[str, Any]:
    scaling = {"rope_type": "yarn", "factor": own.rotary_scaling_factor, **_YARN}
    scaling |= {"mscale": own.mscale, "mscale_all_dim": own.mscale_all_dim}
    is_scaled = own.rope_type == "yarn" and own.rotary_scaling_factor > 1
    return {
        "head_dim": own.qk_pos_emb_head_dim,
        "q_lora_rank": own.q_lora_rank,
        "kv_lora_rank": own.kv_lora_rank,
        "qk_nope_head_dim": own.qk_head_dim,
        "qk_rope_head_dim": own.qk_pos_emb_head_dim,
        "v_head_dim": own.v_head_dim,
        "n_routed_experts": own.num_experts,
        "moe_intermediate_size": own.width,
        "n_shared_experts": (own.moe_shared_expert_intermediate_size or 0) // own.width,
        "first_k_dense_replace": len(own.dense_layers),
        "moe_layer_freq": 1,
        "n_group": own.moe_router_num_groups,
        "topk_group": own.moe_router_group_topk,
        "norm_topk_prob": own.moe_router_topk > 1,
        "routed_scaling_factor": own.moe_router_topk_scaling_factor,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "num_nextn_predict_layers": 0,
    } | ({"rope_scaling": scaling} if is_scaled else {})


def _router(model: Model, config: Config) -> _Router:
    """Mixtral always normalises its scores."""
    always = {"norm_topk_prob": True} if model.family == "mixtral" else {}
    return validated(_Router, with_defaults(config) | always, "config.json")


def problems(model: Model, config: Config) -> list[str]:
    """Why Megatron would route otherwise than transformers."""
    if model.family != "deepseek_v3":
        return []
    own = _router(model, config)
    faults = {
        "Megatron cannot follow norm_topk_prob: it normalises the scores of several experts, never of one": (
            bool(own.norm_topk_prob) != (own.num_experts_per_tok > 1)
        ),
        "Megatron would score a group of experts by other than its two best": not _scores_groups_alike(
            own.num_experts_per_tok, own.n_group or 1, own.topk_group or 1
        ),
    }
    return [fault for fault, is_there in faults.items() if is_there]


def has_flags_for(scaling: Config) -> bool:
    """A rotary scaling, under latent attention."""
    own = yarn_settings(scaling)
    is_fixed = own.items() >= _YARN.items() and not own["attention_factor"]
    return scaling.get("rope_type") == "yarn" and is_fixed and bool(own["mscale"])


def flags(model: Model, config: Config) -> dict[str, Any]:
    if not model.experts:
        return {}
    own = _router(model, config)
    pattern = ",".join(str(int(layer not in model.dense_layers)) for layer in range(model.layers))
    common = {
        "num-experts": model.experts,
        "moe-ffn-hidden-size": model.expert_ffn,
        "moe-layer-freq": model.dense_layers and f"[{pattern}]",
        "moe-router-topk": own.num_experts_per_tok,
    }
    if model.family != "deepseek_v3":
        return common | {"moe-router-pre-softmax": not own.norm_topk_prob}
    return (
        common
        | _latent_flags(model, config)
        | {
            "moe-shared-expert-intermediate-size": model.sizes["shared_ffn"],
            "moe-router-score-function": "sigmoid",
            "moe-router-enable-expert-bias": True,
            "moe-router-num-groups": own.n_group,
            "moe-router-group-topk": own.topk_group,
            "moe-router-topk-scaling-factor": own.routed_scaling_factor,
            "moe-router-dtype": "fp32",
        }
    )


def _latent_flags(model: Model, config: Config) -> dict[str, Any]:
    sizes, (_, scaling) = model.sizes, rotary(config)
    is_yarn, yarn = has_flags_for(scaling), yarn_settings(scaling)
    return {
        "group-query-attention": False,
        "num-query-groups": None,
        "use-rope-scaling": False,
        "rope-scaling-factor": None,
        "multi-latent-attention": True,
        "qk-layernorm": True,
        "q-lora-rank": sizes["q_rank"],
        "kv-lora-rank": sizes["kv_rank"],
        "qk-head-dim": sizes["plain_dim"],
        "qk-pos-emb-head-dim": sizes["rotary_dim"],
        "v-head-dim": model.head_dim,
        "rope-type": "yarn" if is_yarn else "rope",
        "no-rope-fusion": not is_yarn,
        "rotary-scaling-factor": is_yarn and scaling.get("factor"),
        "mscale": is_yarn and yarn["mscale"],
        "mscale-all-dim": is_yarn and yarn["mscale_all_dim"],
    }
