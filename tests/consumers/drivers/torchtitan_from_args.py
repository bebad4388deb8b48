"""The models of torchtitan 0.2, each built from one flat record of arguments."""

# ruff: noqa: E402

import sys
from unittest import mock

# Every model imports the data pipeline, the loggers and the experts' Triton kernels. None is called.
for unused in (
    "components.dataloader",
    "components.metrics",
    "components.validate",
    "hf_datasets.text_datasets",
    "models.moe.kernels",
):
    sys.modules[f"torchtitan.{unused}"] = mock.MagicMock()
sys.modules["tokenizers"] = mock.MagicMock()

import torch
import torchtitan_kernels
from torchtitan.components.checkpoint import ModelWrapper
from torchtitan.components.lr_scheduler import LRSchedulersContainer
from torchtitan.components.optimizer import OptimizersContainer
from torchtitan.models import attention, deepseek_v3, gpt_oss, llama3, qwen3
from torchtitan.models.llama3.model.args import RoPEScalingArgs
from torchtitan.models.moe import MoEArgs

__all__ = ["LRSchedulersContainer", "ModelWrapper", "build", "logits", "optimizers"]

attention.FlexAttentionWrapper._compiled_flex_attn = torchtitan_kernels.attend


def build(config, scaling):
    sizes = {
        "dim": config["hidden_size"],
        "n_layers": config["num_hidden_layers"],
        "n_heads": config["num_attention_heads"],
        "vocab_size": config["vocab_size"],
        "norm_eps": config["rms_norm_eps"],
        "rope_theta": config["rope_theta"],
        "max_seq_len": config["max_position_embeddings"],
    }
    return BUILDERS.get(config["model_type"], build_llama)(config, sizes, scaling)


def experts(config, **settings):
    # Without the grouped product, which needs a Triton kernel for its padding, torchtitan loops over experts.
    top_k = config["num_experts_per_tok"]
    return MoEArgs(top_k=top_k, score_before_experts=False, use_grouped_mm=False, **settings)


def build_llama(config, sizes, scaling):
    scaling = {name: value for name, value in scaling.items() if name != "scaling"}
    args = llama3.TransformerModelArgs(
        **sizes,
        n_kv_heads=config["num_key_value_heads"],
        # The MLP's width cannot be given, so a small one is rounded up to it.
        ffn_dim_multiplier=0.1,
        multiple_of=config["intermediate_size"],
        rope_scaling_args=RoPEScalingArgs(**scaling or {"scaling_factor": 1.0}),
    )
    return llama3.Transformer(args)


def build_qwen3(config, sizes, scaling):
    args = qwen3.Qwen3ModelArgs(
        **sizes,
        n_kv_heads=config["num_key_value_heads"],
        head_dim=config["head_dim"],
        hidden_dim=config["intermediate_size"],
        enable_weight_tying=config["tie_word_embeddings"],
    )
    if config["model_type"] == "qwen3_moe":
        args.moe_enabled = True
        args.moe_inter_dim = config["moe_intermediate_size"]
        args.moe_args = experts(
            config,
            num_experts=config["num_experts"],
            num_shared_experts=0,
            score_func="softmax",
            route_norm=config["norm_topk_prob"],
        )
    return qwen3.Qwen3Model(args)


def build_deepseek(config, sizes, scaling):
    # YaRN is on exactly when the sequences are longer than the original ones.
    yarn = {"original_seq_len": sizes["max_seq_len"]}
    if scaling:
        yarn = {name: scaling[name] for name in ("original_seq_len", "rope_factor", "beta_fast", "beta_slow")}
        yarn["mscale"] = config["rope_scaling"].get("mscale_all_dim", 0.0)
    args = deepseek_v3.DeepSeekV3ModelArgs(
        **sizes,
        **yarn,
        **{
            name: config[name]
            for name in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        },
        q_lora_rank=config["q_lora_rank"] or 0,
        n_dense_layers=config["first_k_dense_replace"],
        inter_dim=config["intermediate_size"],
        moe_inter_dim=config["moe_intermediate_size"],
        moe_args=experts(
            config,
            num_experts=config["n_routed_experts"],
            num_shared_experts=config["n_shared_experts"],
            num_expert_groups=config["n_group"],
            num_limited_groups=config["topk_group"],
            score_func="sigmoid",
            route_norm=config["norm_topk_prob"],
            route_scale=config["routed_scaling_factor"],
        ),
    )
    # The trainer copies this from its job's settings.
    args.moe_impl = "standard"
    return deepseek_v3.DeepSeekV3Model(args)


def build_gpt_oss(config, sizes, scaling):
    args = gpt_oss.GptOssModelArgs(
        **sizes,
        n_kv_heads=config["num_key_value_heads"],
        head_dim=config["head_dim"],
        sliding_window_size=config["sliding_window"],
        original_seq_len=scaling["original_seq_len"],
        rope_factor=scaling["rope_factor"],
        ntk_alpha=scaling["beta_slow"],
        ntk_beta=scaling["beta_fast"],
        swiglu_limit=config["swiglu_limit"],
        moe_inter_dim=config["intermediate_size"],
        moe_args=experts(
            config,
            num_experts=config["num_local_experts"],
            num_shared_experts=0,
            score_func="softmax",
            route_norm=True,
            gate_bias=True,
        ),
    )
    # Its layers are made in bfloat16, whatever the run's dtype.
    return gpt_oss.GptOssModel(args).float()


BUILDERS = {
    "qwen3": build_qwen3,
    "qwen3_moe": build_qwen3,
    "deepseek_v3": build_deepseek,
    "gpt_oss": build_gpt_oss,
}


def logits(model, tokens):
    if isinstance(model, gpt_oss.GptOssModel):
        return model(tokens[None], model.get_attention_masks(tokens[None], tokenizer=None))[0]
    return model(tokens[None])[0]


def optimizers(model):
    return OptimizersContainer([model], torch.optim.AdamW, {"lr": 1e-3})
