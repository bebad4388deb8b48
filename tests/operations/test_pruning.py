"""What a pruning spares, and how it ends after a crash."""

import contextlib
import itertools
import json
import os
import random
import re
import shutil

import pytest

import shardflow
from shardflow.operations.auditing import audit_releases
from shardflow.operations.sweeping.removal import Remover
from shardflow.progress import Silent
from shardflow.storage.journal import Journal
from shardflow.storage.local import LocalFolder
from tests.checkpoints import flip_bit, save_json, save_llama, snapshot
from tests.operations.sweeps import MANIFEST, names, outcomes, plant_journal, pruned, sweep, train


class Crash(BaseException):
    """Nothing catches it."""


@pytest.fixture
def runs(tmp_path, out):
    """Steps 1 and 2 are published, each with a config. The trainer has deleted step 1."""
    for step in (1, 2):
        save_llama(tmp_path / "runs" / f"step-{step}")
    sweep(tmp_path / "runs", out)
    shutil.rmtree(tmp_path / "runs" / "step-1")
    return tmp_path / "runs"


@pytest.fixture
def old(runs, out):
    return out / "step-1"


def crash_at(patch, number):
    """Before the change to the disk that has this number. Like a real crash, it stops every later one."""
    calls = itertools.count()

    def dying(honest):
        def call(*arguments, **keywords):
            if next(calls) >= number:
                raise Crash
            return honest(*arguments, **keywords)

        return call

    for name in ("unlink", "replace"):
        patch.setattr(os, name, dying(getattr(os, name)))
    honest_lease, leases = LocalFolder.lease, []
    patch.setattr(LocalFolder, "lease", lambda *given: leases.append(honest_lease(*given)) or leases[-1])
    return leases


