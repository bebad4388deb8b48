"""What a sweep takes, what it waits for and what it passes over."""

import json
import os
import time

import pytest
import torch

import shardflow
from benchmarks import synthetic
from shardflow.operations.auditing import audit_releases
from shardflow.operations.sweeping.backlog import Backlog
from shardflow.operations.sweeping.recency import recency
from shardflow.operations.sweeping.request import sweep_request
from shardflow.operations.sweeping.steps import position
from shardflow.progress import Silent
from tests.checkpoints import COSMOS, llama_state, save, save_cosmos, save_json, save_llama, save_ranks
from tests.oracles import reference

TINY = {"weight": torch.ones(2)}


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def look(runs, out):
    def look(glob=None, latest=None, min_age=0, dest=out, **options):
        request = sweep_request(shardflow.Recipe(source=runs, dest=dest, **options), glob, latest, min_age)
        look.backlog = Backlog(request)
        return {status.checkpoint.path: status.outcome or "due" for status in look.backlog.statuses}

    return look


def age(folder, seconds=3600):
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - seconds,) * 2)


@pytest.mark.parametrize(
    ("path", "step", "run"),
    [
        ("a/step-10/model", 10, "a/step-*"),
        ("a/step-10/pytorch_model", 10, "a/step-*"),
        ("a/checkpoints/iter_000001000", 1000, "a/checkpoints/iter_*"),
        ("a/iter_000002000/model/model", 2000, "a/iter_*/model"),
        ("global_step_40/actor/model", 40, "global_step_*/actor"),
        ("globalstep7/model", 7, "globalstep*"),
        ("llama-7b/checkpoint-500/model", 500, "llama-7b/checkpoint-*"),
        ("llama-13b-step-20k/model", 20000, "llama-13b-step-*"),
        ("epoch=3-step=400-loss=-0.12-v1", 400, "epoch=*"),
        ("epoch_2/step_50/model", 50, "epoch_*/step_*"),
        ("epoch_3/model_500", 500, "epoch_*/model_*"),
        ("checkpoint_1_1000", 1000, "checkpoint_*"),
        ("from-iter_5000/ckpt-10/model", 10, "from-iter_5000/ckpt-*"),
        ("from-iter_5000/model_300", 300, "from-iter_5000/model_*"),
        ("step_5/model_0", 5, "step_*"),
        ("step-100/ckpt_1", 100, "step-*"),
        ("step-5/step-5", 5, "step-*"),
        ("gpt2_100/gpt2_100", 100, "gpt2_*"),
        ("checkpoint-500/global_step500/model", 500, "checkpoint-*/global_step*"),
        ("a/1200/model", 1200, "a/*"),
        ("a/model_000300", 300, "a/model_*"),
        ("run-2/model", None, "run-2/model"),
        ("checkpoint-7b/final", None, "checkpoint-7b/final"),
        ("2024/twostep3/model", None, "2024/twostep3/model"),
    ],
)
def test_the_step_and_the_run_are_read_from_the_path(path, step, run):
    assert (position(path).step, position(path).run) == (step, run)


def test_latest_counts_each_runs_finished_checkpoints_and_never_backfills(runs, out, look):
    for path in ("a/step-8", "a/step-9", "a/step-10", "b/step-2", "b/step-3"):
        save(TINY, runs / path / "model.pt")
    age(runs)
    save(TINY, runs / "a" / "step-11" / "model.pt")
    shardflow.convert(runs / "a" / "step-10", out / "a" / "step-10")
    assert [(path.removesuffix("/model.pt"), due) for path, due in look(latest=1, min_age=60).items()] == [
        ("a/step-11", "waiting"), ("a/step-10", "already-published"), ("a/step-9", "older"),
        ("a/step-8", "older"), ("b/step-3", "due"), ("b/step-2", "older"),
    ]  # fmt: skip
    assert list(look(glob="step-1?")) == ["a/step-11/model.pt", "a/step-10/model.pt"]
    assert list(look(glob="b/*", latest=1).values()) == ["due", "older"]


