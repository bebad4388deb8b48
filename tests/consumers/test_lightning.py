"""A run that Lightning began goes on in transformers' Trainer."""

import pytest
import torch

import shardflow
from tests.consumers import running
from tests.oracles import resuming

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MODELS = ["llama_tied", "qwen3_moe"]


WAYS = {"plain": (1, {}), "averaged": (1, {"averaged": True}), "sharded": (2, {})}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def run_batch(root, way):
        (ranks, settings), jobs = WAYS[way], []
        torch.save([resuming.batch(step) for step in range(5)], root / "batches.pt")
        for name in MODELS:
            resuming.model_of(name).save_pretrained(root / name)
            files = {"out": root / f"{name}.ckpt", "weights": root / f"{name}.pt"}
            jobs.append({"model": root / name, "batches": root / "batches.pt"} | files | settings)
        running.run("lightning", "lightning", root, jobs, ranks=ranks)

    return running.batches(tmp_path_factory, run_batch)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("way", WAYS)
def test_trainer_takes_the_third_step(runs, tmp_path, out, way, name):
    root, options = runs(way), {"layout": "hf", "format": "safetensors", "select": "net"}
    result = shardflow.convert(root / f"{name}.ckpt", out, training_state=True, model=root / name, **options)
    assert not any("scheduler" in warning for warning in result.warnings)
    found = resuming.run_trainer(resuming.model_of(name, trained=False), tmp_path / "again", out)
    resuming.assert_close(found, torch.load(root / f"{name}.pt"))
