"""Tiny models of every family, with the same bytes on any machine and under any version of any library."""

import hashlib
import math

import numpy
import torch

from tests import checkpoints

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


def state(name):
    """The tensors under the names of the Hub's checkpoints, with one key for each expert's matrix."""
    config = CONFIGS[name]
    dtype = getattr(torch, config["dtype"])
    return {key: _values(key, shape).to(dtype) for key, shape in _shapes(config).items()}


def stacked_state(name):
    """The same tensors as transformers 5 holds them in memory, with a layer's experts in two keys."""
    config, tensors = CONFIGS[name], state(name)
    block, matrices, experts, _ = _experts(config)
    for layer in _sparse_layers(config):
        old, new = f"{layer}.{block}", f"{layer}.mlp"
        gate, up, down = (
            torch.stack([tensors.pop(f"{old}.experts.{e}.{matrix}.weight") for e in range(experts)])
            for matrix in matrices
        )
        tensors[f"{new}.gate.weight"] = tensors.pop(f"{old}.gate.weight")
        tensors[f"{new}.experts.gate_up_proj"] = torch.cat([gate, up], dim=1)
        tensors[f"{new}.experts.down_proj"] = down
    return tensors


def folder(root, name, stacked=False):
    """The model's folder below `root`, written when it is first asked for."""
    path = root / (f"{name}_stacked" if stacked else name)
    if not path.exists():
        checkpoints.save(stacked_state(name) if stacked else state(name), path / "model.safetensors")
        checkpoints.save_json(CONFIGS[name], path / "config.json")
    return path


def _values(key, shape):
    """A hash of the key, read as fractions within 1/8 of 0 (of 1 for a norm), all exact in float32."""
    stream = hashlib.shake_128(key.encode()).digest(2 * math.prod(shape))
    integers = numpy.frombuffer(stream, "<i2").astype(numpy.float32)
    return torch.from_numpy(integers).reshape(shape) / 2**18 + ("norm" in key)


def _shapes(config):
    dense = config | {"model_type": config["model_type"].removesuffix("_moe")}
    shapes = {key: tensor.shape for key, tensor in checkpoints.llama_state(dense).items()}
    dim = config["hidden_size"]
    for layer in _sparse_layers(config):
        block, matrices, experts, width = _experts(config)
        shapes = {key: shape for key, shape in shapes.items() if not key.startswith(f"{layer}.mlp.")}
        shapes[f"{layer}.{block}.gate.weight"] = (experts, dim)
        for matrix, shape in zip(matrices, [(width, dim), (width, dim), (dim, width)], strict=True):
            shapes |= {f"{layer}.{block}.experts.{e}.{matrix}.weight": shape for e in range(experts)}
    return shapes


def _sparse_layers(config):
    layers = range(config["num_hidden_layers"] if "num_experts_per_tok" in config else 0)
    return [f"model.layers.{i}" for i in layers if i not in config.get("mlp_only_layers", ())]


def _experts(config):
    """The block's name, those of the gate, up and down matrices, the number of experts and their width."""
    if config["model_type"] == "mixtral":
        return (
            "block_sparse_moe",
            ("w1", "w3", "w2"),
            config["num_local_experts"],
            config["intermediate_size"],
        )
    return (
        "mlp",
        ("gate_proj", "up_proj", "down_proj"),
        config["num_experts"],
        config["moe_intermediate_size"],
    )
