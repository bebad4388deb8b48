"""vLLM's and SGLang's `sharded_state`, against ranks built by hand."""

import pytest
import torch

import shardflow
from tests.checkpoints import assert_same, save
from tests.oracles.by_hand import (
    EMBEDDING,
    HEAD,
    QWEN2,
    QWEN3,
    TIED,
    save_hf,
    save_vllm,
    state_of,
    vllm_ranks,
)
from tests.oracles.releases import assert_refused, loaded, ranks_of

QKV = "model.layers.1.self_attn.qkv_proj.weight"


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.mark.parametrize(
    ("layout", "changes", "tp", "shares"),
    [
        ("vllm", TIED, 1, (3,)),
        ("vllm", QWEN2, 4, (3,)),
        ("vllm", QWEN3 | TIED, 2, (2, 1)),
        ("sglang", TIED, 8, (3,)),
        ("sglang", QWEN2 | TIED, 4, (1, 2)),
    ],
)
def test_ranks_are_written_loaded_and_read(source, tmp_path, out, layout, changes, tp, shares):
    state, mesh = state_of(**changes), {"layout": layout, "tp": tp, "pp": len(shares)}
    ranks = vllm_ranks(state, tp, shares, scales=layout == "vllm")
    result = shardflow.convert(save_hf(source, **changes), out, **mesh)
    assert_same(ranks_of(result), ranks)
    assert_same([loaded(source, rank=rank, **mesh) for rank in range(len(ranks))], ranks)

    theirs = save_vllm(tmp_path / "theirs", ranks, tp if layout == "vllm" and shares[1:] else None, **changes)
    assert {file.name for file in result.files} == {path.name for path in theirs.iterdir()}
    found = shardflow.inspect(theirs).source
    assert (found.layout, found.tp, found.pp) == (layout, tp, len(shares))
    assert_same(loaded(theirs), state)


def test_two_kv_heads_on_four_ranks_are_0_0_1_1(source, out):
    keys = state_of()["model.layers.1.self_attn.k_proj.weight"]
    ranks = ranks_of(shardflow.convert(save_hf(source), out, layout="vllm", tp=4))
    assert torch.equal(torch.stack([rank[QKV][8:12] for rank in ranks]), keys.view(2, 4, 32)[[0, 0, 1, 1]])


def test_repeated_heads_that_differ(source, out):
    ranks = vllm_ranks(state_of(), 4)
    ranks[3][QKV][9, 0] += 1
    for replicas in ("exact", "mean"):
        assert_refused("rank 3 differs from rank 2", save_vllm(source, ranks), out, replicas=replicas)
    assert_same(loaded(source, replicas="first"), state_of())


def test_a_tied_copy_that_differs_on_the_last_stage(source, out):
    ranks = vllm_ranks(state_of(**TIED), 1, (2, 1))
    ranks[1][HEAD][0, 0] += 1
    assert_refused("should be the same table", save_vllm(source, ranks, 1, **TIED), out, layout="hf")


def test_a_tied_source_under_an_untied_config(source, out):
    assert_refused(f"{EMBEDDING}: missing", save_vllm(source, vllm_ranks(state_of(**TIED), 2)), out)


def test_fused_qkv_under_another_file_name_is_not_guessed(source, out):
    save_hf(source, vllm_ranks(state_of(), 1, scales=False)[0])
    assert_refused("q_proj.weight: missing", source, out, layout="hf")
    assert_same(loaded(source, source_layout="sglang"), state_of())


@pytest.mark.parametrize(
    ("tp", "shares", "staged", "kept", "message"),
    [
        (4, (3,), False, 2, "should have 4 ranks.*ranks 2-3 are missing"),
        (4, (3,), False, 1, "should have 4 ranks"),
        (2, (2, 1), True, 3, "on stage 1.*rank 1 is missing"),
        (2, (2, 1), True, 2, "model.norm.weight: missing"),
        (2, (1, 2), False, 3, "2 ranks on its first stage, but 3 in all"),
        (2, (1, 2), False, 2, "model.norm.weight: missing"),
    ],
)
def test_missing_last_ranks_and_stages(source, out, tp, shares, staged, kept, message):
    ranks = vllm_ranks(state_of(**QWEN2), tp, shares, scales=staged)[:kept]
    assert_refused(message, save_vllm(source, ranks, tp if staged else None, **QWEN2), out, layout="hf")


