"""Tiny models of every family, with the same bytes on any machine and under any version of any library."""

import functools
import hashlib
import json
import math

import numpy
import torch

from tests import checkpoints
from tests.oracles.tiny_configs import CONFIGS, FIRST_FAMILIES


def state(name):
    """The tensors under the names of the Hub's checkpoints, with one key for each expert's matrix."""
    return state_of(CONFIGS[name])


def state_of(config):
    dtype = getattr(torch, config["dtype"])
    shapes = _shapes(config) if config["model_type"] in FIRST_FAMILIES else _saved_shapes(json.dumps(config))
    return {key: values(key, shape).to(dtype) for key, shape in shapes.items()}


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


def values(key, shape):
    """A hash of the key, read as fractions within 1/8 of 0 (of 1 for a norm), all exact in float32."""
    stream = hashlib.shake_128(key.encode()).digest(2 * math.prod(shape))
    integers = numpy.frombuffer(stream, "<i2").astype(numpy.float32)
    numbers = torch.from_numpy(integers).reshape(shape) / 2**18 + ("norm" in key)
    # SGLang keeps these in bfloat16 in any model.
    return numbers.bfloat16().float() if key.endswith(".sinks") else numbers


@functools.cache
def _saved_shapes(config_text):
    """Those that `save_pretrained` would write."""
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    config = json.loads(config_text)
    with torch.device("meta"):
        model_class = getattr(transformers, config["architectures"][0])
        model = model_class(transformers.CONFIG_MAPPING[config["model_type"]].from_dict(config))
    live = {key: value for key, value in model.state_dict().items() if key not in model.all_tied_weights_keys}
    # The released Gemma 3 has this prefix, which a model that is built from a config is saved without.
    saved = revert_weight_conversion(model, live)
    return {key.replace("vision_tower.", "vision_tower.vision_model."): saved[key].shape for key in saved}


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
