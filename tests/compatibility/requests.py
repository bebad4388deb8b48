"""A spread of requests, and what is pinned of each: its fingerprint and the bytes of its files.

The files in sources/ were written once by torch and safetensors, and are never regenerated, because their
sizes are part of the fingerprints. `python -m tests.compatibility.requests` records the goldens of requests
that have none yet. It changes no other.
"""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import shardflow
from shardflow.storage.local import LocalFolder

HERE = Path(__file__).parent
GOLDENS = HERE / "goldens.json"
COPIES = {"split": "rows:0", "replicate": "*"}
NAMED = {"model": "llama/config.json"}

# By name: the source, and the options. A source is a path in sources/, or the name of an earlier request.
REQUESTS = {
    "hf-tp2": ("llama", {"tp": 2}),
    "hf-merged": ("hf-tp2", {}),
    "hf-torch": ("llama", {"format": "torch"}),
    "hf-parts": ("llama", {"max_file_size": "5kB"}),
    "hf-from-parts": ("hf-parts", {"tp": 2, "name": "renamed"}),
    "hf-dcp": ("llama", {"format": "dcp", "tp": 2, "dp_shard": 2}),
    "hf-dcp-whole-mesh": ("qwen3", {"dp_shard": -1, "dp_replicate": 2, "cp": 2, "world_size": 8}),
    "hf-from-dcp": ("hf-dcp", {"format": "safetensors"}),
    "hf-tied": ("qwen3", {"tp": 2}),
    "hf-stacked-experts": ("mixtral", {"layout_option": "experts=stacked"}),
    "hf-deepep-experts": ("qwen3-moe", {"tp": 2, "layout_option": "experts=deepep"}),
    "hf-from-deepep": ("hf-deepep-experts", {"layout": "hf"}),
    "hf-saved-names": ("tied-twice", {"layout": "hf"}),
    "transformers": ("llama", {"layout": "transformers", "tp": 2}),
    "transformers-experts": ("mixtral", {"layout": "transformers", "tp": 2, "ep": 2}),
    "vllm-repeated-heads": ("llama", {"layout": "vllm", "tp": 4}),
    "vllm-stages": ("qwen3", {"layout": "vllm", "tp": 2, "pp": 2}),
    "vllm-biases": ("qwen2", {"layout": "vllm", "tp": 2, "layout_option": "scales=no"}),
    "vllm-experts": ("mixtral", {"layout": "vllm", "tp": 2, "pp": 2, "max_file_size": "8kB"}),
    "vllm-to-hf": ("vllm-experts", {"layout": "hf"}),
    "vllm-to-meta": ("vllm-repeated-heads", {"layout": "meta", "tp": 2}),
    "sglang-stages": ("qwen3", {"layout": "sglang", "tp": 2, "pp": 2}),
    "sglang-experts": ("qwen3-moe", {"layout": "sglang", "tp": 2, "pp": 2}),
    "sglang-to-vllm": ("sglang-experts", {"layout": "vllm", "tp": 2}),
    "meta-columns": ("mistral", {"layout": "meta", "tp": 2, "layout_option": "embedding=columns"}),
    "meta-repeated-heads": ("llama", {"layout": "meta", "tp": 4, "layout_option": "kv_heads=repeat"}),
    "meta-to-hf": ("meta-ranks", {"layout": "hf"}),
    "torchtitan": ("llama", {"layout": "torchtitan", "tp": 2, "dp_shard": 2, "pp": 2}),
    "torchtitan-older": ("qwen3", {"layout": "torchtitan", "layout_option": "names=older"}),
    "torchtitan-fused": ("llama", {"layout": "torchtitan", "tp": 2, "layout_option": "names=fused"}),
    "torchtitan-to-megatron": ("torchtitan-fused", {"layout": "megatron", "tp": 2}),
    "megatron": ("qwen2", {"layout": "megatron", "tp": 2, "pp": 2}),
    "megatron-tied": ("qwen3", {"layout": "megatron"}),
    "megatron-to-hf": ("megatron", {"layout": "hf"}),
    "megatron-ranks-to-hf": ("megatron-ranks", {"layout": "hf"}),
    "megatron-experts": ("mixtral", {"layout": "megatron", "tp": 2, "ep": 2}),
    "megatron-expert-ranks": ("qwen3-moe", {"layout": "megatron", "format": "torch", "pp": 2, "ep": 2}),
    "vllm-dealt-experts": ("mixtral", {"layout": "vllm", "tp": 2, "ep": 2}),
    "cosmos-diffusion": ("diffusion/model.pt", {"layout": "cosmos-diffusion", "tp": 2}),
    "cosmos-diffusion-merged": ("cosmos-diffusion", {}),
    "diffusion-as-plain": ("diffusion/model.pt", {}),
    "diffusion-cut-by-hand": ("diffusion/model.pt", {"tp": 2, "split": "*layer1.weight:0", "replicate": "*"}),
    "cosmos-tp2": ("cosmos/model.pt", {"tp": 2}),
    "cosmos-numbered": ("cosmos/model.pt", {"layout_option": "files=numbered"}),
    "cosmos-safetensors": ("cosmos-tp2", {"format": "safetensors"}),
    "cosmos-te": ("cosmos/model.pt", {"layout": "cosmos-te", "tp": 2}),
    "cosmos-te-rope-v1": (
        "cosmos/model.pt",
        {"layout": "cosmos-te", "tp": 2, "layout_option": ["rope=v1", "qk_norm=reorder"]},
    ),
    "cosmos-te-to-cosmos": ("cosmos-te-rope-v1", {"layout": "cosmos"}),
    "cast-bfloat16": ("llama", {"tp": 2, "dtype": "bfloat16", "keep_dtype": "*norm*"}),
    "cast-float16": ("qwen2", {"layout": "vllm", "dtype": "float16"}),
    "cast-float32": ("cosmos/model.pt", {"dtype": "float32"}),
    "cast-float64": ("drifted", {"dtype": "float64", "replicas": "first", **COPIES}),
    "replicas-first": ("drifted", {"replicas": "first", "source_tp": 2, **COPIES}),
    "replicas-mean": ("drifted", {"replicas": "mean", "dtype": "bfloat16", **COPIES}),
    "default-remap": ("training/run.pt", {}),
    "no-default-remap": ("training/run.pt", {"default_remap": False, "format": "safetensors"}),
    "key-rules": ("training/run.pt", {"select": "net", "drop": "*.bias", "rename": r"^fc(\d)=linear\1"}),
    "split-rules": ("training/run.pt", {"tp": 2, "split": ["*fc1.*:0", "*fc2.weight:1"], "replicate": "*"}),
    "plain-beside-a-config": ("llama", {"source_layout": "plain"}),
    "layout-file": ("gpt2", {"tp": 2, "layout": "gpt2.yaml"}),
    "layout-file-merged": ("layout-file", {}),
    "dcp-export": ("step-100", NAMED),
    "dcp-with-state": ("step-100", {"default_remap": False, "dp_shard": 2}),
    "adapter": ("llama", {"adapter": "llama-lora", "tp": 2, "dtype": "bfloat16"}),
    "average": ("llama", {"average_with": "llama-run"}),
    "quantised": ("llama", {"quantize": "fp8-channel"}),
    "dequantised": ("quantised", {"dequantize": True, "dtype": "bfloat16"}),
    "state-to-dcp": ("llama-run", {"training_state": True, "tp": 2, "dp_shard": 2}),
    "state-to-torchtitan": ("llama-run", {"training_state": True, "layout": "torchtitan"}),
    "state-to-trainer": ("llama-run", {"training_state": True, "layout": "hf", "format": "safetensors"}),
    "state-to-megatron": (
        "llama-run",
        {"training_state": True, "layout": "megatron", "global_batch_size": 8},
    ),
    "state-to-deepspeed": ("llama-run", {"training_state": True, "format": "deepspeed"}),
    "deepspeed-export": ("state-to-deepspeed", {"format": "safetensors"}),
    "companion-file": ("cosmos/model.pt", {"tp": 2, "companion": "notes.txt"}),
    "companion-folder": ("llama", {"companion": ["extras", "notes.txt"]}),
    "companion-tokenizer": ("cosmos/model.pt", {"companion": "Cosmos-Tokenize1-CV8x8x8-720p"}),
}


