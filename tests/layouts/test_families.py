"""The families whose table is only for a consumer's layout. tests/consumers proves their keys."""

import contextlib
import copy
import functools
import json
import shutil
import warnings

import pytest
import torch
import transformers

import shardflow
from shardflow.models.built_in import built_in_model
from shardflow.models.table_files import built_in_families, family_file, inherited
from tests.checkpoints import assert_same, read, save, save_json
from tests.consumers import cases, digests
from tests.oracles import tiny_models
from tests.oracles.releases import assert_refused, ranks_of
from tests.oracles.tiny_configs import CONFIGS

SERVED = [case for case in cases.DIGESTED if case.family in cases.LATER and case.mesh == (2, 1, 1)]
IN_VLLM = [case for case in SERVED if case.layout == "vllm"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


def changed(models, name, folder, extra=None, **fields):
    config = copy.deepcopy(CONFIGS[name])
    config.get("text_config", config).update(fields)
    save(tiny_models.state(name) | (extra or {}), folder / "model.safetensors")
    return save_json(config, folder / "config.json").parent


def without_manifest(release):
    (release / "model.shardflow.json").unlink()
    return release


def test_each_layout_of_each_family_has_a_case_before_its_consumer():
    every = [*cases.SERVED, *cases.MEGATRON, *cases.MEGATRON_SPECS, *cases.META, *cases.TORCHTITAN["0.3"]]
    claimed = {(name, layout) for name in built_in_families() for layout in family_file(name).proven}
    elsewhere = ("hf", "transformers", "cosmos", "cosmos-te")
    assert {pair for pair in claimed if pair[1] not in elsewhere} == {(c.family, c.layout) for c in every}


@pytest.mark.parametrize("family", cases.LATER)
def test_a_field_that_a_config_leaves_out_has_transformers_default(family):
    full = transformers.AutoConfig.for_model(family).to_dict()
    bare = copy.deepcopy(full)
    for path, entry in inherited(family, "config").items():
        outer, _, name = path.rpartition(".")
        # Where either name will do, the config class fills in the other.
        if not isinstance(entry, str) and name not in (
            "num_experts",
            "num_local_experts",
            "moe_intermediate_size",
        ):
            for fields in [bare[outer]] if outer else [bare, bare.get("text_config", {})]:
                fields.pop(name, None)
    assert built_in_model(bare, "bare") == built_in_model(full, "full")


@pytest.mark.parametrize("case", SERVED, ids=str)
def test_a_servers_files_go_back_without_a_manifest(models, tmp_path, out, case):
    ranks = without_manifest(case.convert(models, tmp_path / "ranks"))
    stated = case.layout if case.family == "phi3" else None
    result = shardflow.convert(ranks, out, layout="hf", source_layout=stated)
    assert (result.source.layout, result.config_check.verdict) == (case.layout, "fits")
    assert_same(read(out / "model.safetensors"), tiny_models.state(case.model))


@pytest.mark.parametrize("case", IN_VLLM, ids=str)
def test_a_trainers_live_names_give_the_same_files(models, tmp_path, out, case):
    source = tiny_models.folder(models, case.model)
    model_class = getattr(transformers, CONFIGS[case.model]["architectures"][0])
    save(model_class.from_pretrained(source).state_dict(), tmp_path / "live" / "pytorch_model.bin")
    shutil.copy(source / "config.json", tmp_path / "live")
    shardflow.convert(tmp_path / "live", out, layout="vllm", tp=2)
    assert digests.of_folder(out) == digests.committed()[str(case)]


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss", "qwen3_5_moe"])
def test_one_servers_ranks_are_a_source_for_every_command(models, tmp_path, out, name):
    source, ranks = tiny_models.folder(models, name), tmp_path / "ranks"
    usage = shardflow.convert(source, ranks, layout="sglang", tp=2, ep=2, pp=2).usage
    assert "--tp-size 2 --pp-size 2 --moe-runner-backend triton --ep-size 2" in usage
    result = shardflow.convert(ranks, out, layout="vllm", tp=2)
    assert digests.of_folder(out) == digests.committed()[str(cases.Case("vllm", name, 2))]
    assert shardflow.verify(out, against=source).comparison.tensors
    assert shardflow.compare(ranks, source).equal
    assert shardflow.compare(out, ranks).equal
    assert_same(shardflow.load(source, layout="vllm", tp=2, rank=1), ranks_of(result)[1])
    assert {"hf", "vllm", "sglang"} <= set(shardflow.inspect(ranks).layouts) & set(
        shardflow.inspect(source).layouts
    )


def test_a_changed_expert_shows_in_a_comparison(models, tmp_path, out):
    key = "model.layers.2.mlp.experts.5.up_proj.weight"
    other = changed(models, "deepseek_v3", tmp_path / "other", {key: torch.zeros(48, 128)})
    shardflow.convert(tiny_models.folder(models, "deepseek_v3"), out, layout="vllm", tp=2, ep=2)
    assert not shardflow.compare(other, out).equal


@pytest.mark.parametrize(
    ("name", "key", "fields"),
    [
        ("deepseek_v3", "model.layers.4.eh_proj.weight", {"num_nextn_predict_layers": 1}),
        ("glm4_moe", "model.layers.4.mlp.gate.weight", {"num_nextn_predict_layers": 1}),
        ("qwen3_5", "mtp.fc.weight", {}),
    ],
)
def test_multi_token_prediction_is_dropped_with_a_warning(models, tmp_path, out, name, key, fields):
    source = changed(models, name, tmp_path / "source", {key: torch.ones(8, 128)}, **fields)
    result = shardflow.convert(source, out, layout="vllm", tp=2)
    assert "dropped 1 key for multi-token prediction" in result.warnings[0]
    assert digests.of_folder(out) == digests.committed()[str(cases.Case("vllm", name, 2))]


def test_a_further_layer_is_no_draft_unless_the_config_has_one(models, tmp_path, out):
    extra = {"model.layers.4.mlp.gate.weight": torch.ones(8, 128)}
    source = changed(models, "deepseek_v3", tmp_path / "source", extra)
    assert_refused("layers.4.mlp.gate.weight: .* has no such tensor", source, out, layout="vllm")


@pytest.mark.parametrize(
    ("name", "fields", "options", "message"),
    [
        ("gemma2", {}, {"layout": "vllm"}, "cannot have a head of its own"),
        ("gemma3", {}, {"layout": "sglang"}, "scores with the embedding"),
        ("granite", {}, {"layout": "sglang", "pp": 2}, "has no pipeline stages"),
        ("granite_biases", {}, {"layout": "sglang"}, "q_proj.bias: sglang has no place for it"),
        ("glm4_tied", {}, {"layout": "sglang", "pp": 2}, "tied head over several stages"),
        ("olmo3", {}, {"layout": "vllm", "tp": 4}, "across 1 or 2 ranks.*2 KV heads do not divide by 4"),
        ("gpt_oss", {}, {"layout": "vllm", "tp": 4}, "2 KV heads do not divide by 4"),
        ("gpt_oss", {"swiglu_limit": 9.0}, {"layout": "vllm"}, "a swiglu_limit of 7"),
        ("gpt_oss", {}, {"layout": "torchtitan", "layout_option": "names=fused"}, "Use 0.3's names"),
        ("deepseek_v3", {"scoring_func": "softmax"}, {"layout": "vllm"}, "would route otherwise"),
        ("deepseek_v3", {"rope_interleave": False}, {"layout": "sglang"}, "rope_interleave is off"),
        ("deepseek_v3", {"rope_interleave": False}, {"layout": "megatron"}, "rope_interleave off"),
        ("deepseek_v3", {"norm_topk_prob": False}, {"layout": "megatron"}, "cannot follow norm_topk_prob"),
        ("deepseek_v3", {"num_experts_per_tok": 3}, {"layout": "megatron"}, "other than its two best"),
        ("deepseek_v3", {"kv_lora_rank": "40"}, {"layout": "vllm"}, "kv_lora_rank: Input should be"),
        ("deepseek_v3", {"kv_lora_rank": 48}, {"layout": "vllm"}, r"kv_a_layernorm.weight: expected \[48\]"),
        ("qwen2_moe", {}, {"layout": "vllm", "tp": 2, "ep": 4}, "--ep 4 needs --tp 4"),
        ("qwen2_moe_dense_layer", {}, {"layout": "sglang"}, "dense layers among the experts"),
        (
            "qwen3_next",
            {"layer_types": ["linear_attention", *["full_attention"] * 3]},
            {"layout": "sglang"},
            "every so many layers",
        ),
        ("qwen3_next", {"layer_types": ["full_attention"]}, {"layout": "vllm"}, "does not describe a model"),
        ("qwen3_vl", {}, {"layout": "vllm", "pp": 4}, "at least 2 layers on its first stage"),
        ("qwen2_5_vl", {}, {"layout": "vllm", "tp": 2, "ep": 2}, "no expert-parallel plan"),
        ("phi3", {}, {"layout": "megatron"}, "megatron cannot hold phi3 models, only "),
        ("phi3", {"architectures": ["Phi3Model"]}, {"layout": "vllm"}, "only for Phi3ForCausalLM, and the"),
    ],
    ids=str,
)
def test_what_a_consumer_would_not_run_rightly_is_refused(
    models, tmp_path, out, name, fields, options, message
):
    assert_refused(message, changed(models, name, tmp_path / "source", **fields), out, **options)


def test_a_missing_table_is_all_that_is_said(models, tmp_path, out):
    source = changed(models, "olmo2", tmp_path / "source", model_type="own")
    with pytest.raises(shardflow.RequestError, match="no table for own models in vllm") as refusal:
        shardflow.convert(source, out, layout="vllm", tp=2)
    assert len(refusal.value.problems) == 1


@pytest.mark.parametrize(
    ("name", "layout", "path", "value"),
    [
        ("gemma2_tied_lacking", "sglang", ["hidden_act"], "gelu_pytorch_tanh"),
        ("deepseek_v3_lacking", "vllm", ["scoring_func"], "sigmoid"),
        ("qwen3_next_lacking", "sglang", ["full_attention_interval"], 2),
        ("qwen3_5_tied_lacking", "vllm", ["text_config", "tie_word_embeddings"], True),
    ],
)
def test_the_config_gets_what_the_server_needs(models, out, name, layout, path, value):
    config = json.loads((cases.Case(layout, name).convert(models, out) / "config.json").read_text())
    assert functools.reduce(dict.get, path, config) == value


def test_a_config_class_that_would_mislead_vllm_is_not_named(models, tmp_path, out):
    source = changed(models, "phi3", tmp_path / "source", auto_map={"AutoConfig": "configuration.Phi3Config"})
    result = shardflow.convert(source, out, layout="vllm", tp=2)
    assert "config.json is published without auto_map, for vllm" in result.warnings
    assert json.loads((out / "config.json").read_text()) == CONFIGS["phi3"]
    assert shardflow.convert(source, out, layout="vllm", tp=2).status == "already-published"


def test_qwen3_5_under_the_prefixes_that_some_trainers_save(models, tmp_path, out):
    def longer(key):
        key = key.replace("model.language_model.", "model." + "language_model." * 3)
        return key.replace("model.visual.", "model.language_model.visual.")

    source = changed(models, "qwen3_5", tmp_path / "source")
    save(
        {longer(key): tensor for key, tensor in tiny_models.state("qwen3_5").items()},
        source / "model.safetensors",
    )
    shardflow.convert(source, out, layout="vllm", tp=2)
    assert digests.of_folder(out) == digests.committed()[str(cases.Case("vllm", "qwen3_5", 2))]


def test_whose_ranks_of_phi3_these_are_is_not_guessed(models, tmp_path, out):
    ranks = tmp_path / "ranks"
    result = shardflow.convert(tiny_models.folder(models, "phi3"), ranks, layout="vllm", tp=2)
    assert "on its Transformers backend" in result.warnings[0]
    assert_refused("Say which it is with --source-layout", without_manifest(ranks), out, layout="hf")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "hf", "tp": 2}, "only on one rank"),
        ({"layout": "transformers", "tp": 2}, "convert to that"),
    ],
)
def test_a_servers_ranks_go_to_other_ranks_only_where_a_consumer_has_proven_them(
    models, tmp_path, out, options, message
):
    ranks = cases.Case("vllm", "glm4", 2).convert(models, tmp_path / "ranks")
    assert_refused(message, ranks, out, **options)


