"""Runs as users' own scripts save them: their names, their schedulers, and what lies beside the model."""

import contextlib
import copy
import json
import pickle
from random import Random

import numpy
import pytest
import torch
from torch.optim import lr_scheduler

import shardflow
from shardflow.formats.numpy_numbers import numpy_number
from shardflow.formats.pickles import unpickle
from tests.checkpoints import assert_same, save, save_json
from tests.oracles import resuming, zero
from tests.training.test_state import TRAINER, by_position, loaded, run, saved_run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SCHEDULERS = {
    "milestones": lambda own: lr_scheduler.MultiStepLR(own, [1, 3]),
    "numpy": lambda own: lr_scheduler.LambdaLR(own, lambda step: numpy.cos(step / 10)),
    "chained": lambda own: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ConstantLR(own, 0.5, 3), lr_scheduler.ExponentialLR(own, 0.9)]
    ),
    "sequential": lambda own: lr_scheduler.SequentialLR(
        own, [lr_scheduler.LinearLR(own, 0.1, total_iters=3), lr_scheduler.CosineAnnealingLR(own, 8)], [3]
    ),
}


def trained(module):
    optimizer = torch.optim.Adam(module.parameters())
    module(torch.ones(4)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_schedule_goes_on_from_one_group_to_trainers_two(tmp_path, out, kind):
    def start(groups):
        model = resuming.model_of("llama")
        optimizer, _ = resuming.optimizer_of(model, groups)
        return model, optimizer, SCHEDULERS[kind](optimizer)

    model, optimizer, scheduler = first = start(1)
    resuming.take_steps(*first, range(2))
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "sched": scheduler.state_dict(),
    }
    model.config.save_pretrained(tmp_path)
    shardflow.convert(save(state, tmp_path / "run.pt"), out, training_state=True, **TRAINER)
    _, resumed, its_scheduler = start(2)
    resumed.load_state_dict(torch.load(out / "optimizer.pt"))
    its_scheduler.load_state_dict(torch.load(out / "scheduler.pt"))
    for _ in range(4):
        scheduler.step()
        its_scheduler.step()
        assert [group["lr"] for group in resumed.param_groups] == scheduler.get_last_lr() * 2


def test_the_current_rate_is_not_passed_off_as_the_peak(tmp_path, out):
    result = shardflow.convert(saved_run(tmp_path / "run", run()), out, training_state=True, **TRAINER)
    assert any("only its current learning rate (0.1)" in warning for warning in result.warnings)
    assert "base_lrs" not in torch.load(out / "scheduler.pt")


@pytest.mark.parametrize(
    ("counters", "step"),
    [
        ({"iteration": 7}, 7),
        ({"global_step": 2, "step": 16}, 2),
        ({"step": 16, "global_step": 2}, 2),
        ({"scheduler": {"last_epoch": 3}}, 3),
        ({}, 0),
    ],
)
def test_the_step_of_an_optimizer_that_counts_none(tmp_path, out, counters, step):
    optimizer = {"state": {0: {"momentum_buffer": torch.ones(2)}}, "param_groups": [{"params": [0]}]}
    source = save({"model": {"w": torch.ones(2)}, "optimizer": optimizer} | counters, tmp_path / "run.pt")
    result = shardflow.convert(source, out, training_state=True, format="dcp")
    assert loaded(out)["step"] == step
    assert any("tells no step" in warning for warning in result.warnings) == (not step)


@pytest.mark.parametrize("rule", [{"select": "frozen"}, {"select": "policy"}, {"drop": "*policy*"}])
def test_moments_by_position_are_not_given_to_one_of_two_twins(tmp_path, out, rule):
    both = torch.nn.ModuleDict({"policy": torch.nn.Linear(4, 4), "frozen": torch.nn.Linear(4, 4)})
    source = save({"model": both.state_dict(), "optimizer": trained(both["policy"])}, tmp_path / "run.pt")
    with pytest.raises(shardflow.RequestError, match="may as well be for what is left out"):
        shardflow.convert(source, out, training_state=True, format="dcp", **rule)


