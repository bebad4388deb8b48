"""A run that Lightning began goes on in transformers' Trainer."""

import pytest
import torch

import shardflow
from tests.consumers import running
from tests.oracles import resuming

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MODELS = ["llama_tied", "qwen3_moe"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("lightning"), []
    torch.save([resuming.batch(step) for step in range(5)], root / "batches.pt")
    for name in MODELS:
        resuming.model_of(name).save_pretrained(root / name)
        files = {"out": root / f"{name}.ckpt", "weights": root / f"{name}.pt"}
        jobs.append({"model": root / name, "batches": root / "batches.pt"} | files)
    running.run("lightning", "lightning", root, jobs)
    return root


@pytest.mark.parametrize("name", MODELS)
def test_trainer_takes_the_third_step(runs, tmp_path, out, name):
    shardflow.convert(runs / f"{name}.ckpt", out, training_state=True, select="net", model=runs / name)
    found = resuming.run_trainer(resuming.model_of(name, trained=False), tmp_path / "again", out)
    resuming.assert_close(found, torch.load(runs / f"{name}.pt"))
