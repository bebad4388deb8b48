"""The models of torchtitan 0.3 and 0.4, each built from a tree of its modules' configs."""

# ruff: noqa: E402

import importlib.metadata
import sys
from unittest import mock

import torch
from torch.distributed import pipelining

IS_0_3 = importlib.metadata.version("torchtitan").startswith("0.3.")

# Every model imports code for several ranks, which one never calls. It wants Triton, or a newer torch.
if IS_0_3:
    sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = mock.MagicMock()
else:
    pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = None

import torchtitan_kernels
from torchtitan.components.checkpointer.base import ModelWrapper
from torchtitan.models import deepseek_v3, gpt_oss, llama3, qwen3
from torchtitan.models.common import ComplexRoPE, CosSinRoPE, Embedding, Linear, RMSNorm, attention

__all__ = ["LRSchedulersContainer", "ModelWrapper", "build", "logits", "optimizers"]

if IS_0_3:
    from torchtitan.components.optimizer import LRSchedulersContainer, OptimizersContainer, ParamGroupConfig

    attention.FlexAttention._compiled_flex_attn = torchtitan_kernels.attend
    LENGTH, SIGMOID = "max_seq_len", "sigmoid"
    ONE_RANK, EXPERTS_ON_ONE_RANK = {}, {"moe_comm_backend": "standard", "non_blocking_capacity_factor": None}
else:
    from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer
    from torchtitan.models.common.activation import Sigmoid

    attention.FlexInnerAttention._compiled_flex_attn = torchtitan_kernels.attend
    LENGTH, SIGMOID = "max_context_length", Sigmoid.Config()
    ONE_RANK, EXPERTS_ON_ONE_RANK = {"enable_sp": False}, {"enable_ep": False}


def build(config, scaling):
    width, vocabulary, epsilon = config["hidden_size"], config["vocab_size"], config["rms_norm_eps"]
    length = {LENGTH: config["max_position_embeddings"]}
    rope = {"dim": config.get("qk_rope_head_dim", config["head_dim"]), "theta": config["rope_theta"]}
    sizes = {"n_layers": config["num_hidden_layers"], "dim": width, "attn_backend": "flex"} | ONE_RANK
    family, build_layers = FAMILIES.get(config["model_type"], FAMILIES["llama"])
    layers = build_layers(config, sizes, rope | length | scaling)
    for layer in layers:
        # The layer builders take no epsilon.
        inner_norms = (getattr(layer.attention, name, None) for name in ("qk_norm", "q_norm", "kv_norm"))
        for norm in filter(None, (layer.attention_norm, layer.ffn_norm, *inner_norms)):
            norm.eps = epsilon
    return family.Config(
        dim=width,
        vocab_size=vocabulary,
        enable_weight_tying=config["tie_word_embeddings"],
        tok_embeddings=Embedding.Config(num_embeddings=vocabulary, embedding_dim=width),
        layers=layers,
        norm=RMSNorm.Config(normalized_shape=width, eps=epsilon),
        lm_head=Linear.Config(in_features=width, out_features=vocabulary),
        **({} if IS_0_3 else length),
    ).build()


def flavors(package):
    """The module with the builders of a family's stock models."""
    return package if IS_0_3 else package.flavors


def heads(config):
    return {"n_heads": config["num_attention_heads"], "n_kv_heads": config["num_key_value_heads"]}


def llama_layers(config, sizes, rope):
    return flavors(llama3)._build_llama3_layers(
        **sizes, **heads(config), hidden_dim=config["intermediate_size"], rope=ComplexRoPE.Config(**rope)
    )


def qwen3_layers(config, sizes, rope):
    sizes = sizes | heads(config) | {"head_dim": config["head_dim"], "rope": CosSinRoPE.Config(**rope)}
    if config["model_type"] == "qwen3":
        return flavors(qwen3)._build_qwen3_layers(**sizes, hidden_dim=config["intermediate_size"])
    layers = flavors(qwen3)._build_qwen3_moe_layers(
        **sizes,
        **EXPERTS_ON_ONE_RANK,
        moe_hidden_dim=config["moe_intermediate_size"],
        num_experts=config["num_experts"],
        top_k=config["num_experts_per_tok"],
    )
    for layer in layers:
        (layer.moe if IS_0_3 else layer.feed_forward).router.route_norm = config["norm_topk_prob"]
    return layers