def test_a_cast_spares_the_router_as_transformers_does(models, out):
    source = tiny_models.folder(models, "deepseek_v3")
    rank, _ = ranks_of(shardflow.convert(source, out, layout="vllm", tp=2, dtype="bfloat16"))
    precise = {key for key, tensor in rank.items() if tensor.dtype == torch.float32 and tensor.shape}
    assert {key.partition(".experts.")[2] for key in precise} == {
        "gate.weight",
        "gate.e_score_correction_bias",
    }


@pytest.mark.parametrize("names", ["older", "current"])
def test_a_router_that_torchtitan_has_biased_is_no_qwen(models, tmp_path, out, names):
    source = tiny_models.folder(models, "qwen3_moe")
    with warnings.catch_warnings(action="ignore"):
        state = shardflow.load(source, layout="torchtitan", layout_option=f"names={names}")
    bias = next(key for key in state if "expert_bias" in key)
    trained = save(state | {bias: torch.full((4,), 0.01)}, tmp_path / "trained" / "model.pt")
    assert_refused("is not a bias of zero", trained, out, layout="hf", model=source / "config.json")


@pytest.mark.parametrize(
    ("layout", "name", "options", "stays"),
    [
        ("vllm", "glm4", {"source_tp": 1}, "vllm"),
        ("vllm", "glm4", {"source_tp": 1, "tp": 2, "split": "*o_proj.weight:1", "replicate": "*"}, "vllm"),
        ("megatron", "mixtral", {}, "plain"),
        ("megatron", "qwen3_moe", {"model": "config.json", "format": "safetensors"}, "plain"),
        ("torchtitan", "qwen3_moe", {}, "plain"),
    ],
)
def test_a_request_that_needs_no_table_uses_none(models, tmp_path, out, layout, name, options, stays):
    """So it makes the release that it made before there was one."""
    saved = without_manifest(cases.Case(layout, name).convert(models, tmp_path / "saved"))
    with contextlib.chdir(saved):
        result = shardflow.convert(saved, out, **options)
    assert (result.model, result.layout) == (None, stays)


def test_transformers_names_from_a_server_are_cut_by_transformers_plan(models, tmp_path, out):
    ranks = cases.Case("vllm", "glm4", 2).convert(models, tmp_path / "ranks")
    shardflow.convert(ranks, tmp_path / "hf", layout="hf")
    assert shardflow.convert(tmp_path / "hf", out, tp=2).layout == "transformers"


@pytest.mark.parametrize(
    "sizes", [{}, {"tower_layers": 10**9}, {"tower_heads": 0}, {"patch": [1]}, {"patch": -1}]
)
def test_a_manifest_with_damaged_sizes(models, tmp_path, out, sizes):
    ranks = cases.Case("vllm", "qwen3_vl", 2).convert(models, tmp_path / "ranks")
    manifest = json.loads((ranks / "model.shardflow.json").read_text())
    manifest["model"]["sizes"] = sizes and manifest["model"]["sizes"] | sizes
    save_json(manifest, ranks / "model.shardflow.json")
    (ranks / "config.json").unlink()
    assert_refused("no qwen3_vl model has these sizes", ranks, out, layout="sglang")
