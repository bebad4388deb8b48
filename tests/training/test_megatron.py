"""Megatron's optimizer state. `make test-consumers` holds it against megatron-core's own next step."""

import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

import shardflow
from tests.checkpoints import assert_same, save
from tests.training.test_state import PLAIN, UP, loaded, run, saved_run, up_apart, with_up

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MEGATRON = {"layout": "megatron", "training_state": True, "global_batch_size": 8}
BACK = {"layout": "hf", "format": "dcp", "training_state": True}
STEP = "iter_0000005"


@pytest.fixture
def release(tmp_path):
    shardflow.convert(saved_run(tmp_path / "run", run()), tmp_path / "release", **MEGATRON)
    return tmp_path / "release"


def with_common(release, change):
    """As a job would have saved it."""
    next(release.glob("*.shardflow.json")).unlink()
    change(common := torch.load(release / STEP / "common.pt"))
    save(common, release / STEP / "common.pt")
    return release


def test_each_moment_is_laid_out_as_its_weight_and_the_masters_are_not_cast(tmp_path, out):
    source = saved_run(tmp_path / "run", state := run())
    result = shardflow.convert(source, out, tp=2, pp=2, dtype="bfloat16", min_lr=0.01, **MEGATRON)
    found = loaded(out / STEP)
    for slot in ("exp_avg", "exp_avg_sq", "param"):
        own = {key: each.get(slot, state["model"][key]) for key, each in state["optimizer"]["state"].items()}
        plain = shardflow.convert(own, tmp_path / slot, model=source, layout="megatron", tp=2, pp=2)
        expected = {key: each for key, each in loaded(tmp_path / slot / "release").items() if "/" not in key}
        assert plain.verification.tensors
        assert_same({key: found[f"optimizer.state.{slot}.{key}"] for key in expected}, expected)
    assert found["output_layer.weight"].dtype == torch.bfloat16
    common = torch.load(out / STEP / "common.pt")
    assert (common["iteration"], common["opt_param_scheduler"]["num_steps"]) == (5, 40)
    groups = common["optimizer"]["optimizer"]["param_groups"]
    assert [(g["step"], g["weight_decay"], g["min_lr"]) for g in groups] == [(5, 0.1, 0.01), (5, 0, 0.01)]
    assert (out / "latest_checkpointed_iteration.txt").read_text() == "5"
    assert any("gives norms and biases no weight decay" in warning for warning in result.warnings)
    assert "--use-distributed-optimizer" in result.usage
    shardflow.verify(out, against=source)

    shardflow.convert(out, tmp_path / "back", **BACK)
    back = loaded(tmp_path / "back")
    assert_same(back["model"], state["model"])
    assert_same(back["optimizer"]["state"][UP], state["optimizer"]["state"][UP])
    assert [len(group["params"]) for group in back["optimizer"]["param_groups"]] == [16, 5]
    assert back["optimizer"]["param_groups"][0]["decoupled_weight_decay"]


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        (lambda state: None, {"global_batch_size": None}, "Give --global-batch-size"),
        (lambda state: None, {"layout": "torchtitan"}, "only for --layout megatron"),
        (lambda state: None, {"training_state": False}, "mean nothing without training_state"),
        (lambda state: state["optimizer"]["state"]["lm_head.weight"].update(step=4), {}, "one step for all"),
        (lambda state: state["optimizer"]["state"]["lm_head.weight"].pop("exp_avg"), {}, "two moments"),
        (lambda state: state["optimizer"]["param_groups"][0].update(maximize=True), {}, "cannot maximize"),
        (with_up(step=torch.tensor(4.0)), {}, "parts differ in their steps"),
        (up_apart(lr=0.2), {}, "parts differ in their groups"),
    ],
)
def test_what_megatron_cannot_hold_is_refused(tmp_path, out, change, options, words):
    change(state := run())
    with pytest.raises(shardflow.RequestError, match=words):
        shardflow.convert(saved_run(tmp_path / "run", state), out, **MEGATRON | options)


def test_a_head_with_a_rate_of_its_own_is_refused(tmp_path, out):
    (group,) = groups = (state := run())["optimizer"]["param_groups"]
    group["params"].remove("lm_head.weight")
    groups.append(group | {"lr": 0.2, "params": ["lm_head.weight"]})
    with pytest.raises(shardflow.RequestError, match=r"Megatron has one lr for .* and output_layer\.weight"):
        shardflow.convert(saved_run(tmp_path / "run", state), out, **MEGATRON)


def groups_of(common):
    return common["optimizer"]["optimizer"]["param_groups"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda common: groups_of(common).append(groups_of(common)[0] | {"max_lr": 1.0}), "usual two"),
        (lambda common: groups_of(common).append(groups_of(common)[0] | {"wd_mult": 0.5}), "usual two"),
        (lambda common: groups_of(common)[1].update(step=4), "one step"),
        (
            lambda common: common["content_metadata"].update(
                distrib_optim_sharding_type="fully_sharded_model_space"
            ),
            "not of the type fully_reshardable",
        ),
    ],
)
def test_an_optimizer_that_is_not_the_usual_one_is_refused(release, out, change, words):
    with pytest.raises(shardflow.RequestError, match=words):
        shardflow.convert(with_common(release, change), out, **BACK)


def test_newer_versions_keep_the_common_state_in_the_dcp(release, tmp_path, out):
    state = loaded(release / STEP) | {"common_state/shard_0_1": (torch.load(release / STEP / "common.pt"),)}
    dcp.save(state, checkpoint_id=tmp_path / STEP, no_dist=True)
    shardflow.convert(tmp_path / STEP, out, model=release, **BACK)
    assert_same(loaded(out)["optimizer"]["state"][UP], run()["optimizer"]["state"][UP])
    assert loaded(out)["optimizer"]["param_groups"][0]["betas"] == (0.9, 0.95)


_GROUP = ("optimizer", "optimizer", "param_groups", 0)
_PLACES = [
    *(_GROUP[:depth] for depth in range(1, 5)),
    *((*_GROUP, name) for name in ("step", "wd_mult", "betas", "lr", "max_lr")),
    *((name,) for name in ("iteration", "opt_param_scheduler", "content_metadata", "args")),
    ("opt_param_scheduler", "num_steps"),
]


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    root = tmp_path_factory.mktemp("native")
    shardflow.convert(saved_run(root / "run", run()), root / "release", **MEGATRON)
    return with_common(root / "release", lambda common: None), (
        root / "release" / STEP / "common.pt"
    ).read_bytes()


@settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "100")))
@given(place=st.sampled_from(_PLACES), value=PLAIN, layout=st.sampled_from(["megatron", "torchtitan"]))
def test_any_common_state_gives_a_plan_or_our_own_error(native, place, value, layout):
    folder, data = native
    (file := folder / STEP / "common.pt").write_bytes(data)
    inner = whole = torch.load(file)
    for step in place[:-1]:
        inner = inner[step]
    inner[place[-1]] = value
    save(whole, file)
    try:
        result = shardflow.convert(
            folder, folder.parent / "out", training_state=True, layout=layout, dry_run=True
        )
    except shardflow.RequestError as error:
        result = error.headline
    assert result
