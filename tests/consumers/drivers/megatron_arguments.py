"""The `args` that Megatron-LM 0.16 would parse and save for a model, from its config.json and a mesh."""

import argparse
import dataclasses
import json
import math
from pathlib import Path

import torch
from megatron.core.enums import ModelType
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.enums import AttnBackend

VOCABULARY_MULTIPLE = 128
# Every run saves both groups, whatever its model. The experts' flags are generated from the config's fields.
EXPERT_DEFAULTS = {"num_experts": None} | {
    field.name: field.default
    for field in dataclasses.fields(TransformerConfig)
    if field.name.startswith("moe_") and field.name != "moe_token_dropping"
}
LATENT_DEFAULTS = {
    "q_lora_rank": None,
    "kv_lora_rank": 32,
    "qk_head_dim": 128,
    "qk_pos_emb_head_dim": 64,
    "v_head_dim": 128,
    "rope_type": None,
    "rotary_scaling_factor": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
    "cache_mla_latents": False,
}


def world_size(run):
    """The fewest ranks that hold both a stage's attention and its experts, which share those ranks."""
    return run["pp"] * math.lcm(run["tp"], run["etp"] * run["ep"])


def training_arguments(config_path, run):
    """The `args` of a Megatron-LM run that trains this model on this mesh."""
    config = json.loads(Path(config_path).read_text())
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope_type = scaling_type(rope)
    latent = config["model_type"] == "deepseek_v3"
    if rope_type not in ("default", "yarn" if latent else "llama3"):
        raise ValueError(f"{config_path}: this driver cannot build rotary scaling of type {rope_type}")
    heads = config["num_attention_heads"]
    groups = config.get("num_key_value_heads") or heads
    multiple = VOCABULARY_MULTIPLE * run["tp"]
    virtual_stages = run["vpp"] if run["vpp"] > 1 else None
    head_width = config["v_head_dim"] if latent else config.get("head_dim")
    return argparse.Namespace(
        num_layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        ffn_hidden_size=config["intermediate_size"],
        num_attention_heads=heads,
        group_query_attention=groups != heads,
        # Without grouped queries Megatron-LM ignores this field and leaves it at its default.
        num_query_groups=groups if groups != heads else 1,
        kv_channels=head_width or config["hidden_size"] // heads,
        vocab_size=config["vocab_size"],
        padded_vocab_size=math.ceil(config["vocab_size"] / multiple) * multiple,
        make_vocab_size_divisible_by=VOCABULARY_MULTIPLE,
        untie_embeddings_and_output_weights=not config.get("tie_word_embeddings", False),
        swiglu=True,
        squared_relu=False,
        normalization="RMSNorm",
        # Up to Megatron-LM 0.15 these two were named norm_epsilon and apply_layernorm_1p.
        layernorm_epsilon=config["rms_norm_eps"],
        layernorm_zero_centered_gamma=False,
        apply_residual_connection_post_layernorm=False,
        qk_layernorm=latent or config["model_type"] in ("qwen3", "qwen3_moe"),
        attention_output_gate=False,
        multi_latent_attention=latent,
        add_bias_linear=config.get("mlp_bias", False),
        add_qkv_bias=config["model_type"] == "qwen2",
        mtp_num_layers=None,
        position_embedding_type="rope",
        add_position_embedding=True,
        max_position_embeddings=config["max_position_embeddings"],
        seq_length=config["max_position_embeddings"],
        rotary_base=int(rope.get("rope_theta") or config.get("rope_theta", 10000)),
        rotary_percent=1.0,
        rotary_interleaved=False,
        rotary_seq_len_interpolation_factor=None,
        use_rope_scaling=rope_type == "llama3",
        rope_scaling_factor=rope["factor"] if rope_type == "llama3" else 8.0,
        tensor_model_parallel_size=run["tp"],
        pipeline_model_parallel_size=run["pp"],
        virtual_pipeline_model_parallel_size=virtual_stages,
        num_virtual_stages_per_pipeline_rank=virtual_stages,
        num_layers_per_virtual_pipeline_stage=None,
        pipeline_model_parallel_layout=None,
        account_for_embedding_in_pipeline_split=False,
        account_for_loss_in_pipeline_split=False,
        expert_model_parallel_size=run["ep"],
        expert_tensor_parallel_size=run["etp"],
        context_parallel_size=1,
        sequence_parallel=False,
        world_size=world_size(run),
        data_parallel_size=world_size(run) // (run["tp"] * run["pp"]),
        decoder_first_pipeline_num_layers=run.get("first_stage_layers"),
        decoder_last_pipeline_num_layers=None,
        transformer_impl=run["spec"],
        attention_backend=AttnBackend.auto,
        model_type=ModelType.encoder_or_decoder,
        params_dtype=torch.float32,
        bf16=False,
        fp16=False,
        **EXPERT_DEFAULTS | expert_arguments(config),
        **LATENT_DEFAULTS | (latent_arguments(config, rope) if latent else {}),
    )


