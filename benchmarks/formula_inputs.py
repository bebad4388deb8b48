"""Inputs for the formulas' benchmarks, with values like a trained model's.

Usage: formula_inputs.py model OUT LAYERS SEED | adapter OUT LAYERS

The model is a Llama with Cosmos-Predict1-4B's shapes, in a file for each layer.
"""

import json
import math
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.synthetic import COSMOS_4B, llama_config, llama_shapes

RANK = 16


def save_model(folder: Path, layers: int, seed: int) -> None:
    model = COSMOS_4B | {"n_layers": layers}
    shapes, files = llama_shapes(model), dict[str, list[str]]()
    noise = torch.randn(max(map(math.prod, shapes.values())) + len(shapes), generator=torch.manual_seed(seed))
    noise = noise.mul_(0.02).bfloat16()
    for key in shapes:
        number = int(key.split(".")[2]) + 2 if ".layers." in key else 1
        files.setdefault(f"model-{number:05}-of-{layers + 1:05}.safetensors", []).append(key)
    for start, (name, keys) in enumerate(files.items()):
        tensors = {
            key: noise[start : start + math.prod(shapes[key])].view(shapes[key]).clone() for key in keys
        }
        save_file(tensors, folder / name, {"format": "pt"})
    index = {"metadata": {}, "weight_map": {key: name for name, keys in files.items() for key in keys}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = llama_config(model) | {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))


def save_adapter(folder: Path, layers: int) -> None:
    """On every linear layer, as peft saves it."""
    torch.manual_seed(0)
    tensors, modules = {}, set()
    for key, shape in llama_shapes(COSMOS_4B | {"n_layers": layers}).items():
        if key.endswith("_proj.weight"):
            module = key.removesuffix(".weight")
            tensors[f"base_model.model.{module}.lora_A.weight"] = torch.randn(RANK, shape[1]) * 0.02
            tensors[f"base_model.model.{module}.lora_B.weight"] = torch.randn(shape[0], RANK) * 0.02
            modules.add(module.rpartition(".")[2])
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "target_modules": sorted(modules)}
    (folder / "adapter_config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    kind, out, *numbers = sys.argv[1:]
    Path(out).mkdir()
    if kind == "model":
        save_model(Path(out), *map(int, numbers))
    else:
        save_adapter(Path(out), *map(int, numbers))
