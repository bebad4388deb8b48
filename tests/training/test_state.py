"""What --training-state carries, what it refuses, and what it says."""

import copy
import io
import json
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import shardflow
from shardflow.formats import torch_writer
from tests.checkpoints import LLAMA, assert_same, distinct, llama_state, read, save, save_json, save_llama
from tests.cluster.test_driver import contents, convert_on_pool
from tests.oracles import zero

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LAYER = "model.layers.0"
GATE, UP, QUERY = (
    f"{LAYER}.mlp.gate_proj.weight",
    f"{LAYER}.mlp.up_proj.weight",
    f"{LAYER}.self_attn.q_proj.weight",
)
FUSING = {"layout": "torchtitan", "layout_option": "names=fused"}
TRAINER = {"layout": "hf", "format": "safetensors"}


def run():
    """As `get_state_dict` nests it."""
    weights = llama_state()
    state = {
        key: {"step": torch.tensor(5.0)}
        | {name: distinct(name + key, each.shape) for name in ("exp_avg", "exp_avg_sq")}
        for key, each in weights.items()
    }
    group = {"lr": 0.1, "betas": (0.9, 0.95), "weight_decay": 0.1, "params": list(weights)}
    return {"model": weights, "optimizer": {"state": state, "param_groups": [group]}}


def saved_run(folder, state):
    dcp.save(state, checkpoint_id=folder, no_dist=True)
    return save_json(LLAMA, folder / "config.json").parent


def by_position(folder, change=lambda optimizer: None, **config):
    """As accelerate saves it."""
    optimizer = run()["optimizer"]
    with torch.device("meta"):
        names = list(transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)).state_dict())
    optimizer["state"] = {number: optimizer["state"][name] for number, name in enumerate(names)}
    optimizer["param_groups"][0]["params"] = list(range(len(names)))
    change(optimizer)
    save(optimizer, save_llama(folder, **config) / "optimizer.bin")
    return folder


