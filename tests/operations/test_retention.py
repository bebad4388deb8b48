"""Which releases `keep` counts, makes and prunes."""

import json
import os
import shutil

import pytest

import shardflow
from benchmarks import synthetic
from shardflow.operations.sweeping.request import sweep_request
from tests.checkpoints import COSMOS, flip_bit, save_json, save_llama, save_ranks, snapshot
from tests.compatibility import requests
from tests.operations.sweeps import MANIFEST, names, outcomes, pruned, sweep, train
from tests.oracles import reference


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


def edit_manifest(path, without=(), **fields):
    save_json({k: v for k, v in json.loads(path.read_text()).items() if k not in without} | fields, path)


@pytest.mark.parametrize("keep", [0, -1, 1.5, True, "two"])
def test_keep_is_a_number_from_one_up(keep):
    with pytest.raises(shardflow.RequestError, match="keep: expected a number from 1 up"):
        sweep_request(shardflow.Recipe(source="a", dest="b"), None, None, 0, keep)


@pytest.mark.parametrize(
    "pattern",
    ["step-{}/model.pt", "iter_{}.pt", "iter_{}/model/model.safetensors", "step={0}-loss=0.{0}.ckpt"],
)
@pytest.mark.parametrize("sources_stay", [True, False])
def test_old_releases_go_with_their_folders_and_are_not_made_again(runs, out, pattern, sources_stay):
    train(runs / "a", 8, 9, pattern=pattern)
    train(runs / "b", 1, pattern=pattern)
    sweep(runs, out)
    first, second = names(out / "a")
    if not sources_stay:
        shutil.rmtree(runs)
    train(runs / "a", 10, pattern=pattern, start=10)
    sources = snapshot(runs)
    assert pruned(sweep(runs, out, keep=2)) == {8: "pruned"}
    assert (len(names(out / "a")), first in names(out / "a"), second in names(out / "a")) == (2, False, True)
    assert len(names(out / "b")) == 1
    before, again = snapshot(out), sweep(runs, out, keep=2)
    assert (again.pruned, again.warnings, snapshot(out), snapshot(runs)) == ((), (), before, sources)


def _ranks(runs, step):
    save_ranks(reference.split(synthetic.state_dict(COSMOS), 2), runs, f"iter_{step}")
    return {"model": save_json(COSMOS, runs.parent / "params.json"), "source_tp": 2}


def _parts(runs, step):
    shardflow.convert(save_llama(runs.parent / "llama"), runs / f"step-{step}", max_file_size="9kB")
    (runs / f"step-{step}" / MANIFEST).unlink()
    return {"layout": "megatron"}


def _dcp(runs, step):
    shardflow.convert(save_llama(runs.parent / "llama"), runs / f"step-{step}", format="dcp")
    (runs / f"step-{step}" / MANIFEST).unlink()
    return {"layout": "vllm", "tp": 2, "format": "safetensors"}


@pytest.mark.parametrize("save_step", [_ranks, _parts, _dcp])
def test_a_release_of_many_files_is_known_after_they_have_gone(runs, out, save_step):
    for step in (1, 2):
        options = save_step(runs, step)
    assert set(outcomes(sweep(runs, out, **options)).values()) == {"published"}
    shutil.rmtree(runs)
    runs.mkdir()
    assert (pruned(sweep(runs, out, keep=1, **options)), len(names(out))) == ({1: "pruned"}, 1)


def test_a_first_sweep_makes_only_the_newest_that_can_be_made(runs, out):
    train(runs, 1, 2, 3, 4, 5)
    (runs / "step-5" / "model.pt").write_text("<html>")
    assert outcomes(sweep(runs, out, keep=2)) == {
        5: "failed", 4: "published", 3: "published", 2: "older", 1: "older"
    }  # fmt: skip


def test_a_dry_run_lists_what_the_real_one_removes(runs, out):
    train(runs, 1, 2)
    sweep(runs, out)
    train(runs, 3, start=10)
    before, planned = snapshot(out), sweep(runs, out, keep=1, dry_run=True)
    assert (pruned(planned), snapshot(out)) == ({2: "planned", 1: "planned"}, before)
    done = sweep(runs, out, keep=1)
    assert [(r.manifest, r.bytes) for r in done.pruned] == [(r.manifest, r.bytes) for r in planned.pruned]
    assert names(out) == ["step-3"]


def _rot(path):
    stat = path.stat()
    flip_bit(path, 200)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def _edit(path):
    flip_bit(path, 200)
    os.utime(path, (4e9, 4e9))


