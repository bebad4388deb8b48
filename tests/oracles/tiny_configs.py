"""The configs of tiny models of every family that has a built-in table."""

_SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 192,
    "vocab_size": 300,
    "max_position_embeddings": 256,
    "hidden_act": "silu",
    # Neither is any library's default, so one that is lost on the way shows in the logits.
    "rms_norm_eps": 1e-4,
    "rope_theta": 50000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "dtype": "float32",
}
_LLAMA3_ROTARY = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def _family(name, architecture, **settings):
    config = {"model_type": name, "architectures": [f"{architecture}ForCausalLM"]} | _SIZES | settings
    return {name: config, f"{name}_tied": config | {"tie_word_embeddings": True}}


CONFIGS = {
    **_family("llama", "Llama"),
    **_family("mistral", "Mistral", sliding_window=None),
    **_family("qwen2", "Qwen2"),
    **_family("qwen3", "Qwen3", num_attention_heads=8, head_dim=32),
    **_family("mixtral", "Mixtral", num_local_experts=4, num_experts_per_tok=2),
    **_family(
        "qwen3_moe",
        "Qwen3Moe",
        head_dim=64,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=48,
        norm_topk_prob=True,
    ),
}
UNTIED = [name for name in CONFIGS if not name.endswith("_tied")]
TIED = [f"{name}_tied" for name in UNTIED]
CONFIGS |= {
    "llama_biases": CONFIGS["llama"] | {"attention_bias": True, "mlp_bias": True},
    "llama_attention_bias": CONFIGS["llama"] | {"attention_bias": True},
    "llama_5_layers": CONFIGS["llama"] | {"num_hidden_layers": 5},
    "llama_6_heads": CONFIGS["llama"]
    | {"hidden_size": 192, "num_attention_heads": 6, "num_key_value_heads": 3},
    "llama_scaled": CONFIGS["llama"] | {"rope_scaling": _LLAMA3_ROTARY, "max_position_embeddings": 16384},
    "qwen3_attention_bias": CONFIGS["qwen3"] | {"attention_bias": True},
    "mixtral_bfloat16": CONFIGS["mixtral"] | {"dtype": "bfloat16"},
    "qwen3_moe_dense_layer": CONFIGS["qwen3_moe"] | {"mlp_only_layers": [1]},
}
FIRST_FAMILIES = {CONFIGS[name]["model_type"] for name in UNTIED}

_LOCAL_AND_GLOBAL = {"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA = _LOCAL_AND_GLOBAL | {
    "head_dim": 64,
    "query_pre_attn_scalar": 48,
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_activation": "gelu_pytorch_tanh",
    "pad_token_id": 0,
}
# In Gemma 3 and OLMo 3 the rotary settings go by the kind of layer.
_TWO_ROTARIES = {
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50000.0},
        "full_attention": {"rope_type": "default", "rope_theta": 50000.0},
    }
}
_YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 48, "norm_topk_prob": True}
_GROUPED = _ROUTED | {
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
    "moe_layer_freq": 1,
}
_GATED_SHARED = _ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 80}
_LINEAR_ATTENTION = {
    "head_dim": 64,
    "partial_rotary_factor": 0.25,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 4,
    "linear_key_head_dim": 16,
    "linear_num_value_heads": 8,
    "linear_value_head_dim": 24,
}
_TOWER = {"depth": 3, "hidden_size": 64, "intermediate_size": 96, "num_heads": 4, "out_hidden_size": 128}
_TOWER |= {"in_channels": 3, "patch_size": 4, "spatial_merge_size": 2, "temporal_patch_size": 2}
_QWEN_TOKENS = {"image_token_id": 290, "video_token_id": 291}
_QWEN_TOKENS |= {"vision_start_token_id": 292, "vision_end_token_id": 293}


def _with_tower(name, architecture, text_type, text, tower, **settings):
    """A vision-language model, untied and tied."""
    configs = {}
    for suffix, tied in (("", False), ("_tied", True)):
        configs[name + suffix] = {
            "model_type": name,
            "architectures": [f"{architecture}ForConditionalGeneration"],
            "dtype": "float32",
            "tie_word_embeddings": tied,
            "text_config": {"model_type": text_type} | _SIZES | text | {"tie_word_embeddings": tied},
            "vision_config": tower,
        } | settings
    return configs


def _sections(*sections, **settings):
    rotary = {"rope_type": "default", "rope_theta": 50000.0, "mrope_section": list(sections)}
    return {"rope_parameters": rotary | settings}


