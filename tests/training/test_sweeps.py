"""A sweep with --training-state, over each trainer's way of laying out a step."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardflow
from tests.checkpoints import LLAMA, save, save_json
from tests.operations.sweeps import sweep
from tests.oracles import zero
from tests.training.test_state import by_position, run, saved_run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def accelerate(runs):
    return by_position(runs / "step-5") / "optimizer.bin"


def accelerate_with_fsdp(runs):
    folder, state = runs / "checkpoint-5", run()
    dcp.save({"model": state["model"]}, checkpoint_id=folder / "pytorch_model_fsdp_0", no_dist=True)
    dcp.save({"optimizer": state["optimizer"]}, checkpoint_id=folder / "optimizer_0", no_dist=True)
    save_json(LLAMA, folder / "config.json")
    return save({"last_epoch": 5}, folder / "scheduler.pt")


def trainer_with_deepspeed(runs):
    folder = runs / "checkpoint-2"
    shutil.copytree(zero.unpack(runs.parent / "zero") / "stage1", folder)
    save(shardflow.load(folder), folder / "pytorch_model.bin")
    return save({"last_epoch": 2}, folder / "scheduler.pt")


def megatron(runs):
    options = {"layout": "megatron", "training_state": True, "global_batch_size": 8}
    shardflow.convert(saved_run(runs.parent / "first", run()), runs, **options)
    (runs / "model.shardflow.json").unlink()
    return runs / "iter_0000005" / "common.pt"


@pytest.mark.parametrize("where", ["disk", "bucket"])
@pytest.mark.parametrize("trainer", [accelerate, accelerate_with_fsdp, trainer_with_deepspeed, megatron])
def test_it_is_published_once_and_a_change_of_its_state_is_seen(request, tmp_path, out, trainer, where):
    state_file, options = trainer(tmp_path / "runs"), {"training_state": True, "format": "dcp"}
    options |= {"drop": "model.marker"} if trainer is trainer_with_deepspeed else {}
    options |= {"model": tmp_path / "first"} if trainer is megatron else {}
    if where == "bucket":
        bucket = request.getfixturevalue("bucket")
        out, options["dest_option"] = bucket.url("out"), bucket.options

    def outcomes():
        found = sweep(tmp_path / "runs", out, **options).checkpoints
        return [(each.outcome, each.detail.partition(".")[0]) for each in found]

    assert outcomes() == [("published", "")]
    assert outcomes() == outcomes() == [("already-published", "")]
    save(torch.load(state_file) | {"more": 1}, state_file)
    assert outcomes() == [("failed", "it has changed since it was published")]
