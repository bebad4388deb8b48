"""The sweep, audit and compare flows, called in this process."""

import itertools
import os

import pytest
import torch

import shardflow
from benchmarks import synthetic
from shardflow.flows.audit import audit
from shardflow.flows.compare import compare
from shardflow.flows.sweep import sweep
from shardflow.schema.results import Pruned, Sweep, Swept
from shardflow.storage.local import LocalFile, LocalFolder
from shardflow.tasks.sweep_report import sweep_report
from tests.checkpoints import COSMOS, assert_same, flip_bit, read, save, save_cosmos, snapshot
from tests.flows.server import eventually
from tests.operations.sweeps import plant_journal, train
from tests.oracles import reference


def run(flow, *arguments, **parameters):
    state = flow(*map(str, arguments), **parameters, return_state=True)
    return state, state.state_details.flow_run_id


def test_broken_checkpoints_stop_no_other_and_are_not_read_again(server, tmp_path, monkeypatch):
    runs, weights = tmp_path / "runs", synthetic.state_dict(COSMOS)
    for step in (8, 9, 10):
        save_cosmos(runs / "a" / f"step-{step}" / "model.pt")
    (runs / "a" / "step-8" / "model.pt").write_text("<html>")
    save(
        weights | {"model.norm.weight": weights["model.norm.weight"] * torch.nan},
        runs / "a" / "step-11" / "model.pt",
    )
    out = runs / "releases"
    state, identity = run(sweep, runs, out, tp=2, min_age=0)

    assert state.is_failed()
    assert state.message.startswith("2 failed, 2 published")
    assert "step-11/model.pt holds NaN" in state.message
    assert "step-8/model.pt" in state.message
    assert [(r["name"].split("/")[0], r["state_type"]) for r in server.subflows(identity)] == [
        ("step-11", "FAILED"), ("step-10", "COMPLETED"), ("step-9", "COMPLETED"), ("step-8", "FAILED")
    ]  # fmt: skip
    assert sorted(os.listdir(out / "a")) == ["step-10", "step-9"]
    assert_same(
        [read(out / "a" / "step-9" / f"model_model_mp_{rank}.pt") for rank in range(2)],
        reference.split(weights, 2),
    )
    events = eventually(lambda: len(found := server.releases(out)) == 2 and found)
    assert [(e["step"], e["newest"], e["run"]) for e in events] == [
        (n, n == 10, f"{out}/a/step-*") for n in (10, 9)
    ]
    assert "` a/step-11/model.pt ` | 11 |" in server.report(identity)

    before, opened, honest = snapshot(out), [], LocalFile.__init__
    monkeypatch.setattr(
        LocalFile, "__init__", lambda self, folder, name: opened.append(name) or honest(self, folder, name)
    )
    state, identity = run(sweep, runs, out, tp=2, min_age=0, latest=3)
    assert state.message.startswith("1 failed, 2 already published, 1 older")
    assert [name for name in opened if name.endswith(".pt")] == []
    assert (server.subflows(identity), snapshot(out)) == ([], before)


def test_a_sweep_leaves_a_checkpoint_to_the_run_that_is_publishing_it(server, tmp_path, out):
    for step in (1, 2):
        save_cosmos(tmp_path / "runs" / f"iter_{step}.pt")
    lease = LocalFolder(str(out / "iter_2")).lease(print)
    state, identity = run(sweep, tmp_path / "runs", out, min_age=0)
    lease.release()
    assert state.message == "1 published, 1 waiting"
    assert [subflow["state_name"] for subflow in server.subflows(identity)] == ["Skipped", "Completed"]
    assert run(sweep, tmp_path / "runs", out, min_age=0)[0].message == "1 published, 1 already published"