@contextlib.contextmanager
def pinned_folder(root):
    """Works in `root`, on a copy of the sources, whose addresses and times are the same on any machine."""
    shutil.copytree(HERE / "sources", root, dirs_exist_ok=True)
    _reset_times(root)
    address_of, real_root = LocalFolder.address_of, os.path.realpath(root)

    def pinned_address(folder, name):
        return address_of(folder, name).replace(real_root, "/pinned", 1)

    with contextlib.chdir(root), patch.object(LocalFolder, "address_of", pinned_address):
        yield


def _reset_times(folder):
    for path in Path(folder).rglob("*"):
        os.utime(path, (1e9, 1e9))


def convert(name):
    """Into a folder of that name, after the request that makes its source."""
    source, options = REQUESTS[name]
    if source in REQUESTS and not Path(source).exists():
        convert(source)
    result = shardflow.convert(source, name, **options)
    _reset_times(name)
    return result


def golden(name):
    result = convert(name)
    files = {
        file.name: hashlib.sha256(Path(name, file.name).read_bytes()).hexdigest()[:16]
        for file in result.files
    }
    return {"fingerprint": json.loads(Path(result.manifest).read_text())["fingerprint"], "files": files}


if __name__ == "__main__":
    goldens = json.loads(GOLDENS.read_text())
    with tempfile.TemporaryDirectory() as scratch, pinned_folder(scratch):
        goldens |= {name: golden(name) for name in REQUESTS if name not in goldens}
    GOLDENS.write_text(json.dumps(goldens, indent=1) + "\n")