def loaded(folder):
    dcp_to_torch_save(folder, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def test_a_moment_and_an_ema_are_laid_out_as_their_weight_would_be(tmp_path, out):
    state = run() | {"ema": {key: distinct("ema" + key, each.shape) for key, each in llama_state().items()}}
    source = saved_run(tmp_path / "run", state)
    shardflow.convert(source, out, training_state=True, tp=2, dp_shard=2, **FUSING)
    moments = {key: own["exp_avg_sq"] for key, own in state["optimizer"]["state"].items()}
    expected = shardflow.load(moments, model=source, **FUSING)
    assert_same({key: loaded(out)["optimizer"][f"state.{key}.exp_avg_sq"] for key in expected}, expected)
    shardflow.convert(source, tmp_path / "hf", training_state=True, dp_shard=2)
    assert_same(loaded(tmp_path / "hf")["ema"], state["ema"])


def test_a_cast_leaves_the_state_and_deepspeeds_masters_alone(tmp_path, out):
    source = saved_run(tmp_path / "run", state := run())
    result = shardflow.convert(source, tmp_path / "dcp", training_state=True, dtype="bfloat16", format="dcp")
    assert any("will not resume exactly" in warning for warning in result.warnings)
    found = loaded(tmp_path / "dcp")
    assert found["model"][UP].dtype == torch.bfloat16
    assert_same(found["optimizer"]["state"][UP], state["optimizer"]["state"][UP])
    assert found["optimizer"]["param_groups"][0]["betas"] == (0.9, 0.95)

    shardflow.convert(source, out, training_state=True, dtype="bfloat16", format="deepspeed")
    assert (
        torch.load(out / "global_step5" / "mp_rank_00_model_states.pt")["module"][UP].dtype == torch.bfloat16
    )
    assert_same(shardflow.load(out), state["model"])


@pytest.mark.parametrize("name", ["stage2", "stage3"])
@pytest.mark.parametrize("pointer", ["latest", "latest_universal"])
def test_zeros_moments_groups_and_step(tmp_path, out, name, pointer):
    source = zero.unpack(tmp_path / "runs") / name
    shardflow.convert(source / pointer, out, training_state=True, format="dcp", drop="model.marker")
    found = loaded(out)
    state = found["optimizer"]["state"]
    assert {float(own.pop("step")) for own in state.values()} == {found["step"]} == {2}
    flat = {f"state.{key}.{slot}": each for key, own in state.items() for slot, each in own.items()}
    assert_same(flat, zero.held(source)["optimizer"])
    decayed, spared = found["optimizer"]["param_groups"]
    assert (decayed["weight_decay"], spared["weight_decay"]) == (0.1, 0)
    assert sorted(spared["params"]) == sorted(key for key in state if "norm" in key)


def test_state_by_position_gets_the_names_of_the_models_order(tmp_path, out):
    shardflow.convert(by_position(tmp_path / "run"), out, training_state=True, format="dcp")
    assert_same(loaded(out)["optimizer"]["state"][UP], run()["optimizer"]["state"][UP])


def test_the_optimizers_own_dcp_beside_the_models(tmp_path, out):
    """As accelerate and Trainer name them under FSDP."""
    folder, state = tmp_path / "checkpoint-5", run()
    dcp.save({"model": state["model"]}, checkpoint_id=folder / "pytorch_model_fsdp_0", no_dist=True)
    dcp.save({"optimizer": state["optimizer"]}, checkpoint_id=folder / "optimizer_0", no_dist=True)
    save({"last_epoch": 5, "base_lrs": [0.1]}, folder / "scheduler.pt")
    save({"cpu": torch.get_rng_state()}, folder / "rng_state_0.pth")
    result = shardflow.convert(
        folder, out, training_state=True, model=save_llama(tmp_path / "base"), **TRAINER
    )
    assert "not carried over: rng_state_0.pth" in result.warnings
    assert torch.load(out / "scheduler.pt")["base_lrs"] == [0.1, 0.1]
    assert_same(
        torch.load(out / "optimizer.pt")["state"][0], state["optimizer"]["state"]["model.embed_tokens.weight"]
    )
    shardflow.verify(out, against=folder)


def test_a_trainers_files_around_deepspeeds(tmp_path, out):
    source = zero.unpack(tmp_path / "runs") / "stage3"
    save({"last_epoch": 2, "base_lrs": [0.1, 0.1], "gamma": 0.5}, source / "scheduler.pt")
    save_json({"global_step": 2}, source / "trainer_state.json")
    shardflow.convert(source, out, training_state=True, format="dcp", drop="model.marker")
    assert loaded(out)["lr_scheduler"]["gamma"] == 0.5


def test_a_list_of_one_scheduler_as_lightning_saves_it(tmp_path, out):
    source = save(run() | {"lr_schedulers": [{"last_epoch": 4, "gamma": 0.5}]}, tmp_path / "last.ckpt")
    shardflow.convert(source, out, training_state=True, format="dcp")
    assert loaded(out)["lr_scheduler"].items() >= {"last_epoch": 4, "gamma": 0.5}.items()


def test_an_optimizer_that_merely_lies_nearby_is_not_taken(tmp_path, out):
    best = save(llama_state(), by_position(tmp_path / "run") / "best.pt")
    with pytest.raises(shardflow.RequestError, match="has no optimizer state"):
        shardflow.convert(best, out, training_state=True, format="dcp")


def test_deepspeed_gets_no_setting_that_the_source_lacks(tmp_path, out):
    """It assigns them as they are, so torch's default would turn AdamW into Adam."""
    shardflow.convert(saved_run(tmp_path / "run", run()), out, training_state=True, format="deepspeed")
    (group,) = torch.load(out / "global_step5" / "zero" / "optimizer_state.pt")["param_groups"]
    assert sorted(group) == ["betas", "lr", "params", "weight_decay"]


def test_what_cannot_cross_is_named(tmp_path, out):
    state = run() | {"dataloader": {"dp_rank_0": b"place"}, "rng": torch.ones(4, dtype=torch.uint8)}
    result = shardflow.convert(saved_run(tmp_path / "run", state), out, training_state=True, format="dcp")
    assert "not carried over: dataloader.dp_rank_0, rng" in result.warnings
    rules = {key.source: key.rule for key in result.key_map}
    assert (rules["rng"], rules[f"optimizer.state.{UP}.step"]) == ("dropped: it cannot cross", "carried over")


def factored(state):
    state["optimizer"]["state"][QUERY] = {
        "step": torch.tensor(5.0),
        "row_var": torch.ones(32, 1),
        "col_var": torch.ones(1, 32),
    }


def test_factored_state_is_carried_where_nothing_cuts_it(tmp_path, out):
    factored(state := run())
    shardflow.convert(saved_run(tmp_path / "run", state), out, training_state=True, format="dcp")
    assert_same(loaded(out)["optimizer"]["state"][QUERY], state["optimizer"]["state"][QUERY])


def with_up(**fields):
    return lambda state: state["optimizer"]["state"][UP].update(fields)


def up_apart(**changes):
    def change(state):
        (group,) = groups = state["optimizer"]["param_groups"]
        group["params"].remove(UP)
        if changes:
            groups.append(group | changes | {"params": [UP]})
        else:
            del state["optimizer"]["state"][UP]

    return change


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        (
            factored,
            {"layout": "torchtitan", "layout_option": "names=older"},
            r"\(row_var, col_var\) is factored",
        ),
        (factored, {"dp_shard": 2}, "is factored or quantised"),
        (factored, {"format": "deepspeed"}, "is factored or quantised"),
        (with_up(exp_avg=torch.ones(48, 32, dtype=torch.uint8)), {"dp_shard": 2}, "is factored or quantised"),
        (with_up(exp_avg=torch.ones(32, 48)), {}, r"its exp_avg is \[32, 48\]"),
        (with_up(step=torch.tensor(4.0)), FUSING, "parts differ in their steps"),
        (with_up(codes={"state1": torch.ones(2)}), {}, "nested state"),
        (up_apart(), FUSING, "parts differ in whether they are trained"),
        (up_apart(lr=0.2), FUSING, "parts differ in their groups"),
        (up_apart(lr=0.2), TRAINER, f"and {UP} in one group, but their lr differ"),
        (lambda state: state.pop("optimizer"), {}, "has no optimizer state"),
        (lambda state: state.update(optim=state["optimizer"]), {}, "several optimizers"),
        (
            lambda state: state["optimizer"]["param_groups"][0]["params"].append("x"),
            {},
            "x: the optimizer has it",
        ),
        (lambda state: state["optimizer"]["param_groups"][0]["params"].pop(), {}, "is in no group"),
        (
            lambda state: state.update(lr_scheduler={"last_epoch": 1, "rule": range(2)}),
            {},
            "cannot be carried",
        ),
        (lambda state: None, {"layout": "vllm"}, "cannot go to one rank of vllm"),
        (lambda state: None, {"layout": "megatron", "format": "torch"}, "cannot go to one rank of megatron"),
        (lambda state: None, {"format": "torch", "tp": 2}, "cannot go to ranks of hf"),
        (lambda state: None, {"quantize": "fp8-block"}, "computed anew"),
    ],
)
def test_refusals(tmp_path, out, change, options, words):
    change(state := run())
    with pytest.raises(shardflow.RequestError, match=words):
        shardflow.convert(saved_run(tmp_path / "run", state), out, training_state=True, **options)
    assert not out.exists()


