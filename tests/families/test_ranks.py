"""Using transformers' ranks: other sizes, the way back, and what is refused."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import shardflow
from shardflow.models.family import Key, Tensor
from shardflow.operations.sweeping.backlog import Backlog
from shardflow.operations.sweeping.request import sweep_request
from tests.checkpoints import assert_same
from tests.families.tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")
EXPERTS = "model.layers.1.mlp.experts.gate_up_proj"


@pytest.fixture(scope="module")
def model():
    return tiny_model("deepseek_v3", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def original(model, tmp_path_factory):
    model.save_pretrained(folder := tmp_path_factory.mktemp("deepseek"))
    return folder


@pytest.fixture(scope="module")
def ranks(original, tmp_path_factory):
    shardflow.convert(original, folder := tmp_path_factory.mktemp("ranks"), tp=2, ep=2)
    return folder


def rank_of(folder, rank, tp):
    return load_file(folder / f"model-tp-{rank}-of-{tp}.safetensors")


def with_tensors(folder, copy, **more):
    shutil.copytree(folder, copy)
    save_file(load_file(folder / "model.safetensors") | more, copy / "model.safetensors")
    return copy


def test_it_is_the_default_and_stays_published(original, ranks):
    again = shardflow.convert(original, ranks, tp=2, ep=2)
    assert (again.status, again.layout, again.mesh.ep) == ("already-published", "transformers", 2)
    recipe = shardflow.Recipe(source=original, dest=ranks, tp=2, ep=2)
    assert [s.outcome for s in Backlog(sweep_request(recipe, None, None, 0)).statuses] == [
        "already-published"
    ]


def test_inspect_offers_it(original, ranks):
    found = shardflow.inspect(original)
    assert (found.legal_tp, found.layouts, found.warnings) == (
        (1, 2, 4),
        {"hf": (1,)} | dict.fromkeys(["transformers", "vllm", "sglang", "torchtitan", "megatron"], (1, 2, 4)),
        (),
    )
    found = shardflow.inspect(ranks)
    assert (found.layouts, found.config_check.verdict) == ({"transformers": (1, 2, 4), "hf": (1,)}, "fits")


def test_rules_by_hand_are_not_mixed_with_the_plan(original, out):
    with pytest.raises(shardflow.RequestError, match="--layout transformers cuts any type"):
        shardflow.convert(original, out, tp=2, split="*q_b_proj.weight:0")
    assert shardflow.convert(original, out, tp=2, replicate="*").layout == "hf"


@pytest.mark.parametrize("ep", [1, 4])
@pytest.mark.parametrize("container", ["safetensors", "torch"])
def test_two_ranks_go_to_four_as_the_original_would(original, ranks, tmp_path, ep, container):
    options = {"tp": 4, "ep": ep, "format": container, "memory": "256KiB"}
    direct, indirect = (
        shardflow.convert(each, tmp_path / each.name, **options) for each in (original, ranks)
    )
    assert direct.files == indirect.files
    assert shardflow.verify(indirect.dest, against=original).comparison


def test_one_rank_has_the_live_names(model, ranks, out):
    shardflow.convert(ranks, out)
    expected = {key: tensor for key, tensor in model.state_dict().items() if key != "lm_head.weight"}
    assert_same(load_file(out / "model.safetensors"), expected)


@pytest.mark.parametrize("rank", [0, 1])
def test_load_gives_the_rank(original, ranks, rank):
    for source in (original, ranks):
        assert_same(shardflow.load(source, tp=2, ep=2, rank=rank), rank_of(ranks, rank, 2))


@pytest.mark.parametrize("mesh", [{"tp": 2, "format": "dcp"}, {"tp": 2, "ep": 2, "dp_shard": 3}])
def test_torch_loads_its_dcp_into_the_model(model, original, ranks, out, mesh):
    shardflow.convert(ranks, out, **mesh)
    state = {key: torch.zeros_like(tensor) for key, tensor in model.state_dict().items()}
    dcp.load(state, checkpoint_id=out, no_dist=True)
    assert_same(state, model.state_dict())
    assert shardflow.compare(out, original).equal


def test_the_manifest_is_enough(original, ranks, tmp_path):
    code = f"""