def test_the_tutorials_checkpoint_with_a_loss_and_a_layer_without_gradients(tmp_path, out):
    model = torch.nn.Linear(4, 4)
    model.spare = torch.nn.Parameter(torch.ones(3))
    state = {"model_state_dict": model.state_dict(), "optimizer_state_dict": trained(model)}
    source = save(state | {"loss": torch.tensor(1.0)}, tmp_path / "run.pt")
    warnings = "\n".join(shardflow.convert(source, out, training_state=True, format="dcp").warnings)
    assert_same(loaded(out)["optimizer"]["state"]["bias"], state["optimizer_state_dict"]["state"][1])
    assert "built from model.parameters()" in warnings
    assert "allow_partial_load=True): spare" in warnings


def test_lightnings_average_is_not_taken_for_the_trained_weights(tmp_path, out):
    state = run()
    average = {key: each + 1 for key, each in state["model"].items()}
    saved = {"state_dict": average, "current_model_state": state["model"], "optimizer": state["optimizer"]}
    shardflow.convert(save(saved, tmp_path / "last.ckpt"), out, training_state=True, format="dcp")
    assert_same(loaded(out)["model"], state["model"])
    assert_same(loaded(out)["ema"], average)


def test_a_named_ema_goes_to_torchtitan_and_back(tmp_path, out):
    state = run()
    state["ema"] = {"decay_0p99": {key: each + 1 for key, each in state["model"].items()}}
    source, titan = saved_run(tmp_path / "run", state), tmp_path / "titan"
    shardflow.convert(source, titan, training_state=True, layout="torchtitan", layout_option="names=fused")
    assert "state.layers.0.feed_forward.w13.weight.ema_params.decay_0p99" in loaded(titan)["ema"]
    shardflow.convert(titan, out, training_state=True, layout="hf", format="dcp")
    assert_same(loaded(out)["ema"]["decay_0p99"], state["ema"]["decay_0p99"])


def test_a_folder_that_trainer_is_still_saving_is_incomplete(tmp_path, out):
    source = by_position(tmp_path / "checkpoint-5")
    save({}, source / "training_args.bin")
    with pytest.raises(shardflow.errors.IncompleteError, match=r"has no trainer_state\.json"):
        shardflow.convert(source, out, training_state=True)


def test_a_release_is_held_against_the_sources_step(tmp_path, out):
    source = by_position(tmp_path / "run")
    save_json({"global_step": 5, "epoch": 1}, source / "trainer_state.json")
    shardflow.convert(source, out, training_state=True)
    save_json(
        json.loads((out / "trainer_state.json").read_text()) | {"epoch": 2}, source / "trainer_state.json"
    )
    with pytest.raises(shardflow.VerificationError, match=r"trainer_state\.json is not what"):
        shardflow.verify(out, against=source)
    with pytest.raises(shardflow.RequestError, match="another version of the training state files"):
        shardflow.convert(source, out, training_state=True)


def test_a_fused_step_during_iter_load_is_noticed():
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.ones(512)).sum().backward()
    before, tensors = (
        copy.deepcopy(model.state_dict()),
        shardflow.iter_load(model.state_dict(), memory="4MiB"),
    )
    name, first = next(tensors)
    assert torch.equal(first, before[name])
    optimizer.step()
    with pytest.raises(shardflow.ShardflowError, match="changed while it was being read"):
        list(tensors)


@pytest.mark.parametrize("kind", [numpy.float64, numpy.float32, numpy.int64, numpy.int32])
@pytest.mark.parametrize("protocol", [2, 4])
def test_numpys_numbers_and_damaged_ones(kind, protocol):
    data, random = pickle.dumps(kind(3), protocol), Random(0)
    assert numpy_number(unpickle(data)) == 3
    for _ in range(300):
        damaged = bytearray(data)
        damaged[random.randrange(len(data))] = random.randrange(256)
        with contextlib.suppress(shardflow.RequestError):
            assert isinstance(numpy_number(unpickle(bytes(damaged))), int | float | None)


def test_deepspeeds_own_schedule_has_its_peak_in_the_config(tmp_path, out):
    source = zero.unpack(tmp_path / "runs") / "stage2"
    file = source / "global_step2" / "mp_rank_00_model_states.pt"
    state = torch.load(file, weights_only=False)
    state["ds_config"]["scheduler"] = {"type": "WarmupDecayLR", "params": {"warmup_max_lr": 0.25}}
    save(state, file)
    shardflow.convert(source, out, training_state=True, format="dcp", drop="model.marker")
    assert loaded(out)["lr_scheduler"]["base_lrs"] == [0.25, 0.25]