# SGLang's tower takes the epsilon of the text model.
_QWEN3_VL = {"head_dim": 64, "rms_norm_eps": 1e-6} | _sections(12, 10, 10, mrope_interleaved=True)
_QWEN3_TOWER = _TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
_QWEN3_5 = _LINEAR_ATTENTION | _sections(3, 3, 2, mrope_interleaved=True, partial_rotary_factor=0.25)
_QWEN3_5_TOWER = _QWEN3_TOWER | {"deepstack_visual_indexes": []}
CONFIGS |= {
    **_family("gemma2", "Gemma2", **_GEMMA, attn_logit_softcapping=5.0, final_logit_softcapping=30.0),
    **_family("gemma3_text", "Gemma3", **_GEMMA, **_TWO_ROTARIES),
    **_family("phi3", "Phi3", pad_token_id=0, original_max_position_embeddings=256),
    **_family("olmo2", "Olmo2"),
    **_family("olmo3", "Olmo3", **_LOCAL_AND_GLOBAL, **_TWO_ROTARIES),
    **_family(
        "granite",
        "Granite",
        embedding_multiplier=3.0,
        attention_multiplier=0.125,
        residual_multiplier=0.5,
        logits_scaling=2.0,
    ),
    **_family("smollm3", "SmolLM3", pad_token_id=0, no_rope_layers=[1, 1, 1, 0]),
    **_family("glm4", "Glm4", head_dim=64, attention_bias=True, partial_rotary_factor=0.5, pad_token_id=0),
    **_family(
        "glm4_moe",
        "Glm4Moe",
        **_GROUPED,
        head_dim=64,
        attention_bias=True,
        use_qk_norm=True,
        partial_rotary_factor=0.5,
    ),
    **_family("qwen2_moe", "Qwen2Moe", **_GATED_SHARED),
    **_family(
        "deepseek_v3",
        "DeepseekV3",
        **_GROUPED,
        num_key_value_heads=4,
        q_lora_rank=72,
        kv_lora_rank=40,
        qk_nope_head_dim=24,
        qk_rope_head_dim=16,
        v_head_dim=32,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
        # transformers has this value built in for the norms of the two low ranks.
        rms_norm_eps=1e-6,
    ),
    **_family(
        "gpt_oss",
        "GptOss",
        **_LOCAL_AND_GLOBAL,
        head_dim=64,
        intermediate_size=256,
        num_local_experts=4,
        num_experts_per_tok=2,
        swiglu_limit=7.0,
        rms_norm_eps=1e-5,
        max_position_embeddings=1024,
        attention_bias=True,
        rope_scaling={
            "rope_type": "yarn",
            "factor": 4.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
            "original_max_position_embeddings": 256,
        },
    ),
    **_family("qwen3_next", "Qwen3Next", **_GATED_SHARED, **_LINEAR_ATTENTION),
    **_with_tower(
        "gemma3",
        "Gemma3",
        "gemma3_text",
        _GEMMA | _TWO_ROTARIES,
        {"model_type": "siglip_vision_model", "num_hidden_layers": 3, "hidden_size": 64}
        | {"intermediate_size": 96, "num_attention_heads": 4, "image_size": 16, "patch_size": 4}
        # SGLang has this activation built in.
        | {"vision_use_head": False, "hidden_act": "quick_gelu"},
        mm_tokens_per_image=4,
        image_token_index=290,
        boi_token_index=292,
        eoi_token_index=293,
    ),
    **_with_tower(
        "qwen2_5_vl",
        "Qwen2_5_VL",
        "qwen2_5_vl_text",
        _sections(4, 6, 6),
        _TOWER | {"window_size": 16, "fullatt_block_indexes": [2]},
        **_QWEN_TOKENS,
    ),
    **_with_tower("qwen3_vl", "Qwen3VL", "qwen3_vl_text", _QWEN3_VL, _QWEN3_TOWER, **_QWEN_TOKENS),
    **_with_tower("qwen3_5", "Qwen3_5", "qwen3_5_text", _QWEN3_5, _QWEN3_5_TOWER, **_QWEN_TOKENS),
    **_with_tower(
        "qwen3_5_moe",
        "Qwen3_5Moe",
        "qwen3_5_moe_text",
        _QWEN3_5 | _GATED_SHARED,
        _QWEN3_5_TOWER,
        **_QWEN_TOKENS,
    ),
}
CONFIGS |= {
    "deepseek_v3_one_query_matrix": CONFIGS["deepseek_v3"] | {"q_lora_rank": None},
    "deepseek_v3_yarn": CONFIGS["deepseek_v3"] | {"rope_scaling": _YARN, "max_position_embeddings": 163840},
    "qwen3_moe_unnormalised": CONFIGS["qwen3_moe"] | {"norm_topk_prob": False},
    "granite_biases": CONFIGS["granite"] | {"attention_bias": True, "mlp_bias": True},
    "smollm3_biases": CONFIGS["smollm3"] | {"attention_bias": True, "mlp_bias": True},
    "gemma2_biases": CONFIGS["gemma2_tied"] | {"attention_bias": True},
    "olmo2_biases": CONFIGS["olmo2"] | {"attention_bias": True},
    "qwen2_moe_dense_layer": CONFIGS["qwen2_moe"] | {"mlp_only_layers": [1]},
    "qwen2_5_vl_odd_tower": CONFIGS["qwen2_5_vl"]
    | {"vision_config": CONFIGS["qwen2_5_vl"]["vision_config"] | {"intermediate_size": 100}},
    "glm4_moe_plain_attention": CONFIGS["glm4_moe"] | {"attention_bias": False, "use_qk_norm": False},
}


def _lacking(name, *fields):
    """In its text model's part, if it has one."""
    config = CONFIGS[name]
    text = {"text_config": _lacking_in(config["text_config"], fields)} if "text_config" in config else {}
    return {f"{name}_lacking": (config if text else _lacking_in(config, fields)) | text}


def _lacking_in(config, fields):
    return {field: value for field, value in config.items() if field not in fields}


# As transformers may save them. The servers cannot start from these, but must from what we publish.
LACKING = {
    **_lacking("gemma2_tied", "hidden_act"),
    **_lacking("deepseek_v3", "topk_method", "scoring_func", "moe_layer_freq"),
    **_lacking("qwen3_next", "full_attention_interval"),
    **_lacking("qwen3_5_tied", "full_attention_interval", "tie_word_embeddings"),
}
CONFIGS |= LACKING
