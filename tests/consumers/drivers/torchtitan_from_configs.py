"""The models of torchtitan 0.3 and 0.4, each built from a tree of its modules' configs."""

# ruff: noqa: E402

import importlib.metadata
import sys
from unittest import mock

import torch
from torch.distributed import pipelining

IS_0_3 = importlib.metadata.version("torchtitan").startswith("0.3.")

# Every model imports the experts' code, which dense ones never call. It wants Triton, or a newer torch.
if IS_0_3:
    sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = mock.MagicMock()
else:
    pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = None

from torchtitan.components.checkpointer.base import ModelWrapper
from torchtitan.models import llama3, qwen3
from torchtitan.models.common import ComplexRoPE, CosSinRoPE, Embedding, Linear, RMSNorm, attention

__all__ = ["ModelWrapper", "build", "logits"]


def build(config, scaling):
    width, vocabulary, epsilon = config["hidden_size"], config["vocab_size"], config["rms_norm_eps"]
    length = {"max_seq_len" if IS_0_3 else "max_context_length": config["max_position_embeddings"]}
    rope = {"dim": config["head_dim"], "theta": config["rope_theta"]} | length
    rope |= {"scaling": "llama", **scaling} if scaling else {}
    sizes = {
        "n_layers": config["num_hidden_layers"],
        "dim": width,
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "hidden_dim": config["intermediate_size"],
        "attn_backend": "flex",
    } | ({} if IS_0_3 else {"enable_sp": False})
    if config["model_type"] == "qwen3":
        family, flavors = qwen3.Qwen3Model, qwen3 if IS_0_3 else qwen3.flavors
        layers = flavors._build_qwen3_layers(**sizes, head_dim=rope["dim"], rope=CosSinRoPE.Config(**rope))
    else:
        family, flavors = llama3.Llama3Model, llama3 if IS_0_3 else llama3.flavors
        layers = flavors._build_llama3_layers(**sizes, rope=ComplexRoPE.Config(**rope))
    for layer in layers:
        # The layer builders take no epsilon.
        for norm in filter(None, (layer.attention_norm, layer.ffn_norm, layer.attention.qk_norm)):
            norm.eps = epsilon
        # Flex attention must be compiled. 0.3 has a plain causal attention that computes the same.
        if IS_0_3:
            layer.attention.inner_attention = attention.ScaledDotProductAttention.Config()
    model = family.Config(
        dim=width,
        vocab_size=vocabulary,
        enable_weight_tying=config["tie_word_embeddings"],
        tok_embeddings=Embedding.Config(num_embeddings=vocabulary, embedding_dim=width),
        layers=layers,
        norm=RMSNorm.Config(normalized_shape=width, eps=epsilon),
        lm_head=Linear.Config(in_features=width, out_features=vocabulary),
        **({} if IS_0_3 else length),
    ).build()
    if not IS_0_3:
        for layer in model.layers.values():
            layer.attention.inner_attention.forward = attend
    return model


def attend(query, key, value, *, attention_metadata, **options):
    """Causal attention over [tokens, heads, width], in place of 0.4's flex attention."""
    heads_first = (part.transpose(0, 1) for part in (query, key, value))
    output = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, **options)
    return output.transpose(0, 1)


def logits(model, tokens):
    positions = torch.arange(len(tokens))
    return model(tokens[None], positions=positions[None])[0] if IS_0_3 else model(tokens, positions=positions)