@pytest.mark.parametrize(
    ("change", "config", "words"),
    [
        (lambda own: own["param_groups"][0]["params"].pop(), {}, "Were some frozen"),
        (
            lambda own: own["param_groups"].append({"lr": 1, "params": []}),
            {},
            "which parameters its 2 groups hold",
        ),
        (lambda own: None, {"auto_map": {}}, "code of its own"),
        (
            lambda own: None,
            {"model_type": "granite", "transformers_version": "4.50.0"},
            "transformers 4.50.0",
        ),
    ],
)
def test_an_order_that_is_not_certain_is_refused(tmp_path, out, change, config, words):
    with pytest.raises(shardflow.RequestError, match=f"(?s)only by position.*{words}"):
        shardflow.convert(
            by_position(tmp_path / "run", change, **config), out, training_state=True, format="dcp"
        )


@pytest.mark.parametrize("options", [TRAINER, {"format": "deepspeed"}, FUSING | {"tp": 2}], ids=str)
def test_on_a_cluster_and_to_a_bucket(tmp_path, out, bucket, options):
    source = saved_run(tmp_path / "run", run())
    alone = shardflow.convert(source, out / "alone", training_state=True, **options)
    convert_on_pool(source, out / "together", training_state=True, memory="256KiB", **options)
    assert contents(out / "together") == contents(out / "alone")
    there = shardflow.convert(
        source, bucket.url("out"), training_state=True, dest_option=bucket.options, **options
    )
    assert there.files == alone.files