def test_a_strangers_file_and_a_changed_one_stay(runs, out, old):
    (old / "notes.txt").write_text("ours")
    stat = (old / "model.safetensors").stat()
    flip_bit(old / "model.safetensors", 5000)
    os.utime(old / "model.safetensors", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    (release,) = sweep(runs, out, keep=1).pruned
    assert (release.outcome, release.detail) == ("pruned", "not removed, because changed: model.safetensors")
    assert names(old) == ["model.safetensors", "notes.txt"]


def test_a_kept_sidecar_stays(tmp_path, out):
    for step in (1, 2):
        source = save_llama(tmp_path / "runs" / f"step-{step}")
        (out / f"step-{step}").mkdir(parents=True)
        shutil.copy(source / "config.json", out / f"step-{step}")
    sweep(tmp_path / "runs", out)
    assert pruned(sweep(tmp_path / "runs", out, keep=1)) == {1: "pruned"}
    assert names(out / "step-1") == ["config.json"]


@pytest.mark.parametrize("place", ["step-1", "."], ids=["beside", "around"])
def test_a_file_that_another_release_lists_stays(runs, out, old, place):
    other = json.loads((old / MANIFEST).read_text())
    other["source"]["url"] = "/elsewhere"
    weights = next(file for file in other["files"] if file["role"] == "weights")
    other["files"] = [weights | {"name": os.path.relpath(old / weights["name"], out / place)}]
    save_json(other, out / place / "other.shardflow.json")
    assert pruned(sweep(runs, out, keep=1)) == {1: "pruned"}
    assert set(names(old)) - {"other.shardflow.json"} == {"model.safetensors"}


@pytest.mark.parametrize("obstacle", ["garbled", "derived", "model", "linked source", "linked manifest"])
def test_a_release_that_may_be_needed_is_left_whole(runs, out, old, obstacle, tmp_path):
    options = {}
    if obstacle == "garbled":
        (old / "other.shardflow.json").write_text("{")
    elif obstacle == "derived":
        shardflow.convert(old / "model.safetensors", old, name="ranks", tp=2, model=old)
    elif obstacle == "model":
        options = {"model": old}
        for step in (1, 2):
            fields = json.loads((path := out / f"step-{step}" / MANIFEST).read_text())
            save_json(fields | {"stated_model": None}, path)
    elif obstacle == "linked source":
        (runs / "base.json").symlink_to(old / "config.json")
    else:
        (old / MANIFEST).symlink_to((old / MANIFEST).rename(tmp_path / MANIFEST))
    before = snapshot(out)
    assert (pruned(sweep(runs, out, keep=1, **options)), snapshot(out)) == ({1: "left"}, before)


def test_nothing_is_removed_through_a_link_or_from_under_one(runs, out, old, tmp_path):
    (old / "model.safetensors").symlink_to((old / "model.safetensors").rename(tmp_path / "moved"))
    (out / "step-2" / "config.json").unlink()
    (out / "step-2" / "config.json").symlink_to(old / "config.json")
    assert pruned(sweep(runs, out, keep=1)) == {1: "pruned"}
    assert names(old) == ["config.json", "model.safetensors"]
    assert (old / "model.safetensors").exists()
    shardflow.verify(out / "step-2")


@pytest.mark.parametrize("name", ["../step-2/config.json", "link/config.json", "{runs}/step-2/config.json"])
def test_a_manifest_cannot_lead_out_of_its_folder(runs, out, old, name):
    (old / "link").symlink_to(runs / "step-2")
    manifest = json.loads((old / MANIFEST).read_text())
    config = next(file for file in manifest["files"] if file["name"] == "config.json")
    config["name"] = name.format(runs=runs)
    save_json(manifest, old / MANIFEST)
    before = snapshot(runs), snapshot(out / "step-2")
    sweep(runs, out, keep=1)
    assert (snapshot(runs), snapshot(out / "step-2")) == before


def test_a_journal_cannot_take_a_release_or_lead_out_of_its_folder(runs, out, old):
    before = snapshot(runs), snapshot(out)
    (old / "link").symlink_to(runs / "step-2")
    plant_journal(out / "step-2", MANIFEST, "model.safetensors")
    plant_journal(old, "gone.shardflow.json", MANIFEST, "model.safetensors", "link/config.json")
    refused = [
        plant_journal(old.parent, MANIFEST, "step-2/config.json"),
        plant_journal(shutil.copytree(runs / "step-2", out / "step-7"), "config.json"),
        plant_journal(shutil.copytree(runs / "step-2", out / "step-8"), MANIFEST, "../step-2/config.json"),
    ]
    assert [release.outcome for release in sweep(runs, out).pruned].count("left") == 3
    assert (out / "step-7" / "config.json").exists()
    for path in refused:
        path.unlink() if path.parent == out else shutil.rmtree(path.parent)
    (old / "link").unlink()
    assert (snapshot(runs), snapshot(out)) == before


def test_a_spoilt_journal_never_takes_what_it_did_not_list(runs, out, old):
    (old / "notes.txt").write_text("ours")
    journal = plant_journal(old, MANIFEST, "config.json")
    (old / MANIFEST).unlink()
    sound, chance = journal.read_bytes(), random.Random(0)
    for _ in range(int(os.environ.get("FUZZ_EXAMPLES", 60))):
        at = chance.randrange(len(sound))
        journal.write_bytes(
            sound[:at] + chance.choice([b"", b"0", b'"', b"[]", b"/", b"\xff"]) + sound[at + 1 :]
        )
        sweep(runs, out)
        assert {"notes.txt", "model.safetensors"} <= set(names(old))


def test_the_next_sweep_finishes_after_a_crash_at_any_step(runs, out, tmp_path):
    pristine, states = shutil.copytree(out, tmp_path / "pristine"), set()
    whole, kept = snapshot(out / "step-1"), snapshot(out / "step-2")
    for number in itertools.count():
        with pytest.MonkeyPatch.context() as patch:
            leases = crash_at(patch, number)
            with contextlib.suppress(Crash):
                sweep(runs, out, keep=1)
                break
        os.close(leases[0]._descriptor)
        left = snapshot(out / "step-1")
        assert MANIFEST not in left or whole.items() <= left.items()
        audit = audit_releases(shardflow.Recipe(source=out), Silent())
        assert (audit.unlisted, [each for each in audit.releases if each.problems]) == ((), [])
        states.add((len(whole.keys() & left.keys()), any(name.endswith(".journal") for name in left)))
        sweep(runs, out, keep=1)
        assert (names(out), snapshot(out / "step-2")) == (["step-2"], kept)
        shutil.copytree(pristine / "step-1", out / "step-1")
    assert states == {(len(whole), False), (0, False), *((number, True) for number in range(len(whole) + 1))}


def test_after_a_crash_what_has_changed_since_stays_even_without_keep(runs, out, old):
    plant_journal(old, MANIFEST, "config.json", "model.safetensors")
    (old / MANIFEST).unlink()
    (old / "config.json").write_text("{}")
    assert pruned(sweep(runs, out, dry_run=True)) == {1: "planned"}
    assert pruned(sweep(runs, out)) == {1: "pruned"}
    assert names(old) == ["config.json"]


def test_a_release_that_is_made_after_a_crash_stays(runs, out, old):
    plant_journal(old, MANIFEST, "config.json", "model.safetensors")
    (old / MANIFEST).unlink()
    shardflow.convert(runs / "step-2", old, overwrite=True)
    sweep(runs, out)
    shardflow.verify(old)
    assert names(old) == names(out / "step-2")


def test_a_folder_that_another_run_holds_waits_for_the_next_sweep(runs, out, old):
    lease = LocalFolder(str(old)).lease(print)
    (release,) = sweep(runs, out, keep=1).pruned
    lease.release()
    assert (release.outcome, release.detail.partition(":")[0]) == ("left", "another run is writing there")
    assert pruned(sweep(runs, out, keep=1)) == {1: "pruned"}


@pytest.mark.parametrize("step", [1, 2])
def test_a_release_that_is_replaced_at_the_last_moment_stops_it(runs, out, monkeypatch, step):
    honest = Remover.holding

    def after_a_rival(self, folder):
        shardflow.convert(runs / "step-2", out / f"step-{step}", dtype="float16", overwrite=True)
        return honest(self, folder)

    monkeypatch.setattr(Remover, "holding", after_a_rival)
    assert pruned(sweep(runs, out, keep=1)) == {1: "left"}
    shardflow.verify(out / "step-1")


def test_what_a_dead_conversion_staged_for_an_old_step_goes(runs, out):
    journal = Journal(["model.safetensors"], None)
    save_json({}, out / "step-0" / journal.staging / "model.safetensors")
    (out / "step-0" / journal.file).write_bytes(journal.to_bytes())
    sweep(runs, out, keep=1)
    assert names(out) == ["step-2"]


def test_in_a_bucket_a_failed_pruning_is_finished_and_leaves_no_object(bucket, proxy, tmp_path):
    runs, out, options = tmp_path / "runs", bucket.url("out"), {"dest_option": proxy.options}
    train(runs, 1, 2)
    sweep(runs, out, **options)
    bucket.put("out/step-0/.shardflow.lease", b'{"holder": null}')
    for refused, left in (("", [MANIFEST, "model.pt"]), ("model.pt", ["journal", "model.pt"])):
        proxy.rule = lambda request, end=refused: (
            (403, "AccessDenied") if request.kind == "delete" and request.key.endswith(end) else None
        )
        assert pruned(sweep(runs, out, keep=1, **options)) == {1: "failed"}
        assert {re.sub(r"\.shardflow-\w+\.", "", name) for name in bucket.contents("out/step-1")} == set(left)
    proxy.rule = lambda request: None
    result = sweep(runs, out, keep=1, **options)
    assert (outcomes(result), pruned(result)) == ({2: "already-published", 1: "older"}, {1: "pruned"})
    assert {key.split("/")[1] for key in bucket.listed("out")} == {".shardflow-cache", "step-2"}


def test_a_release_records_when_its_source_in_a_bucket_was_saved(bucket, cosmos, out):
    shardflow.convert(bucket.put("model.pt", cosmos.read_bytes()), out, source_option=bucket.options)
    saved = bucket.client.head_object(Bucket=bucket.name, Key="model.pt")["LastModified"].timestamp()
    assert saved <= json.loads((out / MANIFEST).read_text())["source_modified"] < saved + 60
