"""A real kill -9 before and after every storage call that changes anything; and runs that freeze.

On S3, `make test` kills at a sample of those points, and `make test-crashes` at all of them.
"""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import shardflow
from shardflow.pipeline import stages
from shardflow.pipeline.job import Job
from shardflow.storage import remote_lease
from tests.buckets import needs_minio
from tests.checkpoints import distinct, save, snapshot
from tests.storage.workload import MANIFEST


class Victim:
    def __init__(self):
        script = Path(__file__).with_name("victim.py")
        self.process = subprocess.Popen(
            [sys.executable, script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def start(self, recipe, number, point, expiry=30):
        """Returns where the signal struck, or None if the run got to its end first."""
        order = {"recipe": recipe, "signal": number, "point": point, "expiry": expiry}
        print(json.dumps(order, default=str), file=self.process.stdin, flush=True)
        self.answers = json.loads(self.process.stdout.readline())
        return self.answers.get("at")

    def end(self):
        while "status" not in self.answers:
            self.answers |= json.loads(self.process.stdout.readline())
        return self.answers


@pytest.fixture(scope="module")
def victim():
    victim = Victim()
    yield victim
    os.killpg(victim.process.pid, signal.SIGKILL)
    victim.process.communicate()


class Disk:
    def __init__(self, path):
        self.path, self.recipe = path, {"dest": path}

    def reset(self, contents):
        shutil.rmtree(self.path, ignore_errors=True)
        self.path.mkdir()
        for name, data in contents.items():
            (self.path / name).write_bytes(data)

    def contents(self):
        return {name: data for name, (data, _) in snapshot(self.path).items() if name != ".shardflow.lease"}

    def leftovers(self, names):
        return [path.name for path in self.path.iterdir() if path.is_dir()]


class Store:
    def __init__(self, bucket):
        self.bucket, self.recipe = bucket, {"dest": bucket.url("out"), "dest_option": bucket.options}

    def reset(self, contents):
        self.bucket.clear()
        for name, data in contents.items():
            self.bucket.put(f"out/{name}", data)

    def contents(self):
        return self.bucket.contents("out")

    def leftovers(self, names):
        return self.bucket.open_uploads([f"out/{name}" for name in names])


def old_release(place, workload, tmp_path):
    """The same file names and sizes as the new release's, with other weights."""
    source = save(
        {key: distinct(f"old {key}", t.shape) for key, t in workload.state.items()}, tmp_path / "m.pt"
    )
    shardflow.convert(source, tp=2, **place.recipe, **workload.options)
    return place.contents()


@pytest.mark.parametrize(
    "where", ["disk", pytest.param("s3", marks=needs_minio), "s3, read back", "s3 by way of a disk"]
)
def test_a_kill_at_any_point_loses_nothing(request, victim, workload, tmp_path, monkeypatch, where):
    monkeypatch.setattr(remote_lease, "EXPIRY", 0.5)
    place = Disk(tmp_path / "out") if where == "disk" else Store(request.getfixturevalue("bucket"))
    old, new = old_release(place, workload, tmp_path), workload.release(2)
    recipe = {"source": workload.source, "tp": 2, "overwrite": True, **place.recipe, **workload.options}
    staging = tmp_path / "staging"
    staging.mkdir()
    if "by way" in where:
        recipe["staging"] = staging
    if "read back" in where:
        recipe["verify"] = "readback"
    struck = []
    stride = 1 if where == "disk" or os.environ.get("EVERY_KILL") else 7
    for point in itertools.count(0, stride * (3 if "by way" in where else 1)):
        place.reset(old)
        at = victim.start(recipe, signal.SIGKILL, point)
        assert victim.end()["status"] == (-signal.SIGKILL if at else 0)
        if at is None:
            break
        struck.append(at)

        found = place.contents()
        final = {name: data for name, data in found.items() if not name.startswith(".")}
        weights = {name: data for name, data in final.items() if name != MANIFEST}
        assert weights.items() <= old.items() or weights.items() <= new.items(), at
        if MANIFEST in final:
            assert final == old or (weights == new and final[MANIFEST] != old[MANIFEST]), at
        journals = [json.loads(data) for name, data in found.items() if name.endswith(".journal")]
        verified = any(journal["state"] != "writing" for journal in journals) or weights == new

        assert shardflow.convert(**recipe).status == ("already-published" if verified else "published"), at
        workload.assert_published(place.contents(), 2)
        staged = [f"{journal['staging']}/{name}" for journal in journals for name in journal["names"]]
        assert (place.leftovers([*new, *staged]), os.listdir(staging)) == ([], []), at

    kinds = {" ".join(at.split()[:2]) for at in struck}
    on_s3 = ["list_objects_v2", "get_object", "put_object", "delete_object"]
    on_s3 += ["create_multipart_upload", "upload_part", "complete_multipart_upload"]
    calls = {
        "disk": ["flock", "mkdir", "pwrite", "fsync", "replace", "unlink", "rmdir"],
        "s3": [*on_s3, "list_parts"],
        "s3, read back": [*on_s3, "copy_object", "upload_part_copy"],
    }
    assert len(struck) * stride >= 30
    if stride == 1:
        assert {f"{side} {call}" for call in calls.get(where, ()) for side in ("before", "after")} <= kinds


FROZEN_AT = {
    "auto": [
        "before create_multipart_upload out/m-tp-1",
        "before upload_part out/m-tp-",
        "before delete_object out/m-tp-1",
        "before complete_multipart_upload out/m-tp-1",
        "before complete_multipart_upload out/m.shardflow.json",
    ],
    "readback": [
        "before upload_part out/.shardflow-",
        "before delete_object out/m-tp-1",
        "before upload_part_copy out/m-tp-0",
        "before complete_multipart_upload out/m-tp-1",
        "before copy_object out/m.shardflow.json",
    ],
}


@pytest.mark.parametrize("number", range(5))
def test_a_run_that_was_frozen_past_its_lease_writes_nothing_final(
    victim, workload, bucket, tmp_path, monkeypatch, mode, number
):
    monkeypatch.setattr(remote_lease, "EXPIRY", 2.0)
    place = Store(bucket)
    old = old_release(place, workload, tmp_path)
    recipe = {"source": workload.source, "tp": 2, "overwrite": True, **place.recipe, **workload.options}
    assert victim.start(recipe | {"verify": mode}, signal.SIGSTOP, FROZEN_AT[mode][number], expiry=2.0)
    try:
        shardflow.convert(**recipe | {"source": tmp_path / "m.pt"})  # the rival puts the old weights back
        rivals = place.contents()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(victim.answers["pid"], signal.SIGCONT)
    assert "lost the lease" in victim.end()["outcome"]
    assert place.contents() == rivals
    assert all(rivals[name] == old[name] for name in workload.release(2))
    assert place.leftovers(list(rivals)) == []


def test_a_frozen_run_that_wakes_to_an_interrupt_leaves_its_successor_alone(
    victim, workload, bucket, monkeypatch, mode
):
    monkeypatch.setattr(remote_lease, "EXPIRY", 2.0)
    place = Store(bucket)
    recipe = {
        "source": workload.source,
        "overwrite": True,
        "verify": mode,
        **place.recipe,
        **workload.options,
    }
    assert victim.start(recipe | {"tp": 2}, signal.SIGSTOP, FROZEN_AT[mode][3], expiry=2.0)
    with Job(shardflow.Recipe(**recipe, tp=4)) as job:
        source = stages.fetch(job)
        staged = stages.shard(job, source, stages.remap(job, source))
        for number in (signal.SIGINT, signal.SIGCONT):
            os.kill(victim.answers["pid"], number)
        assert victim.end()["outcome"] == "interrupted"
        stages.publish(job, stages.verify(job, staged))
    workload.assert_published(place.contents(), 4)
