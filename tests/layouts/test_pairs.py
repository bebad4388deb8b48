"""Any layout to any other, and what a user is told about them."""

import itertools
import json
import shlex

import pytest
import torch

import shardflow
from shardflow.schema.summaries import describe_conversion, describe_inspection
from tests.checkpoints import assert_same, save_cosmos, save_json, snapshot
from tests.oracles import by_hand, reference
from tests.oracles.by_hand import CONFIG, HEAD, QWEN2, QWEN3, TIED, save_hf, state_of
from tests.oracles.forward_passes import assert_same_logits
from tests.oracles.releases import assert_refused, loaded, ranks_of, read_dcp, save_dcp

FORMS = {
    "hf": {"tp": 2},
    "vllm": {"tp": 4, "pp": 2},
    "sglang": {"tp": 2},
    "meta": {"tp": 2},
    "torchtitan": {"tp": 2, "dp_shard": 3},
    "megatron": {"tp": 4, "pp": 3},
}
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": None}
BIASED = {"attention_bias": True, "mlp_bias": True}
VARIANTS = [
    ("vllm", BIASED, {"tp": 8, "max_file_size": "5kB"}),
    ("vllm", QWEN2 | TIED, {"tp": 2, "pp": 3, "layout_option": "scales=no"}),
    ("sglang", QWEN3 | TIED, {"tp": 4, "pp": 2}),
    ("sglang", MISTRAL, {"pp": 3}),
    ("meta", TIED, {"tp": 2, "layout_option": "embedding=columns"}),
    ("meta", MISTRAL, {"tp": 4, "layout_option": "kv_heads=repeat"}),
    ("torchtitan", TIED, {"pp": 2, "layout_option": "names=older"}),
    ("torchtitan", QWEN3, {"tp": 2, "layout_option": "names=older"}),
    ("torchtitan", QWEN3 | TIED, {"dp_shard": 4}),
    ("torchtitan", {}, {"tp": 2, "dp_shard": 2, "layout_option": "names=fused"}),
    ("torchtitan", {}, {"tp": 2, "format": "torch", "layout_option": "names=fused"}),
    ("megatron", BIASED, {"tp": 2, "dp_shard": 2}),
    ("megatron", QWEN3 | TIED, {"tp": 8, "pp": 2}),
]


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    root = tmp_path_factory.mktemp("releases")
    source = save_hf(root / "source")
    for layout, mesh in FORMS.items():
        shardflow.convert(source, root / layout, layout=layout, **mesh)
    return root


@pytest.mark.parametrize(("layout", "changes", "options"), VARIANTS)
def test_back_to_transformers(tmp_path, out, layout, changes, options):
    source = save_hf(tmp_path / "source", **changes)
    shardflow.convert(source, tmp_path / "there", layout=layout, **options)
    shardflow.convert(tmp_path / "there", out, layout="hf")
    assert_same_logits(out, source)
    (tmp_path / "there" / "model.shardflow.json").unlink()
    assert shardflow.compare(tmp_path / "there", source).equal


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(FORMS, 2)))
def test_every_pair_directly(releases, out, old, new):
    """Every source and every target is met both with a cast and with a tiny memory."""
    case = (list(FORMS).index(old) - list(FORMS).index(new)) % 6
    options = {3: {"memory": "16KiB"}, 1: {"dtype": "bfloat16"}}.get(case, {})
    state = {key: t.bfloat16() if "dtype" in options else t for key, t in state_of().items()}
    naming = {"layout_option": "names=older"} if new == "torchtitan" else {}
    result = shardflow.convert(releases / old, out, layout=new, tp=2, **options, **naming)
    found = [read_dcp(out / "release" if new == "megatron" else out)] if result.format == "dcp" else None
    expected = {
        "hf": reference.split(state, 2),
        "vllm": by_hand.vllm_ranks(state, 2),
        "sglang": by_hand.vllm_ranks(state, 2, scales=False),
        "meta": by_hand.meta_ranks(state, 2),
        "torchtitan": by_hand.meta_ranks(state, 1),
        "megatron": [by_hand.megatron_stacked(state, 256)],
    }
    assert_same(found or ranks_of(result), expected[new])
    assert json.loads((out / "config.json").read_text()) == CONFIG | {
        "dtype": options.get("dtype", "float32")
    }
    if case == 1:
        assert shardflow.verify(out, against=releases / "source").comparison.bytes
        found = shardflow.compare(releases / old, out, rtol=2**-8)
        assert found.only_in_a == found.only_in_b == ()
        assert {(m.dtypes, m.values) for m in found.mismatches} == {(("float32", "bfloat16"), None)}


