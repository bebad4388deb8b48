"""Load and save checkpoints with torchtitan's own Llama 3 and Qwen3 models, on a CPU, in one process.

Usage: run_torchtitan.py JOBS.json, where the file holds {"tokens": [5, 17], "jobs": [...]} and a job is
one of

    {"do": "logits", "config": CONFIG_JSON, "model": DCP_FOLDER, "out": FILE}
    {"do": "save", "config": CONFIG_JSON, "out": DCP_FOLDER, "logits": FILE}
    {"do": "meta_logits", "config": CONFIG_JSON, "model": PTH_FILE, "out": FILE}

Only the model's sizes come from Hugging Face's config.json, so a converter is judged by the logits alone.
"""

# ruff: noqa: E402

import json
import math
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

# The Triton kernels of mixture-of-experts layers are imported with every model, and dense ones call none.
sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = mock.MagicMock()

import torch
import torch.distributed.checkpoint as dcp
from torchtitan.components.checkpointer.base import ModelWrapper
from torchtitan.models import llama3, qwen3
from torchtitan.models.common import ComplexRoPE, CosSinRoPE, Embedding, Linear, RMSNorm
from torchtitan.models.common.attention import ScaledDotProductAttention


def rotary_settings(config):
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    settings = {
        "dim": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        "max_seq_len": config["max_position_embeddings"],
        "theta": rope.get("rope_theta") or config.get("rope_theta", 10000.0),
    }
    rope_type = rope.get("rope_type", "default")
    if rope_type == "llama3":
        shared = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        settings |= {"scaling": "llama", "scaling_factor": rope["factor"]} | {
            key: rope[key] for key in shared
        }
    elif rope_type != "default":
        raise ValueError(f"this driver cannot build rotary scaling of type {rope_type}")
    return settings


def build(config_path):
    config = json.loads(Path(config_path).read_text())
    width, vocabulary, epsilon = config["hidden_size"], config["vocab_size"], config["rms_norm_eps"]
    rope = rotary_settings(config)
    sizes = {
        "n_layers": config["num_hidden_layers"],
        "dim": width,
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config.get("num_key_value_heads") or config["num_attention_heads"],
        "hidden_dim": config["intermediate_size"],
        "attn_backend": "flex",
    }
    if config["model_type"] == "llama":
        family = llama3.Llama3Model
        layers = llama3._build_llama3_layers(**sizes, rope=ComplexRoPE.Config(**rope))
    elif config["model_type"] == "qwen3":
        family = qwen3.Qwen3Model
        layers = qwen3._build_qwen3_layers(**sizes, head_dim=rope["dim"], rope=CosSinRoPE.Config(**rope))
    else:
        raise ValueError(f"{config_path}: torchtitan has no model of type {config['model_type']}")
    for layer in layers:
        # Flex attention must be compiled; torchtitan's plain causal attention computes the same.
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
        # The layer builders take no epsilon.
        for norm in filter(None, (layer.attention_norm, layer.ffn_norm, layer.attention.qk_norm)):
            norm.eps = epsilon
    model = family.Config(
        dim=width,
        vocab_size=vocabulary,
        enable_weight_tying=config.get("tie_word_embeddings", False),
        tok_embeddings=Embedding.Config(num_embeddings=vocabulary, embedding_dim=width),
        layers=layers,
        norm=RMSNorm.Config(normalized_shape=width, eps=epsilon),
        lm_head=Linear.Config(in_features=width, out_features=vocabulary),
    ).build()
    # Whatever a load leaves untouched shows in the logits.
    for parameter in model.parameters():
        parameter.fill_(math.nan)
    return model.eval()


def randomize(model):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.copy_(0.1 * torch.randn(parameter.shape, generator=generator) + ("norm" in name))


def load(model, folder):
    """Load as torchtitan's checkpointer does, but refuse the keys that it would pass over."""
    wrapper = ModelWrapper(model)
    state = wrapper.state_dict()
    if unread := dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.keys() - state.keys():
        raise ValueError(f"{folder} has {sorted(unread)} in excess")
    dcp.load(state, checkpoint_id=folder)
    wrapper.load_state_dict(state)


def load_meta(model, path):
    """Load Meta's tensors unchanged, under the two names that torchtitan has changed since it shared them."""
    state = {}
    for key, tensor in torch.load(path).items():
        key = re.sub(r"\.attention\.(w[qkv])\.", r".attention.qkv_linear.\1.", key)
        state["lm_head.weight" if key == "output.weight" else key] = tensor
    model.load_state_dict(state, strict=True)


def write_logits(model, tokens, path):
    logits = model(torch.tensor([tokens]), positions=torch.arange(len(tokens))[None])
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(logits[0].float().clone(), path)


@torch.no_grad()
def main(run):
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    loaders = {"logits": load, "meta_logits": load_meta}
    for job in run["jobs"]:
        model = build(job["config"])
        if job["do"] == "save":
            randomize(model)
            write_logits(model, run["tokens"], job["logits"])
            dcp.save(ModelWrapper(model).state_dict(), checkpoint_id=job["out"])
        else:
            loaders[job["do"]](model, job["model"])
            write_logits(model, run["tokens"], job["out"])


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
