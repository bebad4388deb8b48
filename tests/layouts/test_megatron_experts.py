"""Mixtures of experts in Megatron: its expert-parallel ranks, its virtual stages, and its router's args.

The ranks here start from our own, which the digests show to be what Megatron loads."""

import argparse
import contextlib
import json
import re
import shutil

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import shardflow
from shardflow.layouts import megatron_experts
from shardflow.models.configs import rotary, with_defaults
from tests.checkpoints import assert_same, read, save, save_json
from tests.consumers.cases import Case
from tests.oracles import by_hand, tiny_models
from tests.oracles.releases import assert_refused, read_dcp
from tests.oracles.tiny_configs import CONFIGS

_SIZES = {"num_layers": 4, "hidden_size": 128, "ffn_hidden_size": 192, "num_attention_heads": 4}
_SIZES |= {"vocab_size": 300, "padded_vocab_size": None, "rotary_base": 50000, "moe_router_topk": 2}
ARGS = {
    "mixtral": _SIZES | {"kv_channels": 32, "num_experts": 4},
    "qwen3_moe_dense_layer": _SIZES
    | {"kv_channels": 64, "num_experts": 4, "qk_layernorm": True}
    | {"moe_ffn_hidden_size": 48, "moe_layer_freq": [1, 0, 1, 1]},
    "deepseek_v3": _SIZES
    | {
        "group_query_attention": False,
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "kv_channels": 32,
    }
    | {"q_lora_rank": 72, "kv_lora_rank": 40, "qk_head_dim": 24, "qk_pos_emb_head_dim": 16, "v_head_dim": 32}
    | {"num_experts": 8, "moe_ffn_hidden_size": 48, "moe_shared_expert_intermediate_size": 96}
    | {"moe_layer_freq": [0, 1, 1, 1], "moe_router_score_function": "sigmoid", "layernorm_epsilon": 1e-6}
    | {"moe_router_enable_expert_bias": True, "moe_router_topk_scaling_factor": 2.5}
    | {"moe_router_num_groups": 2, "moe_router_group_topk": 1},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


def save_job(models, folder, name, tp=1, pp=1, ep=2, option="", **changes):
    """With args, extra state and an optimizer, and with no manifest or config."""
    ours = Case("megatron", name, tp, pp, ep, option, "torch").convert(models, folder.with_name("ours"))
    args = by_hand.megatron_args(tp, pp, **ARGS[name] | {"expert_model_parallel_size": ep} | changes)
    for file in ours.glob("release/*/*.pt"):
        document = read(file) | {"args": args, "optimizer": {"state": {"exp_avg": torch.rand(4)}}}
        document["model"]["decoder.layers.0.self_attention.linear_proj._extra_state"] = torch.rand(2).byte()
        save(document, folder / "iter_0000007" / file.parent.name / file.name)
    shutil.rmtree(ours)
    return folder / "iter_0000007"


@pytest.mark.parametrize(
    ("name", "mesh", "option", "folder"),
    [
        ("mixtral", (2, 1, 4), "", "mp_rank_01_003"),
        ("mixtral", (1, 2, 1), "experts=grouped", "mp_rank_00_001"),
        ("qwen3_moe_dense_layer", (2, 2, 2), "spec=local", "mp_rank_01_001_001"),
        ("deepseek_v3", (2, 4, 2), "experts=grouped", "mp_rank_01_003_001"),
        ("deepseek_v3", (2, 1, 2), "spec=local", "mp_rank_01_001"),
    ],
)
def test_a_jobs_ranks_are_read_by_their_args(models, tmp_path, out, name, mesh, option, folder):
    job = save_job(models, tmp_path / "job", name, *mesh, option)
    assert max(path.name for path in job.iterdir()) == folder
    source = shardflow.convert(job, out, layout="hf").source
    assert (source.tp, source.pp, source.ep) == mesh
    assert_same(read(out / "model.safetensors"), tiny_models.state(name))
    config = json.loads((out / "config.json").read_text())
    named = [field for field in (*megatron_experts.SHOWN_BY_NO_SHAPE, "model_type") if field in CONFIGS[name]]
    assert [config[field] for field in named] == [CONFIGS[name][field] for field in named]


def test_our_ranks_are_a_release_like_any_other(models, tmp_path, out):
    source, ranks = tiny_models.folder(models, "deepseek_v3_tied"), tmp_path / "ranks"
    options = {"layout": "megatron", "tp": 2, "pp": 2, "ep": 2}
    shardflow.convert(source, ranks, format="torch", **options)
    assert shardflow.convert(source, ranks, format="torch", **options).status == "already-published"
    assert shardflow.verify(ranks, against=source).comparison.tensors
    assert shardflow.compare(ranks / "model.shardflow.json", source).equal
    last = read(ranks / "release/mp_rank_01_001_001/model_optim_rng.pt")
    assert_same(shardflow.load(source, rank=7, **options), last.pop("model"))
    assert last == {"checkpoint_version": 3.0, "iteration": 0}
    shardflow.convert(ranks, out, ep=4)
    assert len(list(out.glob("release/*.distcp"))) == 4
    assert shardflow.compare(out, source).equal


def test_torch_dist_stacks_layers_and_experts(models, out):
    Case("megatron", "mixtral", 2, 2, 2).convert(models, out)
    state = tiny_models.state("mixtral")
    stacked = read_dcp(out / "release")["decoder.layers.mlp.experts.experts.linear_fc1.weight"]
    gate, up = (state[f"model.layers.3.block_sparse_moe.experts.2.{name}.weight"] for name in ("w1", "w3"))
    assert stacked.shape[:2] == (4, 4)
    assert torch.equal(stacked[3, 2], torch.cat([gate, up]))


def test_the_flags_are_those_of_the_model(models, out):
    usage = shardflow.convert(
        tiny_models.folder(models, "deepseek_v3_yarn"), out, layout="megatron", ep=2
    ).usage
    for flags in (
        "--expert-model-parallel-size 2 --transformer-impl transformer_engine",
        "--moe-layer-freq '[0,1,1,1]' --moe-router-topk 2 --multi-latent-attention --q-lora-rank 72",
        "--rope-type yarn --rotary-scaling-factor 40.0 --mscale 1.0 --mscale-all-dim 1.0",
        "--moe-router-num-groups 2 --moe-router-group-topk 1 --moe-router-topk-scaling-factor 2.5",
    ):
        assert flags in usage
    assert "--group-query-attention" not in usage


def test_virtual_stages_take_turns(tmp_path, out):
    """Six layers on two stages of two virtual stages each, as 1, 2, 2 and 1."""
    state = by_hand.state_of(num_hidden_layers=6)
    chunks = by_hand.megatron_ranks(state, 1, (1, 2, 2, 1))
    args = by_hand.megatron_args(1, 2, num_layers=6, virtual_pipeline_model_parallel_size=2)
    for stage in range(2):
        document = {"args": args, "model0": chunks[stage], "model1": chunks[2 + stage]}
        save(document, tmp_path / "job" / f"mp_rank_00_{stage:03}" / "model_optim_rng.pt")
    shardflow.convert(tmp_path / "job", out, layout="hf")
    assert_same(read(out / "model.safetensors"), state)


@pytest.mark.parametrize(
    ("mesh", "lost", "message"),
    [
        ((1, 1, 4), ["00_003"], "with ep 4, but has the files of tp 1 and pp 1 with ep 3"),
        ((1, 2, 2), ["00_001_000"], "2 ranks of expert parallelism on stage 1"),
        ((2, 2, 2), ["00_001_001"], "2 ranks on stage 1 and expert-parallel rank 1"),
        ((2, 1, 2), ["00_001", "01_000"], "read only from torch_dist"),
    ],
)
def test_a_lost_rank(models, tmp_path, out, mesh, lost, message):
    job = save_job(models, tmp_path / "job", "mixtral", *mesh)
    for name in lost:
        shutil.rmtree(job / f"mp_rank_{name}")
    assert_refused(message, job, out, layout="hf")


def test_the_copies_on_expert_parallel_ranks_must_agree(models, tmp_path, out):
    file = save_job(models, tmp_path / "job", "mixtral") / "mp_rank_00_001" / "model_optim_rng.pt"
    with torch.serialization.safe_globals([argparse.Namespace]):
        document = torch.load(file)
    document["model"]["decoder.layers.2.mlp.router.weight"][0, 0] += 1
    save(document, file)
    assert_refused(re.escape("layers.2.mlp.router.weight (ep rank 1)"), file.parents[1], out, layout="hf")
    result = shardflow.convert(file.parents[1], out, layout="hf", replicas="first")
    assert result.verification.differing_replicas == ("decoder.layers.2.mlp.router.weight",)
    assert_same(read(out / "model.safetensors"), tiny_models.state("mixtral"))


def test_a_key_rule_covers_a_keys_copies(models, tmp_path, out):
    job, key = save_job(models, tmp_path / "job", "mixtral", pp=2), "decoder.layers.1.other.weight"
    for file in job.glob("*/*.pt"):
        with torch.serialization.safe_globals([argparse.Namespace]):
            document = torch.load(file)
        save(document | {"model": document["model"] | {key: torch.ones(2)}}, file)
    assert_refused("an earlier rank holds it too", job, out, layout="hf", replicate="*other*")
    shardflow.convert(job, out, layout="hf", drop="*.other.weight")
    assert_same(read(out / "model.safetensors"), tiny_models.state("mixtral"))


def test_expert_parallel_ranks_are_not_joined_without_a_table(models, tmp_path, out):
    job = save_job(models, tmp_path / "job", "mixtral")
    assert_refused("expert-parallel ranks are not joined", job, out, layout="plain", source_tp=1)


def test_two_jobs_ranks_are_compared(models, tmp_path):
    first = save_job(models, tmp_path / "first", "mixtral", tp=2)
    assert shardflow.compare(first, save_job(models, tmp_path / "second", "mixtral", pp=2)).equal


def test_a_config_that_leaves_out_a_setting_means_transformers_default(models, tmp_path, out):
    name, absent = "qwen3_moe_dense_layer", "norm_topk_prob"
    config = save_json({k: v for k, v in CONFIGS[name].items() if k != absent}, tmp_path / "config.json")
    assert_refused(
        f"{absent}: False", save_job(models, tmp_path / "job", name), out, layout="hf", model=config
    )


@pytest.mark.parametrize("family", ["mistral", "mixtral", "qwen3_moe", "deepseek_v3"])
def test_those_defaults_are_transformers(family):
    theirs = transformers.AutoConfig.for_model(family).to_dict()
    assert rotary({"model_type": family}) == rotary(theirs)
    assert with_defaults({"model_type": family}).items() <= (theirs | theirs["rope_parameters"]).items()


@pytest.mark.parametrize("field", [{"mscale": 3.0}, {"mscale_all_dim": None}, {"beta_fast": 16}])
def test_a_config_must_scale_as_the_args_do(models, tmp_path, out, field):
    job = save_job(models, tmp_path / "job", "deepseek_v3", rotary_scaling_factor=40.0, mscale_all_dim=1.0)
    config = CONFIGS["deepseek_v3_yarn"]
    other = save_json(config | {"rope_scaling": config["rope_scaling"] | field}, tmp_path / "other.json")
    assert_refused(f"disagrees with the args.*{next(iter(field))}", job, out, layout="hf", model=other)
    shardflow.convert(job, out, layout="hf", model=save_json(config, tmp_path / "config.json"))


def test_mixtrals_window_is_not_lost_in_silence(models, tmp_path, out):
    config = save_json(CONFIGS["mixtral"] | {"sliding_window": 16}, tmp_path / "config.json")
    result = shardflow.convert(tiny_models.folder(models, "mixtral"), out, layout="megatron", model=config)
    assert "sliding window" in result.warnings[0]


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("mixtral", {"moe_router_pre_softmax": True}, "softmax comes first"),
        ("mixtral", {"moe_router_score_function": "sigmoid"}, "does not score by softmax"),
        ("mixtral", {"moe_router_load_balancing_type": ["sinkhorn"]}, "balances by sinkhorn"),
        ("mixtral", {"moe_apply_probs_on_input": True}, "moe_apply_probs_on_input is True"),
        ("mixtral", {"expert_tensor_parallel_size": 2}, "read only from torch_dist"),
        ("qwen3_moe_dense_layer", {"moe_router_topk_scaling_factor": 2.0}, "scales its scores"),
        ("deepseek_v3", {"moe_router_topk": 3}, "other than its two best experts"),
        ("deepseek_v3", {"moe_layer_freq": [1, 0, 1, 1]}, "dense layers are not the first"),
        ("deepseek_v3", {"rotary_scaling_factor": 40.0, "mscale": 0.7}, "cannot scale its rotary"),
    ],
    ids=str,
)
def test_a_router_that_transformers_does_not_have(models, tmp_path, out, name, args, message):
    assert_refused(message, save_job(models, tmp_path / "job", name, **args), out, layout="hf")