@pytest.mark.parametrize(
    ("step", "damage"),
    [
        (4, os.unlink),
        (4, lambda path: os.truncate(path, 9)),
        (4, lambda path: path.with_name(MANIFEST).write_text("{")),
        (4, lambda path: edit_manifest(path.with_name(MANIFEST), created="never")),
        (4, _edit),
        (3, _rot),
    ],
    ids=["missing", "short", "garbled", "undated", "edited", "rotten"],
)
def test_a_damaged_release_does_not_take_an_older_ones_place(runs, out, step, damage):
    train(runs, 1, 2, 3, 4)
    sweep(runs, out)
    shutil.rmtree(runs)
    runs.mkdir()
    damage(out / f"step-{step}" / "model.pt")
    assert pruned(sweep(runs, out, keep=2)) == {1: "pruned"}
    assert names(out) == ["step-2", "step-3", "step-4"]


def test_only_releases_of_this_source_and_recipe_count_or_go(runs, out, tmp_path):
    train(runs, 1, 2, 3, 4, 5, 7)
    train(tmp_path / "other", 0, 8)
    for step in (0, 8):
        shardflow.convert(tmp_path / "other" / f"step-{step}", out / f"step-{step}")
    for step, options in {
        1: {"dtype": "float16"},
        2: {"name": "mine"},
        4: {},
        5: {},
        7: {"dtype": "bfloat16"},
    }.items():
        shardflow.convert(runs / f"step-{step}", out / f"step-{step}", **options)
    shardflow.convert(runs / "step-4", out / "step-3")
    shutil.rmtree(runs)
    runs.mkdir()
    result = sweep(runs, out, keep=1)
    assert pruned(result) == {4: "pruned"}
    assert sorted(warning.partition(":")[0] for warning in result.warnings) == [
        "keep does not prune 1 older release published with another dtype",
        "keep does not prune 3 older releases published from another source, or under another name",
    ]


def test_what_is_saved_beside_the_model_is_counted_apart(runs, out):
    train(runs, 1, 2, 3)
    train(runs, 1, 2, pattern="step-{}/ema.pt")
    sweep(runs, out)
    sweep(runs, out, keep=1)
    assert sorted(snapshot(out)) == [
        "step-2/ema.pt", "step-2/ema.shardflow.json", "step-3/model.pt", f"step-3/{MANIFEST}"
    ]  # fmt: skip


@pytest.mark.parametrize("sources_stay", [True, False])
def test_the_glob_limits_what_counts_and_what_goes(runs, out, sources_stay):
    train(runs, 5, 10, 20, 25)
    sweep(runs, out)
    for folder in () if sources_stay else runs.iterdir():
        shutil.rmtree(folder)
    result = sweep(runs, out, keep=1, glob="step-*0/*.pt")
    assert (names(out), result.warnings) == (["step-20", "step-25", "step-5"], ())


def test_latest_limits_what_is_made_and_keep_what_stays(runs, out):
    for step in (1, 3, 5):
        train(runs, step, step + 1, start=step)
        sweep(runs, out, keep=2, latest=1)
    assert names(out) == ["step-4", "step-6"]
    assert set(outcomes(sweep(runs, out, keep=2, latest=5)).values()) == {
        "published",
        "already-published",
        "older",
    }
    assert names(out) == ["step-5", "step-6"]


def test_a_checkpoint_without_a_step_is_never_pruned(runs, out):
    train(runs, 1, 2)
    train(runs, 0, pattern="final/model.pt")
    sweep(runs, out)
    sweep(runs, out, keep=1)
    assert names(out) == ["final", "step-2"]


def test_a_restarted_run_is_published_but_not_pruned(runs, out):
    train(runs / "a", 100, 200, 300)
    train(runs / "b", 1, 2, 3)
    sweep(runs, out, keep=2)
    train(runs / "a", 10, start=50)
    train(runs / "b", 4, start=50)
    for _ in range(2):
        (warning,) = sweep(runs, out, keep=2).warnings
        assert "steps go backwards in time: a/step-10 came after a/step-" in warning
        assert (names(out / "a"), names(out / "b")) == (
            ["step-10", "step-200", "step-300"],
            ["step-3", "step-4"],
        )
        shutil.rmtree(runs / "a", ignore_errors=True)
    for step in (200, 300):
        shutil.rmtree(out / "a" / f"step-{step}")
    train(runs / "a", 20, 30, start=60)
    assert pruned(sweep(runs, out, keep=2)) == {10: "pruned"}


def test_a_restart_that_saves_over_an_old_step_stops_the_pruning(runs, out):
    train(runs, 1, 2, 3)
    sweep(runs, out)
    train(runs, 1, start=50)
    result = sweep(runs, out, keep=1)
    assert (result.pruned, outcomes(result)[1], len(result.warnings)) == ((), "failed", 1)


