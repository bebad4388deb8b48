"""ZeRO checkpoints against what DeepSpeed itself held when it saved them, and against its next step."""

import json
import os

import pytest
import torch
import transformers

import shardflow
from tests.checkpoints import assert_same
from tests.consumers import running
from tests.oracles import resuming, zero

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    def run_batch(root, ranks):
        jobs = [{"out": root / name, "settings": json.dumps(each)} for name, each in zero.VARIANTS.items()]
        running.run("deepspeed", "deepspeed", root, jobs, ranks=ranks)
        if ranks == 3 and os.environ.get("REWRITE_DIGESTS"):
            zero.pack(root)

    return running.batches(tmp_path_factory, run_batch)


@pytest.mark.parametrize("name", zero.VARIANTS)
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_masters_and_moments_are_deepspeeds(trained, ranks, name):
    run = trained(ranks) / name
    if name == "round-robin":  # DeepSpeed's live API loses track of its moments, so only the next step tells
        assert_same(shardflow.load(run), zero.held(run)["model"])
        return
    zero.assert_as_held(run, run)
    if zero.VARIANTS[name].get("universal"):
        zero.assert_as_held(run / "latest_universal", run)


RESUMED = {
    "stage2-plain": "latest",
    "stage3-plain": "latest_universal",
    "aligned": "latest",
    "round-robin": "latest",
    "experts": "latest",
}


@pytest.fixture(scope="module")
def resumed(tmp_path_factory, trained):
    """From three ranks to two, in stages 2 and 3. The experts go by way of torchtitan's names."""
    root, jobs = tmp_path_factory.mktemp("resumed"), []
    for name, pointer in RESUMED.items():
        source, release = trained(3) / name / pointer, root / f"{name}-release"
        if name == "experts":
            source = shardflow.convert(source, root / "titan", training_state=True, layout="torchtitan").dest
        shardflow.convert(source, release, training_state=True, layout="hf", format="deepspeed")
        shardflow.verify(release, against=source)
        settings = {key: zero.VARIANTS[name].get(key, False) for key in ("experts", "tied")}
        for stage in (2, 3):
            run = json.dumps(settings | {"stage": stage, "resume": str(release)})
            jobs.append({"out": root / f"{name}-{stage}", "settings": run})
    running.run("deepspeed", "deepspeed", root, jobs, ranks=2)
    return root


@pytest.mark.parametrize("name", RESUMED)
@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_resumes_at_another_size(trained, resumed, stage, name):
    found, expected = zero.held(resumed / f"{name}-{stage}"), zero.held(trained(3) / name)
    assert_same(found["model"], expected["model"])
    if name != "round-robin":
        assert_same(found["optimizer"], expected["optimizer"])
    resuming.assert_close(found["next"], expected["next"])


@pytest.mark.parametrize("name", ["stage2-plain", "stage3-plain", "experts"])
def test_torch_resumes_deepspeeds_run(trained, out, name):
    shardflow.convert(trained(3) / name, out, training_state=True, format="dcp")
    config = transformers.AutoConfig.from_pretrained(out)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    optimizer, _ = resuming.optimizer_of(model)
    step = resuming.load_with_torch(model, optimizer, out, step=0)["step"]
    tokens = torch.randint(config.vocab_size, (6, 8), generator=torch.Generator().manual_seed(step))
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    resuming.assert_close(model.state_dict(), zero.held(trained(3) / name)["next"])