def test_missing_and_stale_parts(source, tmp_path, out):
    parts = tmp_path / "parts"
    shardflow.convert(save_hf(source), parts, layout="vllm", tp=2, max_file_size="2kB")
    last = len(list(parts.glob("model-rank-0-*"))) - 1
    assert last > 10
    save({QKV: torch.ones(24, 32)}, stale := parts / f"model-rank-1-part-{last + 1}.safetensors")
    assert_refused("is in both", parts, out)
    stale.unlink()
    for rank in range(2):
        (parts / f"model-rank-{rank}-part-{last}.safetensors").unlink()
    assert_refused(f"part-{last}.safetensors is missing", parts, out)
    (parts / "model.shardflow.json").unlink()
    (parts / "model-rank-1-part-3.safetensors").unlink()
    assert_refused("lacks part 3", parts, out)


def test_a_layer_on_two_stages(source, out):
    ranks = vllm_ranks(state_of(), 1, (2, 1))
    ranks[1][QKV] = ranks[0][QKV] + 1
    assert_refused("an earlier stage holds it too", save_vllm(source, ranks, 1), out)


def test_stages_need_a_table(source, out):
    save_vllm(source, vllm_ranks(state_of(), 1), model_type="gemma")
    assert_refused("stages are neither joined nor made.*gemma", source, out, source_tp=1, pp=2)
    staged = save_vllm(source / "staged", vllm_ranks(state_of(**TIED), 1, (2, 1)), 1, model_type="gemma")
    assert_refused("stages are neither joined nor made", staged, out, source_tp=1)


def test_a_scale_that_is_not_one(source, out):
    ranks = vllm_ranks(state_of(), 2)
    ranks[1]["model.layers.2.self_attn.attn._v_scale"] = torch.tensor(0.5)
    assert_refused("_v_scale: is not a scale of 1.0", save_vllm(source, ranks), out, layout="hf")
    assert_same(loaded(source, drop="*._v_scale"), state_of())


def test_ranks_of_an_unstated_scheme_are_only_copied(source, out):
    ranks = vllm_ranks(state_of(), 2)
    for number, rank in enumerate(ranks):
        rank |= {QKV: rank[QKV].to(torch.float8_e4m3fn), f"{QKV}_scale": torch.full((1,), number + 2.0)}
    save_vllm(source, ranks)
    assert_refused("all that there were.*--source-tp 2", source, out, tp=2)
    for options in ({"tp": 1}, {"tp": 4}, {"tp": 2, "pp": 2}, {"tp": 2, "layout": "hf"}):
        assert_refused("no quantization_config says how", source, out, source_tp=2, **options)
    assert_refused("quantised weights cannot be cast", source, out, source_tp=2, tp=2, dtype="bfloat16")
    assert_same(ranks_of(shardflow.convert(source, out, source_tp=2, tp=2)), ranks)
    assert shardflow.verify(out, against=source).comparison
    assert_same(loaded(out, layout=None, tp=2, rank=1), ranks[1])


def test_a_vocabulary_that_does_not_divide(source, out):
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 4}
    assert_refused("64 padded rows do not divide by 3", save_hf(source, **sizes), out, layout="vllm", tp=3)
    assert loaded(source, layout="sglang", tp=3)[HEAD].shape == (64, 32)


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        ("vllm", QWEN3 | {"attention_bias": True}, "o_proj.bias: vllm has no place"),
        ("sglang", {"mlp_bias": True}, "up_proj.bias: sglang has no place"),
        ("sglang", TIED, "a tied head over several stages"),
    ],
)
def test_models_that_the_server_would_run_wrongly(source, out, layout, changes, message):
    assert_refused(message, save_hf(source, **changes), out, layout=layout, pp=2)