@pytest.mark.parametrize("field", [{"routed_scaling_factor": 1.0}, {"n_group": 1}, {"norm_topk_prob": False}])
def test_a_config_must_route_as_the_args_do(models, tmp_path, out, field):
    config = save_json(CONFIGS["deepseek_v3"] | field, tmp_path / "config.json")
    job = save_job(models, tmp_path / "job", "deepseek_v3")
    assert_refused(f"disagrees with the args.*{next(iter(field))}", job, out, layout="hf", model=config)


@pytest.mark.parametrize(
    ("name", "ep", "message"), [("mixtral", 3, "4 experts cannot be dealt to 3"), ("llama", 2, "0 experts")]
)
def test_the_experts_must_divide(models, out, name, ep, message):
    assert_refused(message, tiny_models.folder(models, name), out, layout="megatron", ep=ep)


_ANYTHING = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.lists(st.integers())
)


@settings(max_examples=300)
@given(
    st.sampled_from(list(ARGS.values())),
    st.dictionaries(st.sampled_from(list(ARGS["deepseek_v3"])), _ANYTHING, max_size=2),
)
def test_any_args_give_a_config_or_a_reason(args, changes):
    args = args | changes
    with contextlib.suppress(shardflow.RequestError):
        if args["num_experts"] and not megatron_experts.unlike_any_family(args):
            assert megatron_experts.config_fields(args, "args")["num_experts_per_tok"] > 0