@pytest.mark.parametrize(
    ("order", "left"), [((2, 1, 4, 3), 1), ((3, 4, 1, 2), 4)], ids=["batches", "restart"]
)
def test_releases_that_tell_only_when_they_were_made(runs, out, order, left):
    """As the released version made them from a bucket."""
    train(runs, 1, 2, 3, 4)
    sweep(runs, out)
    for hour, step in enumerate(order):
        shutil.rmtree(runs / f"step-{step}")
        path = out / f"step-{step}" / MANIFEST
        source = json.loads(path.read_text())["source"]
        source["files"][0]["identity"] = "etag:1"
        edit_manifest(path, ["source_modified"], source=source, created=f"2025-01-01T0{hour}:00:00+00:00")
    assert len(sweep(runs, out, keep=1).warnings) == (left > 1)
    assert len(names(out)) == left


def test_a_release_of_the_released_version_counts_and_goes(runs, out):
    for step in (1, 2):
        path = shutil.copytree(requests.HERE / "published" / "hf-tp2", out / f"step-{step}") / MANIFEST
        path.write_text(path.read_text().replace("/pinned/llama", f"{runs}/step-{step}"))
    runs.mkdir()
    assert pruned(sweep(runs, out, keep=1, tp=2)) == {1: "pruned"}
    save_llama(runs / "step-3")
    assert pruned(sweep(runs, out, keep=1, tp=2)) == {2: "pruned"}
    assert names(out) == ["step-3"]


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ("llama-epoch1-lr1e-4/checkpoint-500/model.pt", "llama-epoch3-lr2e-5/checkpoint-100/model.pt"),
        ("sft-steps200-lr1/checkpoint-200/model.pt", "sft-steps400-lr2/checkpoint-400/model.pt"),
        ("bert-epochs3/model.pt", "bert-epochs5/model.pt"),
        ("sft-from-step1000/model.pt", "sft-from-step2000/model.pt"),
        ("41001/model.pt", "41002/model.pt"),
        ("run-1.pt", "run-2.pt"),
        ("model_seed_1.pt", "model_seed_2.pt"),
        ("checkpoints_1/model_200.pt", "checkpoints_2/model_100.pt"),
        ("checkpoint-100-best/model.pt", "checkpoint-200/model.pt"),
        ("checkpoint-100-v2/model.pt", "checkpoint-200/model.pt"),
        ("step-1/model_fp32.pt", "step-2/model_bf16.pt"),
        ("step-1/net1.pt", "step-2/net2.pt"),
        ("step100_seed2.pt", "step200_seed1.pt"),
        ("step100-0.5b/model.pt", "step200-1.5b/model.pt"),
        ("step-100-lr_0.1/model.pt", "step-200-lr_0.3/model.pt"),
    ],
)
def test_another_run_or_variant_is_not_taken_for_a_later_step(runs, out, older, newer):
    train(runs, older, newer, pattern="{}")
    assert [each.outcome for each in sweep(runs, out, keep=1).checkpoints] == ["published"] * 2
    again = sweep(runs, out, keep=1)
    assert (again.pruned, len(list(out.rglob("*.shardflow.json")))) == ((), 2)
    assert [warning.partition(":")[0] for warning in again.warnings] == [
        "keep does not prune 1 release, because no name shows a later step of the same model"
    ]


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ("epoch=0-step=10-loss=0.5.ckpt", "epoch=1-step=20-loss=-0.41-v1.ckpt"),
        ("epoch_1/step_10/model.pt", "epoch_2/step_5/model.pt"),
        ("checkpoint-1/global_step1/model.pt", "checkpoint-2/global_step2/model.pt"),
        ("checkpoint_1_500.pt", "checkpoint_2_100.pt"),
        ("step-1/step-1.pt", "step-2/step-2.pt"),
        ("model_100.pt", "model_200.pt"),
        ("llama-lr1e-4-step9k.pt", "llama-lr1e-4-step10k.pt"),
        (
            "global_step_1/actor/model_world_size_1_rank_0.pt",
            "global_step_2/actor/model_world_size_1_rank_0.pt",
        ),
    ],
)
def test_a_later_step_is_known_after_its_source_has_gone(runs, out, older, newer):
    train(runs, older, newer, pattern="{}")
    sweep(runs, out)
    shutil.rmtree(runs)
    runs.mkdir()
    result = sweep(runs, out, keep=1)
    assert ([each.outcome for each in result.pruned], result.warnings) == (["pruned"], ())


def test_a_restart_that_has_overtaken_the_first_attempt_stops_the_pruning(runs, out):
    train(runs, 100, 200)
    sweep(runs, out)
    train(runs, 150, 300, 450, start=50)
    result = sweep(runs, out, keep=2)
    assert (result.pruned, len(result.warnings)) == ((), 1)
