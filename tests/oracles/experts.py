"""Twelve experts with square matrices, in each form that a checkpoint can hold them."""

import torch

from tests.checkpoints import distinct
from tests.oracles import by_hand

SIZES = {"num_hidden_layers": 1, "num_experts_per_tok": 2, "intermediate_size": 32}
FAMILIES = {
    "qwen3_moe": by_hand.QWEN3
    | SIZES
    | {"architectures": ["Qwen3MoeForCausalLM"], "num_experts": 12, "moe_intermediate_size": 32},
    "mixtral": SIZES | {"architectures": ["MixtralForCausalLM"], "num_local_experts": 12},
}
GATE, UP, DOWN = (distinct(name, (12, 32, 32)) * 0.3 for name in ("gate", "up", "down"))
ROUTER = distinct("router", (12, 32))
LAYER = "model.layers.0."


def experts(form, family="qwen3_moe", tp=1, rank=0):
    gate, up, down = GATE.chunk(tp, 1)[rank], UP.chunk(tp, 1)[rank], DOWN.chunk(tp, 2)[rank]
    block, names = "mlp", ("gate_proj", "up_proj", "down_proj")
    if family == "mixtral" and form in ("separate", "vllm", "sglang"):
        block, names = "block_sparse_moe", ("w1", "w3", "w2")
    fused = torch.cat([gate, up], 1)
    tensors = {
        "separate": {
            f"experts.{e}.{name}.weight": stack[e]
            for name, stack in zip(names, (gate, up, down), strict=True)
            for e in range(12)
        },
        "stacked": {"experts.gate_up_proj": fused, "experts.down_proj": down},
        "projs": {"experts.gate_projs": gate, "experts.up_projs": up, "experts.down_projs": down},
        "legacy": {"gate_projs": gate, "up_projs": up, "down_projs": down},
        "deepep": {"experts.gate_and_up_projs": fused.mT, "experts.down_projs": down.mT},
        "vllm": {"experts.routed_experts.w13_weight": fused, "experts.routed_experts.w2_weight": down},
        "sglang": {"experts.w13_weight": fused, "experts.w2_weight": down},
    }[form]
    router = "experts.gate.weight" if (form, family) == ("vllm", "qwen3_moe") else "gate.weight"
    return {f"{LAYER}{block}.{key}": tensor for key, tensor in (tensors | {router: ROUTER}).items()}


def state_of(form, family="qwen3_moe"):
    dense = by_hand.state_of(**FAMILIES[family])
    return {key: tensor for key, tensor in dense.items() if ".mlp." not in key} | experts(form, family)


def save_moe(folder, form, family="qwen3_moe", **changes):
    return by_hand.save_hf(
        folder, state_of(form, family), **FAMILIES[family] | {"model_type": family} | changes
    )