def test_a_sweep_from_bucket_to_bucket(server, bucket, block, cosmos):
    for step in (9, 10):
        bucket.put(f"runs/a/checkpoint-{step}/model.pt", cosmos.read_bytes())
    blocks = dict.fromkeys(["source_credentials", "dest_credentials"], block(bucket.options))
    arguments = bucket.url("runs"), bucket.url("runs/out")
    assert run(sweep, *arguments, **blocks)[0].message == "2 waiting"
    assert run(sweep, *arguments, **blocks, min_age=0, latest=1, dry_run=True)[0].message.startswith(
        "1 planned"
    )
    assert bucket.listed("runs/out") == []
    assert (
        run(sweep, *arguments, **blocks, min_age=0, latest=1)[0].message
        == "1 published, 1 older than the latest"
    )
    assert run(sweep, *arguments, **blocks, min_age=0)[0].message == "1 published, 1 already published"
    events = eventually(lambda: len(found := server.releases(bucket.url("runs"))) == 2 and found)
    assert [(event["step"], event["newest"]) for event in events] == [(10, True), (9, False)]


def test_a_sweep_prunes_and_reports_what_goes(server, tmp_path, out):
    runs = tmp_path / "runs"
    train(runs, 1, 2)
    train(runs, 0, pattern="final/model.pt")
    for name in ("step-1", "final"):
        shardflow.convert(runs / name, out / name)
    state, identity = run(sweep, runs, out, min_age=0, keep=1)
    assert (
        state.message
        == "1 published, 1 already published, 1 older than the latest; 1 release pruned; 1 warning"
    )
    assert "` step-1/model.shardflow.json ` | 1 |" in server.report(identity)
    assert "keep does not apply where no step is found: final/model.pt" in server.report(identity)
    assert sorted(os.listdir(out)) == ["final", "step-2"]

    (out / "step-1").mkdir()
    plant_journal(out / "step-1", "model.shardflow.json")
    assert run(sweep, runs, out, glob="final")[0].message == "1 already published; 1 release pruned"
    assert sorted(os.listdir(out)) == ["final", "step-2"]


def test_the_report_of_ten_thousand_steps_is_short():
    steps = range(10_000)
    checkpoints = [
        Swept(source=f"/runs/step-{n}/model.pt", dest=f"/out/step-{n}", step=n, outcome=outcome)
        for n, outcome in zip(steps, itertools.cycle(["already-published", "older"]))
    ]
    releases = [Pruned(manifest=f"/out/`<b>|{n}", step=n, outcome="pruned", bytes=9) for n in steps]
    result = Sweep(source="/runs", dest="/out", checkpoints=checkpoints, pruned=releases)
    report = sweep_report(result)
    assert report.title == "5,000 already published, 5,000 older than the latest; 10,000 releases pruned"
    assert "| `` `<b>\\|0 `` | 0 | 9 B |" in report.text
    assert (len(report.text) < 20_000, len(repr(result)) < 100) == (True, True)


def test_an_audit_names_every_damaged_release(server, cosmos, out):
    with pytest.raises(shardflow.RequestError, match="there is no release below"):
        audit(str(cosmos.parent))
    for name in ("fine", "deep/rotten", "short", "garbled"):
        shardflow.convert(cosmos, out / name, tp=2)
    assert audit(str(out)).releases[0].problems == ()
    flip_bit(out / "deep" / "rotten" / "model_model_mp_1.pt", 9000)
    (out / "short" / "model_model_mp_0.pt").unlink()
    (out / "garbled" / "model.shardflow.json").write_text("{")
    state, identity = run(audit, out)
    assert state.is_failed()
    assert state.message.startswith("3 of 4 releases failed the audit")
    for fault in ("model_model_mp_1.pt: expected checksum", "model_model_mp_0.pt: missing", "not valid JSON"):
        assert fault in state.message
        assert fault in server.report(identity)


def test_a_comparison_fails_with_a_report_of_the_differences(server, cosmos, tmp_path):
    weights = synthetic.state_dict(COSMOS)
    weights["model.norm.weight"][7] = 64
    state, identity = run(
        compare, cosmos, save(weights | {"extra": torch.ones(1)}, tmp_path / "b.safetensors")
    )
    assert state.is_failed()
    assert state.message.startswith("The checkpoints differ: 1 key in both, 1 key only in B")
    assert "` model.norm.weight ` | ` 1 of 48 values" in server.report(identity)
