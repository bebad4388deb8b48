"""Small checkpoints written by torch and safetensors, and ways to look at what shardflow wrote."""

import json
import math
import zlib

import safetensors.torch
import torch

from benchmarks import synthetic

COSMOS = synthetic.COSMOS_4B | {
    "dim": 48,
    "n_layers": 2,
    "n_heads": 8,
    "n_kv_heads": 4,
    "head_dim": 8,
    "ffn_hidden_size": 80,
    "vocab_size": 96,
    "embedding_rows": 96,
}
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "intermediate_size": 48,
    "vocab_size": 11,
    "tie_word_embeddings": False,
    "dtype": "float32",
}


def distinct(key, shape, dtype=torch.float32):
    """Finite values that differ from element to element, as far as the dtype allows, and from key to key."""
    generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
    return torch.randn(math.prod(shape), generator=generator, dtype=torch.float64).reshape(shape).to(dtype)


def llama_state(config=LLAMA, dtype=torch.float32):
    dim, ffn, family = config["hidden_size"], config["intermediate_size"], config["model_type"]
    head = config.get("head_dim") or dim // config["num_attention_heads"]
    query, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    linears = {"self_attn.q_proj": (query, dim), "self_attn.k_proj": (kv, dim), "self_attn.v_proj": (kv, dim)}
    biased = [*linears] if family == "qwen2" else []
    linears["self_attn.o_proj"] = (dim, query)
    biased += linears if config.get("attention_bias") else []
    mlp = {"mlp.gate_proj": (ffn, dim), "mlp.up_proj": (ffn, dim), "mlp.down_proj": (dim, ffn)}
    biased += mlp if config.get("mlp_bias") else []
    linears |= mlp
    layer = {f"{name}.weight": shape for name, shape in linears.items()}
    layer |= {f"{name}.bias": linears[name][:1] for name in biased}
    layer |= {"input_layernorm.weight": (dim,), "post_attention_layernorm.weight": (dim,)}
    if family == "qwen3":
        layer |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], dim), "model.norm.weight": (dim,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], dim)
    return {key: distinct(key, shape, dtype) for key, shape in shapes.items()}


def save(state, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        safetensors.torch.save_file({key: tensor.contiguous().clone() for key, tensor in state.items()}, path)
    else:
        torch.save(state, path)
    return path


def save_json(document, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def save_cosmos(path, **changes):
    return save(synthetic.state_dict(COSMOS | changes), path)


def save_llama(folder, state=None, file="model.safetensors", **changes):
    save(llama_state(LLAMA | changes) if state is None else state, folder / file)
    save_json(LLAMA | changes, folder / "config.json")
    return folder


def save_ranks(ranks, folder, name="model", clone=True):
    """Under Cosmos's names. Without `clone` they stay views, as NVIDIA's script leaves them."""
    for number, rank in enumerate(ranks):
        state = {key: tensor.contiguous().clone() for key, tensor in rank.items()} if clone else rank
        save(state, folder / f"{name}_model_mp_{number}.pt")
    return folder


def save_copies(folder, copies):
    for number, copy in enumerate(copies):
        save(copy, folder / f"m-tp-{number}-of-{len(copies)}.pt")
    return folder


def read(path):
    if str(path).endswith(".safetensors"):
        return safetensors.torch.load_file(path)
    return torch.load(path, weights_only=True)


def read_ranks(result):
    """Each rank of a conversion, through the libraries' own loaders."""
    ranks = [{} for _ in range(result.tp)]
    for file in result.files:
        if file.role == "weights":
            ranks[file.rank] |= read(f"{result.dest}/{file.name}")
    return ranks


def bits(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach())
    return tensor.dtype, tuple(tensor.shape), flat.view(torch.uint8).numpy().tobytes()


def assert_same(found, expected):
    """State dicts, or lists of them, bit for bit."""
    if isinstance(expected, list):
        for left, right in zip(found, expected, strict=True):
            assert_same(left, right)
        return
    assert sorted(found) == sorted(expected)
    assert [key for key in expected if bits(found[key]) != bits(expected[key])] == []


def snapshot(folder):
    """Every file below a folder, hidden ones too, with its content and time."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def flip_bit(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def offset_of(path, tensor):
    """Where a tensor's bytes lie in a file, found by searching for them."""
    return path.read_bytes().index(bits(tensor)[2])
