"""A user's layout file in the full table language, which renames, fuses and places a family's tensors."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardflow
from shardflow.models.expressions import evaluate
from tests.checkpoints import assert_same, read
from tests.oracles import by_hand, tiny_models
from tests.oracles.experts import save_moe
from tests.oracles.releases import assert_refused, ranks_of

EXAMPLE = Path(__file__).parents[2] / "deployments/layouts/fused.yaml"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


def written(folder, text):
    (path := folder / "own.yaml").write_text(text)
    return path


def test_the_example_places_tensors_over_tp_ep_and_pp(models, out):
    source, state = tiny_models.folder(models, "qwen3_moe"), tiny_models.state("qwen3_moe")
    shardflow.convert(source, out, layout=EXAMPLE, tp=4, ep=4, pp=2)
    rank = read(out / "model-stage-1-rank-3-of-4.safetensors")
    q, k, v = (state[f"model.layers.2.self_attn.{name}_proj.weight"] for name in "qkv")
    gate, up = (state[f"model.layers.2.mlp.experts.3.{name}_proj.weight"] for name in ("gate", "up"))
    assert torch.equal(rank["blocks.2.qkv.weight"], torch.cat([q[192:], k[64:], v[64:]]))
    assert torch.equal(rank["blocks.2.experts.gate_up"], torch.cat([gate, up])[None])
    assert torch.equal(rank["head.weight"], torch.cat([state["lm_head.weight"][240:], torch.zeros(20, 128)]))
    assert not any(key.startswith(("blocks.1.", "tokens")) for key in rank)


@pytest.mark.parametrize(("name", "ep"), [("qwen3_moe_tied", 2), ("llama_biases", 1)])
def test_its_manifest_or_the_file_leads_back(models, tmp_path, name, ep):
    source, ranks = tiny_models.folder(models, name), tmp_path / "ranks"
    shardflow.convert(source, ranks, layout=EXAMPLE, tp=2, ep=ep, pp=2)
    assert shardflow.convert(source, ranks, layout=EXAMPLE, tp=2, ep=ep, pp=2).status == "already-published"
    assert shardflow.verify(ranks, against=source).comparison.tensors
    assert shardflow.convert(ranks, tmp_path / "four", tp=4).layout == EXAMPLE.name
    assert shardflow.compare(tmp_path / "four", source).equal
    (ranks / "model.shardflow.json").unlink()
    result = shardflow.convert(ranks, tmp_path / "back", layout="hf", source_layout=EXAMPLE)
    assert_same(ranks_of(result), [tiny_models.state(name)])


def test_a_file_may_change_one_key_of_a_built_in_layout(models, tmp_path, out):
    text = "like: vllm\nkeys:\n  $layer.mlp.gate_up_proj.weight: {holds: mlp.gate mlp.up, split: 0}\n"
    ranks = ranks_of(
        shardflow.convert(tiny_models.folder(models, "phi3"), out, layout=written(tmp_path, text), tp=2)
    )
    fused = tiny_models.state("phi3")["model.layers.0.mlp.gate_up_proj.weight"]
    assert torch.equal(
        ranks[1]["model.layers.0.mlp.gate_up_proj.weight"], torch.cat([fused[96:192], fused[288:]])
    )
    assert "model.layers.0.self_attn.attn._k_scale" in ranks[1]


@pytest.mark.parametrize("fields", ["groups: tp", "stage: every"])
def test_a_dcp_has_the_keys_of_one_rank_at_any_mesh(models, tmp_path, out, fields):
    text = f"like: hf\nkeys:\n  w.{{i}}: {{holds: mlp.gate mlp.up, split: 0, uneven: true, {fields}}}"
    layout = written(tmp_path, text.replace("uneven: true, groups", "groups"))
    shardflow.convert(
        tiny_models.folder(models, "llama"), tmp_path / "dcp", layout=layout, tp=2, pp=2, format="dcp"
    )
    assert_same(ranks_of(shardflow.convert(tmp_path / "dcp", out, layout="hf")), [tiny_models.state("llama")])


def test_other_rules_make_another_release(models, tmp_path, out):
    source, text = tiny_models.folder(models, "llama"), EXAMPLE.read_text()
    shardflow.convert(source, out, layout=written(tmp_path, text))
    with pytest.raises(shardflow.RequestError, match="overwrite"):
        shardflow.convert(
            source, out, layout=written(tmp_path, text.replace("mlp.gate mlp.up", "mlp.up mlp.gate"))
        )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "attention.out,",
            "attention.output,",
            "no family has a tensor called 'attention.output' .did you mean",
        ),
        ("repeat: true", "repeats: true", r"unknown field repeats \(did you mean repeat"),
        ("tie: embedding", "ties: embedding", "unknown field ties"),
        ("tie: embedding", "like: megatron", "like: expected hf, "),
        ("  norm.weight: norm\n", "", "model.norm.weight: own.yaml has no place for it"),
        ("  norm.weight:", "  tokens.weight:", "given twice"),
        ("$block.out.weight", "$blocks.out.weight", r"there is no name \$blocks"),
        ("blocks.{i}", "$block", "lead to no end"),
        ("attention.out, split: 1", "attention.out, split: 2", "have no dim 2"),
        ("attention.out, split: 1", "attention.out, split: true", "expected a number"),
        ("attention.out, split: 1", "attention.out, ep: true", "ep needs a key that stacks experts"),
        ("attention.v, split: 0", "attention.v, split: 1", "shapes that cannot be joined"),
        ("repeat: true", "groups: 3", "do not fall into 3 groups"),
        ("repeat: true", "groups: kv_head", "no size called kv_head"),
        ("repeat: true", "rotary: {head: 3}", "has no rotary pairs"),
        ("repeat: true", "repeat: true, uneven: true", "repeat and uneven exclude each other"),
        ("  norm.weight:", "  norm.{i}.weight:", "a number that its tensors do not have"),
        ("$block.out.weight", "blocks.{i}.qkv.weight", "qkv.weight is given twice"),
        ("tie: embedding", "buffers: {one: {value: 1, meaning: one, beside: mlp.up}}", "one: it needs {i}"),
        ("pp > 1", "family.upper()", "cannot work out"),
    ],
)
def test_a_mistake_is_named(tmp_path, out, old, new, message):
    text = EXAMPLE.read_text()
    assert old in text
    layout = written(tmp_path, text.replace(old, new))
    assert_refused(message, by_hand.save_hf(tmp_path / "source"), out, layout=layout, tp=2)


def test_a_model_without_a_built_in_family(tmp_path, out):
    source = by_hand.save_hf(tmp_path / "source", model_type="own")
    assert_refused("no table for own models in fused.yaml", source, out, layout=EXAMPLE)


_NUMBERS = st.sampled_from([0, 1, 2, 4, "kv_heads", "head_dim", "tp", "pp"])
_FIELDS = st.fixed_dictionaries(
    {},
    optional={
        **dict.fromkeys(["split", "along"], st.sampled_from([0, 1])),
        **dict.fromkeys(["stacked", "transposed", "repeat", "uneven", "ep"], st.just(True)),
        "groups": _NUMBERS,
        "pad": st.fixed_dictionaries(
            {"multiple": _NUMBERS, "per_rank": st.sampled_from(["always", "never"])}
        ),
        "rotary": st.fixed_dictionaries({"head": _NUMBERS}, optional={"parts": _NUMBERS}),
        "stage": st.sampled_from(["first", "last", "every"]),
    },
).filter(lambda fields: len(fields) <= 3)
_HOLDS = ["attention.q attention.k attention.v", "attention.out", "experts.gate experts.up", "norm", "head"]
_MESHES = [{}, {"tp": 2}, {"tp": 2, "ep": 2}, {"tp": 2, "pp": 2}, {"tp": 2, "pp": 2, "format": "dcp"}]


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_moe(tmp_path_factory.mktemp("moe"), "separate")


@settings(max_examples=int(__import__("os").environ.get("N", 150)))
@given(
    st.sampled_from(["w", "w.{i}", "w.{i}.{e}"]), st.sampled_from(_HOLDS), _FIELDS, st.sampled_from(_MESHES)
)
def test_any_key_is_refused_or_leads_back(moe, tmp_path_factory, name, holds, fields, mesh):
    folder = tmp_path_factory.mktemp("any")
    (folder / "own.json").write_text(
        json.dumps({"like": "sglang", "keys": {name: {"holds": holds} | fields}})
    )
    with contextlib.suppress(shardflow.RequestError):
        shardflow.convert(moe, folder / "ranks", layout=folder / "own.json", **mesh)
    if (folder / "ranks").exists():
        back = shardflow.convert(folder / "ranks", folder / "back", layout="hf")
        assert_same(ranks_of(back), [read(moe / "model.safetensors")])
    shutil.rmtree(folder)


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*"()[]'.,%*-<", "dim", " if ", " else ", "9", "0", "//", "**", "len", "f"])))
def test_any_expression_gives_a_value_or_a_value_error(pieces):
    with contextlib.suppress(ValueError):
        assert not callable(evaluate("".join(pieces), {"dim": 8})) or "len" in pieces
