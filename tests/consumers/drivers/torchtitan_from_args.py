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

from torchtitan.components.checkpoint import ModelWrapper
from torchtitan.models import llama3, qwen3
from torchtitan.models.llama3.model.args import RoPEScalingArgs

__all__ = ["ModelWrapper", "build", "logits"]


def build(config, scaling):
    sizes = {
        "dim": config["hidden_size"],
        "n_layers": config["num_hidden_layers"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "vocab_size": config["vocab_size"],
        "norm_eps": config["rms_norm_eps"],
        "rope_theta": config["rope_theta"],
        "max_seq_len": config["max_position_embeddings"],
    }
    if config["model_type"] == "qwen3":
        args = qwen3.Qwen3ModelArgs(
            **sizes,
            head_dim=config["head_dim"],
            hidden_dim=config["intermediate_size"],
            enable_weight_tying=config["tie_word_embeddings"],
        )
        return qwen3.Qwen3Model(args)
    args = llama3.TransformerModelArgs(
        **sizes,
        # The MLP's width cannot be given, so a small one is rounded up to it.
        ffn_dim_multiplier=0.1,
        multiple_of=config["intermediate_size"],
        rope_scaling_args=RoPEScalingArgs(**scaling or {"scaling_factor": 1.0}),
    )
    return llama3.Transformer(args)


def logits(model, tokens):
    return model(tokens[None])[0]