@pytest.mark.parametrize("layout", FORMS)
def test_one_changed_value_is_found_from_any_layout(releases, tmp_path, layout):
    state = state_of()
    state["model.layers.2.self_attn.k_proj.weight"][5, 3] += 1
    other = save_hf(tmp_path, state)
    (mismatch,) = shardflow.compare(other, releases / layout).mismatches
    assert (mismatch.values.count, mismatch.values.first) == (1, (5, 3))
    with pytest.raises(shardflow.VerificationError, match="differs from the source in 1 element"):
        shardflow.verify(releases / layout, against=other)


def test_compare_names_the_part_of_a_fused_bias(tmp_path):
    state = state_of(**QWEN2)
    fused = by_hand.save_vllm(tmp_path / "vllm", by_hand.vllm_ranks(state, 2), **QWEN2)
    state["model.layers.1.self_attn.k_proj.bias"][0] += 1
    (mismatch,) = shardflow.compare(fused, save_hf(tmp_path / "hf", state, **QWEN2)).mismatches
    assert mismatch.key == "model.layers.1.self_attn.qkv_proj.bias (k)"


@pytest.mark.parametrize("layout", FORMS)
def test_a_release_is_kept_and_replaced_whole(releases, out, layout):
    before = snapshot(releases / layout)
    again = shardflow.convert(releases / "source", releases / layout, layout=layout, **FORMS[layout])
    assert again.status == "already-published"
    with pytest.raises(shardflow.RequestError, match="part of the source"):
        shardflow.convert(releases / layout, releases / layout, dtype="float16", overwrite=True)
    assert snapshot(releases / layout) == before

    shardflow.convert(releases / layout, out, **FORMS[layout])
    result = shardflow.convert(releases / "source", out, layout="sglang", overwrite=True)
    assert set(snapshot(out)) == {"model.shardflow.json", *(file.name for file in result.files)}


@pytest.mark.parametrize(
    ("layout", "stale"),
    [
        ("vllm", "model-rank-0-part-1.safetensors"),
        ("vllm", "model-pp-1-tp-0-part-0.safetensors"),
        ("sglang", "model-rank-2-part-0.safetensors"),
        ("meta", "consolidated.02.pth"),
        ("meta", "adapter.pth"),
    ],
)
def test_files_that_a_consumer_would_sweep_up(releases, out, layout, stale):
    save_json({}, out / stale)
    with pytest.raises(shardflow.RequestError, match=f"{stale} is not ours"):
        shardflow.convert(releases / "source", out, layout=layout, tp=2, overwrite=True)


@pytest.mark.parametrize("layout", FORMS)
def test_a_manifest_leads_to_every_file_where_nothing_can_be_listed(releases, monkeypatch, layout):
    def denied(folder):
        raise PermissionError

    monkeypatch.setattr("shardflow.storage.local.LocalFolder.files", denied)
    assert_same(loaded(releases / layout / "model.shardflow.json"), state_of())


def test_inspect_lists_the_layouts_and_their_sizes(releases, tmp_path):
    few, many = (1, 2), (1, 2, 4, 8)
    expected = {"hf": few, "vllm": many, "sglang": many, "meta": few, "torchtitan": few, "megatron": many}
    expected["transformers"] = few
    for layout in FORMS:
        assert shardflow.inspect(releases / layout).layouts == expected
    assert "vllm at tp 1, 2, 4 or 8" in describe_inspection(shardflow.inspect(releases / "source"))
    of_qwen2 = ["hf", "transformers", "vllm", "sglang", "megatron"]
    assert list(shardflow.inspect(save_hf(tmp_path, **QWEN2)).layouts) == of_qwen2


@pytest.mark.parametrize(
    ("layout", "line"),
    [
        ("hf", "it needs --layout vllm"),
        (
            "vllm",
            "vllm serve {shell} --load-format sharded_state "
            "--tensor-parallel-size 4 --pipeline-parallel-size 2",
        ),
        ("sglang", "sglang.launch_server --model-path {shell} --load-format sharded_state --tp-size 2\n"),
        ("meta", "ckpt_dir={python}, under torchrun --nproc_per_node 2"),
        ("torchtitan", "--checkpoint.initial_load_path {shell}\n"),
        ("megatron", "--load {shell} --ckpt-format torch_dist --tensor-model-parallel-size 4"),
    ],
)
def test_the_summary_gives_the_line_that_loads_it(releases, tmp_path, layout, line):
    dest = str(tmp_path / "Ann's $run {0}; v2")
    result = shardflow.convert(releases / "source", dest, layout=layout, **FORMS[layout])
    assert line.format(shell=shlex.quote(dest), python=repr(dest)) in describe_conversion(result)


