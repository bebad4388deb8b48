"""Each consumer's ranks, built from transformers' state dict with nothing but chunk and cat."""

import argparse
import re

import torch

from tests.checkpoints import LLAMA, llama_state, save, save_json

CONFIG = LLAMA | {
    "num_hidden_layers": 3,
    "num_key_value_heads": 2,
    "vocab_size": 40,
    "rms_norm_eps": 1e-4,
    "rope_theta": 500.0,
    "max_position_embeddings": 64,
}
PARAMS = {
    "dim": 32,
    "n_layers": 3,
    "n_heads": 8,
    "n_kv_heads": 2,
    "vocab_size": 40,
    "multiple_of": 16,
    "ffn_dim_multiplier": 0.5,
    "norm_eps": 1e-4,
    "rope_theta": 500.0,
}
TIED = {"tie_word_embeddings": True}
QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
QWEN3 = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "head_dim": 8}
EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"


def state_of(**changes):
    """Small enough for attention to be soft, so that every weight shows in the logits."""
    return {key: tensor * 0.3 + ("norm" in key) for key, tensor in llama_state(CONFIG | changes).items()}


def save_hf(folder, state=None, **changes):
    save(state_of(**changes) if state is None else state, folder / "model.safetensors")
    return save_json(CONFIG | changes, folder / "config.json").parent


def _layers(state):
    layers = {}
    for key, tensor in state.items():
        if match := re.fullmatch(r"model\.layers\.(\d+)\.(?:self_attn\.|mlp\.)?(.+)", key):
            layers.setdefault(int(match[1]), {})[match[2]] = tensor
    return [layers[number] for number in sorted(layers)]


def _padded(table, rows, value=0.0):
    return torch.cat([table, table.new_full((rows - len(table), table.shape[1]), value)])