def test_a_cosmos_trainers_folder(runs, look):
    ranks = reference.split(synthetic.state_dict(COSMOS), 4)
    for step, saved in ((9, ranks), (10, ranks[:3]), (11, [])):
        save_ranks(saved, runs, f"iter_{step}")
        save({"iteration": step}, runs / f"iter_{step}.pt")
        for kind in ("optim", "scheduler"):
            save(TINY, runs / f"iter_{step}_{kind}_mp_0.pt")
    age(runs)
    (runs / "latest_checkpoint.txt").write_text("iter_9.pt\n")
    model = save_json(COSMOS, runs.parent / "params.json")
    assert look(model=model, min_age=60) == {"iter_10.pt": "waiting", "iter_9.pt": "due"}
    waiting, due = look.backlog.statuses
    assert "rank 3 is missing" in waiting.detail
    assert due.checkpoint.dest == "iter_9"
    (runs / "iter_9_optim_mp_0.pt").touch()
    assert look(model=model, min_age=60)["iter_9.pt"] == "waiting"


def test_a_transformers_trainers_folders(runs, look):
    for name in ("checkpoint-1", "checkpoint-2", "tmp-checkpoint-3", ".hidden"):
        save_llama(runs / name)
        for state in (
            "optimizer.pt",
            "scheduler.pt",
            "rng_state_0.pth",
            "training_args.bin",
            "pytorch_model.bin",
        ):
            save(TINY, runs / name / state)
    save(TINY, runs / "checkpoint-4" / "model-00001-of-00002.safetensors")
    save(TINY, runs / "checkpoint-5" / "optimizer.pt")
    (runs / "latest").symlink_to("checkpoint-2")
    age(runs)
    (runs / "checkpoint-2" / "config.json").touch()
    assert look(min_age="10m") == {
        "checkpoint-4/model.safetensors.index.json": "waiting",
        "checkpoint-2/model.safetensors": "waiting",
        "checkpoint-1/model.safetensors": "due",
    }
    assert look.backlog.search.passed_over["tmp-checkpoint-3/model.safetensors"] == "in a temporary folder"


def test_its_own_output_is_passed_over(runs, look):
    save(TINY, runs / "out-takes" / "step-1.pt")
    shardflow.convert(runs / "out-takes" / "step-1.pt", runs / "out" / "out-takes" / "step-1")
    assert look(dest=runs / "out") == {"out-takes/step-1.pt": "already-published"}
    with pytest.raises(shardflow.RequestError, match="cannot publish into its own source"):
        look(dest=runs)


def test_a_release_that_is_not_what_was_asked_for_is_never_taken_for_done(runs, out, look):
    source = save_cosmos(runs / "step-1" / "model.pt")
    shardflow.convert(source, out / "step-1", tp=2, layout="cosmos-te")
    asked = {"tp": 2, "layout": "cosmos-te"}

    def outcome(**options):
        return look(**options)["step-1/model.pt"], look.backlog.statuses[0].detail

    assert outcome(**asked) == ("already-published", "")
    assert outcome(tp=4)[1].startswith("it was published with another tp and layout")
    assert outcome(tp=4, overwrite=True)[0] == "due"
    (out / "step-1" / "model_model_mp_1.pt").unlink()
    assert outcome(**asked)[0] == "due"
    os.utime(source, (1, 1))
    assert outcome(**asked)[1].startswith("it has changed since it was published")


def test_a_source_that_is_no_folder_is_refused(runs, look):
    with pytest.raises(shardflow.RequestError, match="does not exist"):
        look()
    runs.touch()
    with pytest.raises(shardflow.RequestError, match="is a file"):
        look()


@pytest.mark.parametrize(
    "pattern", ["a/step-{}", "a/iter_{0}/iter_{0}", "epoch_1/step_{}/model", "a/{}", "a/gpt2_{}"]
)
def test_a_release_is_the_newest_until_a_later_step_of_its_run_is_published(tmp_path, out, pattern):
    source = save(TINY, tmp_path / "weights.pt")

    def publish(step, below=out):
        return shardflow.convert(
            source, dest := below / pattern.format(step), name=dest.name if "gpt2" in pattern else None
        )

    ninth = publish(9)
    publish(20, out / "other")
    (out / pattern.format(30)).mkdir(parents=True)
    assert (recency(ninth, {}).step, recency(ninth, {}).newest) == (9, True)
    assert recency(publish(10), {}).newest is True
    assert recency(ninth, {}).newest is False