def test_another_optimizer_beside_the_same_weights_is_another_release(tmp_path, out):
    source = by_position(tmp_path / "run")
    shardflow.convert(source, out, training_state=True)
    optimizer = torch.load(source / "optimizer.bin")
    optimizer["state"][3]["exp_avg"] += 1
    save(optimizer, source / "optimizer.bin")
    with pytest.raises(shardflow.RequestError, match="overwrite"):
        shardflow.convert(source, out, training_state=True)
    with pytest.raises(shardflow.VerificationError, match=r"v_proj\.weight\.exp_avg: optimizer\.pt differs"):
        shardflow.verify(out, against=source)


def test_a_release_gives_its_weights_like_any_other(tmp_path, out):
    shardflow.convert(saved_run(tmp_path / "run", run()), out, training_state=True, **TRAINER)
    assert_same(read(out / "model.safetensors"), llama_state())
    assert_same(shardflow.load(out), llama_state())
    assert json.loads((out / "trainer_state.json").read_text())["global_step"] == 5


def swapped(value):
    value = copy.deepcopy(value)
    if "state" in value:
        value["state"][5], value["state"][6] = value["state"][6], value["state"][5]
    return value


@pytest.mark.parametrize(
    "fault", [swapped, lambda value: value | {"last_epoch": 0}, lambda value: value | {"param_groups": []}]
)
def test_a_fault_in_writing_the_optimizers_file_is_caught(tmp_path, out, monkeypatch, fault):
    honest = torch_writer.nested
    monkeypatch.setattr(torch_writer, "nested", lambda value, contents: honest(fault(value), contents))
    with pytest.raises(shardflow.VerificationError):
        shardflow.convert(saved_run(tmp_path / "run", run()), out, training_state=True, **TRAINER)


PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-3, 3)
    | st.floats()
    | st.sampled_from(["w", "params", "state", "a.b"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["w", "params", 0]), inner, max_size=2)
    ),
    max_leaves=5,
)
_PLACES = [
    ("optimizer",),
    *(("optimizer", name) for name in ("state", "param_groups")),
    ("optimizer", "state", 0),
    *(("optimizer", "state", 0, name) for name in ("step", "exp_avg")),
    ("optimizer", "param_groups", 0),
    *(("optimizer", "param_groups", 0, name) for name in ("params", "param_names", "lr", "step")),
    ("lr_scheduler",),
    *(("lr_scheduler", name) for name in ("last_epoch", "lr_lambdas", "base_lrs")),
    ("step",),
]


@settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "150")))
@given(place=st.sampled_from(_PLACES), value=PLAIN, container=st.sampled_from(["dcp", "deepspeed"]))
def test_any_saved_value_gives_a_plan_or_our_own_error(tmp_path_factory, place, value, container):
    state = {"step": torch.tensor(1.0), "exp_avg": torch.ones(2), "exp_avg_sq": torch.ones(2)}
    optimizer = {"state": {0: state}, "param_groups": [{"lr": 1.0, "params": [0]}]}
    inner = whole = {"model": {"w": torch.ones(2)}, "optimizer": optimizer, "lr_scheduler": {"last_epoch": 1}}
    for step in place[:-1]:
        inner = inner[step]
    inner[place[-1]] = value
    source = save(whole, (folder := tmp_path_factory.mktemp("fuzzed")) / "run.pt")
    try:
        result = shardflow.convert(source, folder / "out", training_state=True, format=container)
    except shardflow.RequestError:
        assert not (folder / "out").exists()
    else:
        assert result.verification.tensors