import sys, shardflow
sys.modules["transformers"] = None
ranks, original, out = {str(ranks)!r}, {str(original)!r}, {str(tmp_path)!r}
assert shardflow.convert(ranks, out + "/four", tp=4).config_check.verdict == "fits"
shardflow.convert(out + "/four", out + "/one", layout="hf")
assert shardflow.verify(ranks, against=original).comparison and shardflow.compare(ranks, original).equal
assert shardflow.load(ranks, tp=4, rank=3)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert_same(*(load_file(each / "model.safetensors") for each in (tmp_path / "one", original)))


def test_a_layout_option_is_not_passed_over(ranks, out):
    with pytest.raises(shardflow.RequestError, match="only one form in hf"):
        shardflow.convert(ranks, out, layout="hf", layout_option="experts=stacked")


@pytest.mark.parametrize("kind", ["deepseek_v3", "qwen3_moe"])
@pytest.mark.parametrize("ep", [1, 2])
def test_without_a_manifest_the_layout_must_be_named(tmp_path, kind, ep):
    tiny_model(kind).save_pretrained(saved := tmp_path / "saved")
    shardflow.convert(saved, ranks := tmp_path / "ranks", layout="transformers", tp=2, ep=ep)
    (ranks / "model.shardflow.json").unlink()
    with pytest.raises(shardflow.RequestError, match="--source-layout transformers"):
        shardflow.convert(ranks, out := tmp_path / "out", layout="hf")
    shardflow.convert(ranks, out := tmp_path / "out", source_layout="transformers", layout="hf")
    assert_same(*(load_file(each / "model.safetensors") for each in (out, saved)))
    assert shardflow.verify(out, against=ranks).comparison


def test_a_rank_of_another_shape_is_refused(ranks, tmp_path, out):
    copy = shutil.copytree(ranks, tmp_path / "copy")
    short = rank_of(ranks, 1, 2) | {"model.embed_tokens.weight": torch.zeros(47, 64)}
    save_file(short, copy / "model-tp-1-of-2.safetensors")
    with pytest.raises(shardflow.RequestError, match=r"expected \[48, 64\] on rank 1 of 2"):
        shardflow.convert(copy, out)


def test_compare_names_the_expert_that_differs(original, ranks, tmp_path):
    key = "model.layers.1.mlp.experts.3.up_proj.weight"
    other = with_tensors(original, tmp_path / "other", **{key: torch.zeros(48, 64)})
    assert [each.key for each in shardflow.compare(other, ranks).mismatches] == [key]
    assert [each.key for each in shardflow.compare(ranks, other).mismatches] == [f"{EXPERTS}[3, 48:96]"]
    with pytest.raises(shardflow.VerificationError, match="gate_up_proj"):
        shardflow.verify(ranks, against=other)


def test_a_head_that_is_not_the_tied_table_is_refused(original, tmp_path, out):
    untied = with_tensors(original, tmp_path / "untied", **{"lm_head.weight": torch.ones(97, 64)})
    for options in ({"tp": 2}, {"layout": "hf"}):
        with pytest.raises(shardflow.RequestError, match="should be the same table"):
            shardflow.convert(untied, out, **options)
    assert [each.key for each in shardflow.compare(untied, original).mismatches] == ["lm_head.weight"]


def test_what_transformers_passes_over_is_dropped_aloud_and_the_rest_refused(original, tmp_path, out):
    extra_layer, head = "model.layers.61.enorm.weight", "v_head.weight"
    source = with_tensors(
        original, tmp_path / "more", **{extra_layer: torch.ones(64), head: torch.ones(1, 64)}
    )
    with pytest.raises(shardflow.RequestError, match=f"{head}: transformers has no place"):
        shardflow.convert(source, out, tp=2)
    release = shardflow.convert(source, out, layout="transformers", tp=2, replicate=head)
    assert any(extra_layer in each and "does not load" in each for each in release.warnings)
    assert rank_of(out, 1, 2).keys() & {extra_layer, head} == {head}
    assert shardflow.verify(out, against=source).comparison


