"""A run goes from torch to torchtitan, takes a step there, and comes back for another."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardflow
from tests.checkpoints import save_json
from tests.consumers import running
from tests.oracles import resuming, tiny_models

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


@pytest.mark.parametrize("name", MODELS)
def test_an_ema_goes_on(tmp_path, out, name):
    def save(model, optimizer, scheduler):
        state = resuming.state_of(model, optimizer, scheduler) | {"ema": {"decay_0p75": ema}}
        dcp.save(state, checkpoint_id=tmp_path / "first", no_dist=True)

    model = resuming.model_of(name)
    ema = {key: tiny_models.values(f"ema {key}", each.shape) for key, each in model.named_parameters()}
    weights = resuming.train_with_torch(model, save, groups=1)
    config = save_json(resuming.config_of(name), tmp_path / "config.json")
    options = {"training_state": True, "model": config}
    titan = {"layout": "torchtitan", "layout_option": NAMES["0.4"], "tp": 2}
    shardflow.convert(tmp_path / "first", tmp_path / "titan", **titan, **options)
    torch.save(resuming.batch(resuming.STEPS), tokens := tmp_path / "tokens.pt")
    job = {"do": "resume", "config": config, "model": tmp_path / "titan", "tokens": tokens, "ema": 0.75}
    running.run("torchtitan", "torchtitan-0.4", tmp_path, [job | {"out": tmp_path / "after"}])
    shardflow.convert(tmp_path / "after", out, layout="hf", format="dcp", **options)
    found = {key: torch.empty_like(each) for key, each in ema.items()}
    dcp.load({"ema": {"decay_0p75": found}}, checkpoint_id=out, no_dist=True)
    resuming.assert_close(found, {key: each.lerp(weights[key], 0.25) for key, each in ema.items()})
