"""Block FP8 against vLLM's own loader, and the 4-bit schemes against its reference code."""

import re

import pytest
import torch

import shardflow
from shardflow.layouts.vllm import FP8_FAMILIES
from tests.checkpoints import assert_same, read, save, save_json
from tests.consumers import running
from tests.consumers.test_servers import logits_job
from tests.oracles import tiny_models
from tests.oracles.quantised import SCHEMES
from tests.oracles.tiny_configs import CONFIGS

IN_BLOCKS = {
    "dtype": "bfloat16",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "head_dim": 128,
    "moe_intermediate_size": 256,
}
# As in the released DeepSeek-V3, `kv_a_proj_with_mqa` ends in half a block, and a query head is 1.5 blocks.
LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
LATENT |= {"v_head_dim": 128, "head_dim": 64}
WITH_EXPERTS = [name for name in FP8_FAMILIES if "num_experts_per_tok" in CONFIGS[name]]
MODELS = {
    (2, 1, 1): [*FP8_FAMILIES, "qwen3_tied", "llama_biases", "mixtral_tied"],
    (4, 1, 1): ["llama"],
    (2, 1, 2): WITH_EXPERTS,
    (2, 2, 1): ["llama", "deepseek_v3"],
}
KEPT = {
    "llama_biases": ["*.0.self_attn.[qkv]_proj.weight", "*.1.mlp.down_proj.weight"],
    "mixtral_tied": ["*.1.*.experts.*"],
}
CASES = [(name, *mesh) for mesh, names in MODELS.items() for name in names]
DERIVED = ".mla_attn.W_U"
"""vLLM makes these from `kv_b_proj` after loading. It saves them, but its loader has no place for them."""


def narrowed(tensors):
    """vLLM keeps some routers in float32, and widens them as it loads."""
    is_router = re.compile(r"gate\.weight$|e_score_correction_bias$").search
    return {key: tensor.bfloat16() if is_router(key) else tensor for key, tensor in tensors.items()}


def save_in_blocks(folder, name):
    config = CONFIGS[name] | IN_BLOCKS | (LATENT if name == "deepseek_v3" else {})
    save(tiny_models.state_of(config), folder / "model.safetensors")
    return save_json(config, folder / "config.json").parent


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A case's folder, with the quantised model, our ranks, vLLM's logits from them, and vLLM's own ranks."""

    def run_batch(root, tp, pp, ep):
        jobs = []
        for name in MODELS[tp, pp, ep]:
            plain, whole, ours, theirs = (root / name / each for each in ("plain", "whole", "ours", "theirs"))
            shardflow.convert(
                save_in_blocks(plain, name), whole, quantize="fp8-block", keep_dtype=KEPT.get(name)
            )
            shardflow.convert(whole, ours, layout="vllm", tp=tp, pp=pp, ep=ep)
            jobs += [logits_job(ours), {"do": "save", "model": whole, "out": theirs}]
        running.run("vllm", "vllm", root, jobs, tp=tp, pp=pp, ep=ep)

    batch = running.batches(tmp_path_factory, run_batch)
    return lambda name, *mesh: batch(*mesh) / name


@pytest.mark.parametrize("case", CASES, ids=str)
def test_vllm_loads_ours(served, assert_logits, out, case):
    shardflow.convert(served(*case) / "whole", out, dequantize=True, dtype="float32")
    assert_logits("vllm with block FP8", served(*case) / "ours.logits", out)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_our_files_equal_vllms(served, case):
    theirs = sorted((served(*case) / "theirs").glob("*.safetensors"))
    assert len(theirs) == case[1] * case[2]
    for path in theirs:
        ours, saved = read(served(*case) / "ours" / path.name), read(path)
        assert_same(ours, narrowed({key: saved[key] for key in saved if DERIVED not in key}))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_vllms_files_go_back_to_the_original(served, out, case):
    derived = [f"*{DERIVED}*"] if case[0] == "deepseek_v3" else []
    shardflow.convert(served(*case) / "theirs", out, layout="hf", drop=derived)
    assert_same(
        narrowed(read(out / "model.safetensors")), read(served(*case) / "whole" / "model.safetensors")
    )


def test_four_bit_matrices_have_the_values_that_vllm_gives_them(tmp_path):
    names = ["gptq", "gptq v2", "awq", "modelopt"]
    running.run("vllm_packing", "vllm", tmp_path, [{"scheme": n, "out": tmp_path / f"{n}.pt"} for n in names])
    for name in names:
        tensors, values = torch.load(tmp_path / f"{name}.pt")
        assert torch.equal(SCHEMES[name].unpack(tensors, torch.float16), values), name
        source, out = tmp_path / name, tmp_path / f"{name} plain"
        save({f"layer.{key}": tensor for key, tensor in tensors.items()}, source / "model.safetensors")
        save_json(
            {"model_type": "one_matrix", "quantization_config": SCHEMES[name].settings},
            source / "config.json",
        )
        shardflow.convert(source, out, dequantize=True, dtype="float16")
        assert_same(read(out / "model.safetensors"), {"layer.weight": values.contiguous()})