def test_a_destination_without_a_step_cannot_tell_what_is_newest(tmp_path, out):
    for dest in (out / "live", out / "2"):
        place = recency(shardflow.convert(save(TINY, tmp_path / "step-7" / "m.pt"), dest), {})
        assert (place.step, place.newest) == (7, None)


def test_an_audit_does_not_blame_a_release_that_is_replaced_under_it(cosmos, out):
    shardflow.convert(cosmos, out, tp=2)

    class Rival(Silent):
        def advance(self, stage, done, total):
            if json.loads((out / "model.shardflow.json").read_text())["mesh"]["tp"] == 2:
                shardflow.convert(cosmos, out, tp=4, overwrite=True)

    (release,) = audit_releases(shardflow.Recipe(source=out), Rival()).releases
    assert (release.in_flux, release.problems) == (True, ())


def test_a_published_step_counts_for_latest_after_its_source_has_gone(runs, out, look):
    for name in ("step_1_seed1", "step_2_seed1", "step_2_seed2"):
        save(TINY, runs / f"{name}.pt")
    assert list(look(latest=1).values()) == ["due", "due", "older"]
    shardflow.convert(runs / "step_2_seed1.pt", out / "step_2_seed1")
    for path in runs.glob("step_2*"):
        path.unlink()
    assert look(latest=1) == {"step_1_seed1.pt": "older"}


@pytest.mark.parametrize(
    "files",
    [
        ["consolidated.01.pt"],
        ["model-rank1.pt", "model-rank2.pt"],
        ["model_tp0.pt", "model_tp1.pt"],
        ["tp_rank_01_pp_rank_00/model.pt"],
        ["layer_01-model_00-model_states.pt"],
    ],
)
def test_one_ranks_share_is_never_taken_for_a_model(runs, look, files):
    for name in files:
        save(TINY, runs / "step-1" / name)
    assert set(look().values()) == {"failed"}


def test_what_is_passed_over_is_named_and_no_more_than_that(runs, out, look):
    taken = ["lora_rank16/step-1/model_tp4.pt", "low-temp/step-1/model.pt", "step=3.ckpt", "trainer/model.pt"]
    for path in [*taken, "last.ckpt", "a/step-1/trainer/state.pt", "b/iter_5.pt", "b/iter_5.ckpt"]:
        save(TINY, runs / path)
    (runs / "c\udcff").mkdir()
    (runs / "c\udcff" / "model.pt").touch()
    assert sorted(look()) == taken
    assert sorted(look.backlog.search.passed_over) == ["a/step-1/trainer/state.pt", "last.ckpt"]
    assert sorted(look.backlog.search.problems) == ["b/iter_5.ckpt", "b/iter_5.pt", "c\udcff/model.pt"]


def test_another_sweeps_output_is_not_converted_again(runs, look):
    shardflow.convert(save(TINY, runs / "step-1" / "model.pt"), runs / "first" / "step-1")
    assert look(dest=runs / "second") == {"first/step-1/model.pt": "passed-over", "step-1/model.pt": "due"}


def test_a_stale_release_is_not_taken_for_done(runs, out, look):
    source = save_llama(runs / "step-1", llama_state() | {"lm_head.weight": torch.full((11, 32), torch.nan)})
    age(runs)
    shardflow.convert(source, out / "step-1")
    assert list(look().values()) == ["already-published"]
    assert list(look(require_finite=True).values()) == ["failed"]
    age(out, 60)
    (source / "config.json").write_text((source / "config.json").read_text() + "\n")
    assert list(look().values()) == ["due"]
    age(runs, 7200)
    shardflow.convert(source, out / "step-1", overwrite=True)
    os.truncate(out / "step-1" / "model.safetensors", 0)
    assert list(look().values()) == ["due"]


def test_an_audit_tells_of_weights_that_have_no_manifest(cosmos, out):
    for step in (1, 2):
        shardflow.convert(cosmos, out / f"step-{step}")
    (out / "step-1" / "model.shardflow.json").unlink()
    assert audit_releases(shardflow.Recipe(source=out), Silent()).unlisted == (str(out / "step-1"),)
