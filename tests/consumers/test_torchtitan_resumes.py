"""A run goes from torch to torchtitan, takes a step there, and comes back for another."""

import pytest
import torch

import shardflow
from tests.checkpoints import save_json
from tests.consumers import running
from tests.oracles import resuming

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NAMES = {"0.2": "names=older", "0.3": None, "0.4": "names=fused"}
MODELS = ["llama", "qwen3_tied", "qwen3_moe"]


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    def run_batch(root, version):
        torch.save(resuming.batch(resuming.STEPS), tokens := root / "tokens.pt")
        jobs = []
        for name in MODELS:
            first, titan = root / name / "first", root / name / "titan"
            resuming.train_with_torch(resuming.model_of(name), resuming.save_as_dcp(first), groups=1)
            options = {"layout": "torchtitan", "layout_option": NAMES[version], "tp": 2, "dp_shard": 2}
            shardflow.convert(first, titan, training_state=True, **options)
            config = save_json(resuming.config_of(name), root / name / "config.json")
            jobs.append(
                {
                    "do": "resume",
                    "config": config,
                    "model": titan,
                    "out": root / name / "after",
                    "tokens": tokens,
                }
            )
        running.run("torchtitan", f"torchtitan-{version}", root, jobs)

    return running.batches(tmp_path_factory, run_batch)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("version", NAMES)
def test_there_and_back(batch, out, version, name):
    folder, model = batch(version) / name, resuming.model_of(name)
    expected = resuming.take_steps(model, *resuming.optimizer_of(model, groups=1), range(resuming.STEPS + 2))
    options = {"layout": "hf", "format": "dcp", "model": folder / "config.json"}
    shardflow.convert(folder / "after", out, training_state=True, **options)
    resuming.assert_close(
        resuming.resume_with_torch(resuming.model_of(name, trained=False), out, groups=1), expected
    )