def test_cosmos_has_no_place_in_hf(tmp_path, out):
    source = save_cosmos(tmp_path / "model.pt", context_dim=16)
    assert_refused("hf cannot hold cosmos models", source, out, layout="hf")


@pytest.mark.parametrize("layout", FORMS)
def test_a_config_that_ties_two_tensors_that_differ(tmp_path, out, layout):
    source = save_hf(tmp_path / "source", state_of(), **TIED)
    assert_refused("should be the same table as", source, out, layout=layout)
    shardflow.convert(source, out, layout=layout, drop=HEAD)
    assert_same(loaded(out), state_of(**TIED))


@pytest.mark.parametrize("layout", list(FORMS)[1:])
def test_what_a_consumer_would_miss_or_not_know_is_refused(tmp_path, out, layout):
    headless = save_hf(tmp_path / "headless", state_of(**TIED), architectures=["LlamaModel"])
    assert_refused(f"weight: {layout} needs it, and the model has no head", headless, out, layout=layout)
    extra = save_hf(tmp_path / "extra", state_of() | {"value_head.weight": torch.ones(1, 32)})
    assert_refused(f"value_head.weight: {layout} has no place", extra, out, layout=layout)
    (warning,) = shardflow.convert(extra, out, layout=layout, replicate="*", dry_run=True).warnings
    assert warning == f"carried over as they are, with no place in {layout}: value_head.weight"


def test_the_users_rules_come_before_the_table(tmp_path, out):
    state = {f"ema.{key.replace('mlp', 'ffn')}": tensor for key, tensor in state_of().items()}
    source = save_hf(tmp_path / "source", state | {"ema.step": torch.ones(1), "other": torch.ones(1)})
    rules = {"select": "ema", "rename": "ffn=mlp", "drop": "step", "layout": "vllm", "tp": 2}
    assert_same(ranks_of(shardflow.convert(source, out, **rules)), by_hand.vllm_ranks(state_of(), 2))
    assert shardflow.verify(out, against=source).comparison
    rules["drop"] = ["step", "*.1.ffn.up_proj.weight"]
    assert_refused("vllm fuses it with a tensor that is not there", source, tmp_path / "no", **rules)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "hf", "pp": 2}, "hf has no pipeline stages"),
        ({"layout": "vllm", "pp": 4}, "3 layers cannot fill 4 stages"),
        ({"layout": "vllm", "format": "torch"}, "written only as safetensors"),
        ({"layout": "megatron", "format": "safetensors"}, "written only as dcp or torch"),
        ({"layout": "torchtitan", "format": "safetensors", "pp": 2}, "has stages only as dcp"),
        ({"layout": "meta", "layout_option": "embedding=column"}, "expected rows or columns"),
    ],
)
def test_a_form_that_the_layout_lacks(releases, out, options, message):
    assert_refused(message, releases / "source", out, **options)


@pytest.mark.parametrize("family", ["mistral", "olmoe"])
def test_another_layouts_keys_are_never_published_as_hf(tmp_path, out, family):
    """from_pretrained would find none of its keys, and start from random weights."""
    source = save_dcp(by_hand.meta_ranks(state_of(), 1)[0], tmp_path / "step-1")
    save_json(CONFIG | {"model_type": family}, source / "config.json")
    assert_refused(f"no table for {family} models in torchtitan", source, out, layout="hf")
    assert shardflow.convert(source, out, format="safetensors").layout == "plain"


@pytest.mark.parametrize("layout", ["meta", "torchtitan", "megatron"])
def test_a_config_with_other_heads_than_the_manifest(releases, tmp_path, out, layout):
    """All shapes are the same."""
    config = save_json(CONFIG | {"num_attention_heads": 4, "num_key_value_heads": 1}, tmp_path / "c.json")
    assert_refused("disagrees with .*heads: 4, against 8", releases / layout, out, layout="hf", model=config)


@pytest.mark.parametrize("change", [{"kv_heads": 0}, {"layers": 10**9}, {"experts": 10**9}, {"vocab": -1}])
def test_a_manifest_with_an_impossible_model(releases, tmp_path, out, change):
    shardflow.convert(releases / "source", tmp_path / "release", layout="megatron")
    (tmp_path / "release" / "config.json").unlink()
    manifest = json.loads((path := tmp_path / "release" / "model.shardflow.json").read_text())
    save_json(manifest | {"model": manifest["model"] | change}, path)
    assert_refused("not a valid manifest", path, out, layout="torchtitan")