def expert_arguments(config):
    family, layers = config["model_type"], range(config["num_hidden_layers"])
    if family == "mixtral":
        sparse = [True for _ in layers]
        arguments = {"num_experts": config["num_local_experts"]}
    elif family == "qwen3_moe":
        step, dense = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or []
        sparse = [(layer + 1) % step == 0 and layer not in dense for layer in layers]
        arguments = {
            "num_experts": config.get("num_experts") or config["num_local_experts"],
            # A softmax over the chosen experts equals one over all, normalized after the choice.
            "moe_router_pre_softmax": not config.get("norm_topk_prob", False),
        }
    elif family == "deepseek_v3":
        sparse = [layer >= config["first_k_dense_replace"] for layer in layers]
        arguments = deepseek_expert_arguments(config)
    else:
        return {}
    return arguments | {
        "moe_layer_freq": 1 if all(sparse) else [int(is_sparse) for is_sparse in sparse],
        "moe_ffn_hidden_size": config.get("moe_intermediate_size", config["intermediate_size"]),
        "moe_router_topk": config["num_experts_per_tok"],
    }


def deepseek_expert_arguments(config):
    chosen, groups, chosen_groups = config["num_experts_per_tok"], config["n_group"], config["topk_group"]
    if config["norm_topk_prob"] != (chosen > 1):
        raise ValueError("Megatron normalizes sigmoid scores exactly when it chooses several experts")
    if chosen_groups < groups and chosen // chosen_groups != 2:
        raise ValueError(f"Megatron scores a group by its {chosen // chosen_groups} best experts, not by two")
    shared_width = config["n_shared_experts"] * config["moe_intermediate_size"]
    return {
        "num_experts": config["n_routed_experts"],
        "moe_shared_expert_intermediate_size": shared_width or None,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_load_balancing_type": "seq_aux_loss",
        "moe_router_topk_scaling_factor": config["routed_scaling_factor"],
        "moe_router_num_groups": groups,
        "moe_router_group_topk": chosen_groups,
        "moe_router_dtype": "fp32",
    }


def latent_arguments(config, rope):
    arguments = {
        "q_lora_rank": config["q_lora_rank"],
        "kv_lora_rank": config["kv_lora_rank"],
        "qk_head_dim": config["qk_nope_head_dim"],
        "qk_pos_emb_head_dim": config["qk_rope_head_dim"],
        "v_head_dim": config["v_head_dim"],
    }
    if scaling_type(rope) == "default":
        return arguments | {"rope_type": "rope"}
    for name in ("original_max_position_embeddings", "beta_fast", "beta_slow"):
        fixed = getattr(MLATransformerConfig, name)
        if rope.get(name, fixed) != fixed:
            raise ValueError(f"Megatron-LM has no flag for YaRN's {name}, which is always {fixed}")
    return arguments | {
        "rope_type": "yarn",
        "rotary_scaling_factor": float(rope["factor"]),
        "mscale": rope.get("mscale", 1.0),
        "mscale_all_dim": rope.get("mscale_all_dim", 0.0),
    }


def scaling_type(rope):
    return rope.get("rope_type") or rope.get("type", "default")