def test_a_cast_spares_what_transformers_keeps_in_float32(model, original, ranks, tmp_path):
    loaded = type(model).from_pretrained(original, dtype=torch.bfloat16).state_dict()
    assert {tensor.dtype for tensor in loaded.values()} == {torch.bfloat16, torch.float32}
    for source in (original, ranks):
        shardflow.convert(source, out := tmp_path / source.name, tp=2, dtype="bfloat16")
        assert all(tensor.dtype == loaded[key].dtype for key, tensor in rank_of(out, 0, 2).items())
        assert shardflow.verify(out, against=source).comparison.cast == "bfloat16"


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("deepseek_v3", {"tp": 3}, "shards across 1, 2 or 4 ranks"),
        ("deepseek_v3", {"tp": 2, "ep": 4}, "--ep 4 needs --tp 4"),
        ("deepseek_v3", {"ep": 2}, "--ep is for --layout transformers"),
        ("deepseek_v3", {"tp": 2, "layout": "hf"}, "--layout transformers"),
        ("deepseek_v3", {"tp": 2, "pp": 2}, "transformers has no pipeline stages"),
        ("gpt_oss", {"tp": 3, "ep": 3}, "4 experts do not divide by 3"),
        ("gemma2", {"tp": 2, "ep": 2}, "no expert-parallel plan"),
        ("qwen3_moe", {"tp": 2, "ep": 2, "layout": "hf"}, "hf has no expert parallelism"),
        ("gpt2", {"tp": 2}, "no tensor-parallel plan for GPT2LMHeadModel"),
        ("gpt2", {"tp": 2, "layout": "transformers"}, "no tensor-parallel plan for GPT2LMHeadModel"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, out, kind, options, cause):
    tiny_model(kind).save_pretrained(tmp_path / "saved")
    with pytest.raises(shardflow.RequestError, match=cause):
        shardflow.convert(tmp_path / "saved", out, **options)
    assert not out.exists()


def test_a_rank_may_get_nothing_of_a_tensor(tmp_path, out):
    (model := tiny_model("phi3", vocab_size=9, pad_token_id=0)).save_pretrained(saved := tmp_path / "saved")
    shardflow.convert(saved, out, tp=4)
    heads = [rank_of(out, rank, 4)["lm_head.weight"] for rank in range(4)]
    assert [len(head) for head in heads] == [3, 3, 3, 0]
    assert torch.equal(torch.cat(heads), model.lm_head.weight)
    assert shardflow.compare(shardflow.convert(out, tmp_path / "five", tp=5).dest, saved).equal


_VALUES = st.sampled_from(
    [0, 1, 2, 3, 64, 10**6, True, False, None, "", "{e}", "x.{i}", [], [1], [0, 0], [64]]
)
_FIELDS = sorted({*Tensor.model_fields, *Key.model_fields, "other"})


@settings(max_examples=60)
@given(st.sampled_from(["tensors", "live", "saved"]), st.integers(0, 99), st.sampled_from(_FIELDS), _VALUES)
def test_a_damaged_table_gives_a_result_or_our_own_error(
    ranks, tmp_path_factory, section, number, field, value
):
    copy = shutil.copytree(ranks, tmp_path_factory.mktemp("damaged") / "ranks")
    manifest = json.loads((copy / "model.shardflow.json").read_text())
    entries = manifest["family"][section]
    entries[number % len(entries)][field] = value
    (copy / "model.shardflow.json").write_text(json.dumps(manifest))
    try:
        assert shardflow.convert(copy, copy.with_name("out"), layout="hf").verification
    except shardflow.RequestError:
        assert not list(copy.parent.glob("out/*.safetensors"))