def _kv_share(tensor, tp, rank):
    """Of two KV heads."""
    return tensor.chunk(2)[rank * 2 // tp] if tp > 1 else tensor


def _by_group(q, k, v):
    return torch.cat(
        [rows for group in zip(q.chunk(2), k.chunk(2), v.chunk(2), strict=True) for rows in group]
    )


def _stages(shares, tp):
    """Each rank with its stage's layers, and whether that stage is the first and the last."""
    for stage, share in enumerate(shares):
        before = sum(shares[:stage])
        for rank in range(tp):
            yield rank, range(before, before + share), stage == 0, stage == len(shares) - 1


def vllm_ranks(state, tp, shares=(3,), scales=True):
    ranks, layers = [], _layers(state)
    for rank, numbers, first, last in _stages(shares, tp):
        own = {}
        if first and (HEAD in state or not last):
            own[EMBEDDING] = _padded(state[EMBEDDING], 64).chunk(tp)[rank]
        if last:
            own |= {NORM: state[NORM], HEAD: _padded(state.get(HEAD, state[EMBEDDING]), 64).chunk(tp)[rank]}
        for i in numbers:
            layer, at = layers[i], f"model.layers.{i}."
            own |= {key: tensor for key, tensor in state.items() if key.startswith(at) and "norm" in key}
            for kind in (kind for kind in ("weight", "bias") if f"q_proj.{kind}" in layer):
                q, k, v = (layer[f"{name}_proj.{kind}"] for name in "qkv")
                own[f"{at}self_attn.qkv_proj.{kind}"] = torch.cat(
                    [q.chunk(tp)[rank], _kv_share(k, tp, rank), _kv_share(v, tp, rank)]
                )
            gate, up = (layer[f"{name}_proj.weight"].chunk(tp)[rank] for name in ("gate", "up"))
            own[f"{at}mlp.gate_up_proj.weight"] = torch.cat([gate, up])
            own[f"{at}mlp.down_proj.weight"] = layer["down_proj.weight"].chunk(tp, 1)[rank]
            own[f"{at}self_attn.o_proj.weight"] = layer["o_proj.weight"].chunk(tp, 1)[rank]
            for name in ("q", "k", "v", "prob") if scales else ():
                own[f"{at}self_attn.attn._{name}_scale"] = torch.tensor(1.0)
        ranks.append(own)
    return ranks


def save_vllm(folder, ranks, tp=None, **changes):
    """With `tp`, under the names that vLLM gives to stages."""
    for number, rank in enumerate(ranks):
        name = f"pp-{number // tp}-tp-{number % tp}" if tp else f"rank-{number}"
        save(rank, folder / f"model-{name}-part-0.safetensors")
    return save_json(CONFIG | changes, folder / "config.json").parent


def meta_ranks(state, tp, embedding_dim=0, adjacent=True):
    def rotated(weight):
        halves = weight.view(-1, 2, len(state["model.layers.0.self_attn.q_proj.weight"]) // 16, 32)
        return halves.transpose(1, 2).reshape(weight.shape) if adjacent else weight

    ranks = []
    for rank in range(tp):
        own = {
            "tok_embeddings.weight": state[EMBEDDING].chunk(tp, embedding_dim)[rank],
            "norm.weight": state[NORM],
            "output.weight": state.get(HEAD, state[EMBEDDING]).chunk(tp)[rank],
        }
        for i, layer in enumerate(_layers(state)):
            tensors = {
                "attention_norm": layer["input_layernorm.weight"],
                "attention.wq": rotated(layer["q_proj.weight"]).chunk(tp)[rank],
                "attention.wk": _kv_share(rotated(layer["k_proj.weight"]), tp, rank),
                "attention.wv": _kv_share(layer["v_proj.weight"], tp, rank),
                "attention.wo": layer["o_proj.weight"].chunk(tp, 1)[rank],
                "attention.q_norm": layer.get("q_norm.weight"),
                "attention.k_norm": layer.get("k_norm.weight"),
                "ffn_norm": layer["post_attention_layernorm.weight"],
                "feed_forward.w1": layer["gate_proj.weight"].chunk(tp)[rank],
                "feed_forward.w3": layer["up_proj.weight"].chunk(tp)[rank],
                "feed_forward.w2": layer["down_proj.weight"].chunk(tp, 1)[rank],
            }
            own |= {f"layers.{i}.{key}.weight": t for key, t in tensors.items() if t is not None}
        ranks.append({key: tensor.clone() for key, tensor in own.items()})
    return ranks


def save_meta(folder, ranks, **changes):
    """A change to None leaves the field out."""
    for number, rank in enumerate(ranks):
        save(rank, folder / f"consolidated.{number:02}.pth")
    params = {field: value for field, value in (PARAMS | changes).items() if value is not None}
    return save_json(params, folder / "params.json").parent


def megatron_ranks(state, tp, shares=(3,), local=False, padding=7.0):
    ranks, layers = [], _layers(state)
    norms = (
        ("input_layernorm.weight", "pre_mlp_layernorm.weight")
        if local
        else ("self_attention.linear_qkv.layer_norm_weight", "mlp.linear_fc1.layer_norm_weight")
    )
    for rank, numbers, first, last in _stages(shares, tp):
        own = {}
        if first:
            table = _padded(state[EMBEDDING], 128 * tp, padding)
            own["embedding.word_embeddings.weight"] = table.chunk(tp)[rank]
        if last:
            own["decoder.final_layernorm.weight"] = state[NORM]
        if last and (HEAD in state or not first):
            table = _padded(state.get(HEAD, state[EMBEDDING]), 128 * tp, padding)
            own["output_layer.weight"] = table.chunk(tp)[rank]
        for i, layer in enumerate(layers[number] for number in numbers):
            tensors = {
                norms[0]: layer["input_layernorm.weight"],
                norms[1]: layer["post_attention_layernorm.weight"],
                "self_attention.q_layernorm.weight": layer.get("q_norm.weight"),
                "self_attention.k_layernorm.weight": layer.get("k_norm.weight"),
                "self_attention.linear_proj.weight": layer["o_proj.weight"].chunk(tp, 1)[rank],
                "self_attention.linear_proj.bias": layer.get("o_proj.bias"),
                "mlp.linear_fc2.weight": layer["down_proj.weight"].chunk(tp, 1)[rank],
                "mlp.linear_fc2.bias": layer.get("down_proj.bias"),
            }
            for kind in ("weight", "bias"):
                if f"q_proj.{kind}" in layer:
                    fused = _by_group(*(layer[f"{name}_proj.{kind}"] for name in "qkv"))
                    tensors[f"self_attention.linear_qkv.{kind}"] = fused.chunk(tp)[rank]
                if f"gate_proj.{kind}" in layer:
                    halves = [layer[f"{name}_proj.{kind}"].chunk(tp)[rank] for name in ("gate", "up")]
                    tensors[f"mlp.linear_fc1.{kind}"] = torch.cat(halves)
            own |= {f"decoder.layers.{i}.{key}": t for key, t in tensors.items() if t is not None}
        ranks.append({key: tensor.clone() for key, tensor in own.items()})
    return ranks


def megatron_args(tp=1, pp=1, **changes):
    args = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "num_layers": 3,
        "hidden_size": 32,
        "ffn_hidden_size": 48,
        "num_attention_heads": 8,
        "group_query_attention": True,
        "num_query_groups": 2,
        "kv_channels": 4,
        "vocab_size": 40,
        "padded_vocab_size": 128 * tp,
        "max_position_embeddings": 64,
        "position_embedding_type": "rope",
        "rotary_base": 500,
        "normalization": "RMSNorm",
        "layernorm_epsilon": 1e-4,
        "swiglu": True,
        "add_bias_linear": False,
        "untie_embeddings_and_output_weights": True,
        "params_dtype": torch.float32,
    }
    return argparse.Namespace(**args | changes)


def save_megatron(folder, ranks, tp, iteration=7, **changes):
    """As a training job leaves it, with `args`, extra state and an optimizer."""
    pp = len(ranks) // tp
    for number, rank in enumerate(ranks):
        name = f"mp_rank_{number % tp:02}" + (f"_{number // tp:03}" if pp > 1 else "")
        extra = {f"{key[:-6]}_extra_state": None for key in rank if re.search(r"linear_\w+\.weight", key)}
        document = {
            "args": megatron_args(tp, pp, **changes),
            "checkpoint_version": 3.0,
            "iteration": iteration,
            "model": rank | extra,
            "optimizer": {"optimizer": {"state": {0: {"exp_avg": torch.ones(number + 1)}}}},
            "rng_state": [{"torch_rng_state": torch.full((4,), number, dtype=torch.uint8)}],
        }
        save(document, folder / f"iter_{iteration:07}" / name / "model_optim_rng.pt")
    (folder / "latest_checkpointed_iteration.txt").write_text(f"{iteration}\n")
    return folder


def megatron_stacked(state, rows):
    """The whole tensors of a `torch_dist` checkpoint."""
    (rank,) = megatron_ranks(state, 1, [len(_layers(state))], padding=0.0)
    layers = {}
    for key in [key for key in rank if key.startswith("decoder.layers.")]:
        layers.setdefault(re.sub(r"\.\d+\.", ".", key), []).append(rank.pop(key))
    outer = {key: tensor if "norm" in key else _padded(tensor, rows) for key, tensor in rank.items()}
    return outer | {key: torch.stack(tensors) for key, tensors in layers.items()}