def deepseek_layers(config, sizes, rope):
    return flavors(deepseek_v3)._build_dsv3_layers(
        **sizes,
        **EXPERTS_ON_ONE_RANK,
        **{
            name: config[name]
            for name in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        },
        q_lora_rank=config["q_lora_rank"] or 0,
        n_heads=config["num_attention_heads"],
        rope=ComplexRoPE.Config(**rope),
        mscale=(config.get("rope_scaling") or {}).get("mscale_all_dim", 0.0),
        n_dense_layers=config["first_k_dense_replace"],
        dense_hidden_dim=config["intermediate_size"],
        moe_hidden_dim=config["moe_intermediate_size"],
        num_experts=config["n_routed_experts"],
        num_shared_experts=config["n_shared_experts"],
        router_top_k=config["num_experts_per_tok"],
        router_score_func=SIGMOID,
        router_num_expert_groups=config["n_group"],
        router_num_limited_groups=config["topk_group"],
        router_route_scale=config["routed_scaling_factor"],
        router_route_norm=config["norm_topk_prob"],
    )


def gpt_oss_layers(config, sizes, rope):
    rope = CosSinRoPE.Config(**rope)
    layers = flavors(gpt_oss)._build_gptoss_layers(
        **sizes,
        **EXPERTS_ON_ONE_RANK,
        rope=rope,
        hidden_dim=config["intermediate_size"],
        num_experts=config["num_local_experts"],
        top_k=config["num_experts_per_tok"],
        # As in the stock models. It decides whether a checkpoint has a bias that balances the experts' load.
        load_balance_coeff=1e-3 if IS_0_3 else None,
    )
    for index, (layer, kind) in enumerate(zip(layers, config["layer_types"], strict=True)):
        # The layer builder has the released models' heads, window and limit built in.
        layer.attention = flavors(gpt_oss)._make_gptoss_attn_config(
            **heads(config),
            **ONE_RANK,
            dim=sizes["dim"],
            layer_id=index,
            attn_backend=sizes["attn_backend"],
            head_dim=config["head_dim"],
            sliding_window_size=config["sliding_window"] if kind == "sliding_attention" else None,
            rope=rope,
        )
        if IS_0_3:
            layer.moe.routed_experts.inner_experts.swiglu_limit = config["swiglu_limit"]
        else:
            layer.feed_forward.routed_experts.activation_fn.swiglu_limit = config["swiglu_limit"]
    return layers


FAMILIES = {
    "llama": (llama3.Llama3Model, llama_layers),
    "qwen3": (qwen3.Qwen3Model, qwen3_layers),
    "qwen3_moe": (qwen3.Qwen3Model, qwen3_layers),
    "deepseek_v3": (deepseek_v3.DeepSeekV3Model, deepseek_layers),
    "gpt_oss": (gpt_oss.GptOssModel, gpt_oss_layers),
}


def logits(model, tokens):
    positions = torch.arange(len(tokens))
    if IS_0_3:
        masks = model.get_attention_masks(positions[None])
        return model(tokens[None], positions=positions[None], attention_masks=masks)[0]
    masks = model._get_attention_metadata(positions=positions)
    return model(tokens, positions=positions, attention_metadata=masks)


def optimizers(model):
    if IS_0_3:
        group = ParamGroupConfig(pattern=".*", optimizer_name="AdamW", optimizer_kwargs={"lr": 1e-3})
        config = OptimizersContainer.Config(param_groups=[group], implementation="for-loop")
    else:
        config = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1e-3, fused=False)])
    return config.build(model_parts=[model])


def ema(model, decay):
    from torchtitan.components.optim.ema import EMA

    return EMA.Config(decays=[decay]).build(model_parts=[model])
