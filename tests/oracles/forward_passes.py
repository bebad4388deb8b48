"""Logits from transformers, and from plain forward passes in which each rank sees only its own tensors."""

import torch
import transformers
from torch.nn import functional

TOKENS = torch.tensor([39, 0, 17, 9, 10, 28, 19, 5])


def pretrained(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def pretrained_logits(folder, tokens=TOKENS):
    with torch.no_grad():
        return pretrained(folder)(tokens[None]).logits[0]


def assert_same_logits(folder, expected):
    """Not bit for bit: kernels round by where a mapped file puts a tensor."""
    torch.testing.assert_close(pretrained_logits(folder), pretrained_logits(expected), atol=1e-4, rtol=1e-4)


def _attend(q, k, v):
    """Each is [tokens, heads, head size]."""
    q, k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1).flatten(1)


def _looked_up(tables, tokens):
    """Each rank holds a block of the rows."""
    return sum(
        table[(tokens - rank * len(table)).clamp(0, len(table) - 1)] * (tokens // len(table) == rank)[:, None]
        for rank, table in enumerate(tables)
    )


def llama_logits(ranks, head_dim, theta, eps, adjacent):
    """Under Meta's names. `adjacent` says which rows of a head are rotary partners."""
    angles = torch.arange(len(TOKENS))[:, None, None] * theta ** (-torch.arange(0, head_dim, 2) / head_dim)
    turn = torch.polar(torch.ones_like(angles), angles)

    def rotate(x):
        pairs = torch.complex(x[..., 0::2], x[..., 1::2]) if adjacent else torch.complex(*x.chunk(2, -1))
        return torch.view_as_real(pairs * turn).flatten(-2)

    def norm(x, weight):
        return x if weight is None else functional.rms_norm(x, weight.shape, weight, eps)

    def attention(x, w):
        x = norm(x, w("attention_norm"))
        q, k, v = ((x @ w(f"attention.w{name}").T).unflatten(1, (-1, head_dim)) for name in "qkv")
        q, k = rotate(norm(q, w("attention.q_norm"))), rotate(norm(k, w("attention.k_norm")))
        return _attend(q, k, v) @ w("attention.wo").T

    def mlp(x, w):
        x = norm(x, w("ffn_norm"))
        gate, up = x @ w("feed_forward.w1").T, x @ w("feed_forward.w3").T
        return (functional.silu(gate) * up) @ w("feed_forward.w2").T

    tables = [rank["tok_embeddings.weight"] for rank in ranks]
    by_rows = tables[0].shape[1] == len(ranks[0]["norm.weight"])
    x = _looked_up(tables, TOKENS) if by_rows else torch.cat([table[TOKENS] for table in tables], 1)
    for i in range(sum(key.endswith("ffn_norm.weight") for key in ranks[0])):
        for block in (attention, mlp):
            x = x + sum(block(x, lambda key, r=r, i=i: r.get(f"layers.{i}.{key}.weight")) for r in ranks)
    return torch.cat([norm(x, rank["norm.weight"]) @ rank["output.weight"].T for rank in ranks], 1)


def gpt2_logits(ranks, tokens, head_dim):
    def norm(x, rank, key):
        return functional.layer_norm(x, x.shape[1:], rank[f"{key}.weight"], rank[f"{key}.bias"])

    def widened(x, rank, key):
        return x @ rank[f"{key}.weight"] + rank[f"{key}.bias"]

    def attention(x, rank, at):
        fused = widened(norm(x, rank, f"{at}.ln_1"), rank, f"{at}.attn.c_attn")
        return _attend(*(part.unflatten(1, (-1, head_dim)) for part in fused.chunk(3, 1)))

    def mlp(x, rank, at):
        return functional.gelu(
            widened(norm(x, rank, f"{at}.ln_2"), rank, f"{at}.mlp.c_fc"), approximate="tanh"
        )

    x = _looked_up([rank["wte.weight"] for rank in ranks], tokens) + ranks[-1]["wpe.weight"][: len(tokens)]
    for at in (f"h.{i}" for i in range(sum(key.endswith("ln_1.bias") for key in ranks[0]))):
        for name, block in (("attn", attention), ("mlp", mlp)):
            summed = sum(block(x, rank, at) @ rank[f"{at}.{name}.c_proj.weight"] for rank in ranks)
            x = x + summed + ranks[-1][f"{at}.{name}.c_proj.bias"]
    return torch.cat([norm(x, rank, "ln_f") @ rank["wte.weight"].T for rank in ranks], 1)
