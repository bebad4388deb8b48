"""A sweep with nothing new asks a store nothing about each step, and still notices every change."""

import collections
import contextlib
import hashlib
import os
import random

import pytest

import shardflow
from shardflow.operations.sweeping.assessment import Assessment
from shardflow.operations.sweeping.backlog import Backlog
from shardflow.operations.sweeping.cache import Entries, entries_to_bytes, parse_entries
from shardflow.operations.sweeping.request import sweep_request
from shardflow.storage.folder import Folder
from shardflow.storage.locate import locate_writable
from tests.checkpoints import LLAMA, save, save_json, save_llama
from tests.operations.sweeps import MANIFEST, outcomes, sweep, train
from tests.storage.fake_azure import FakeAzure
from tests.storage.fake_gcs import FakeGcs


@pytest.fixture
def look(bucket, proxy, tmp_path):
    """The newest checkpoint's outcome, and the number of requests for manifests."""

    def look(**options):
        proxy.requests.clear()
        places = {"source": tmp_path / "runs", "dest": bucket.url("out"), "dest_option": proxy.options}
        status = Backlog(sweep_request(shardflow.Recipe(**places, **options), None, None, 0)).statuses[0]
        return status.outcome or "due", len(proxy.seen("get", MANIFEST))

    return look


def test_the_requests_do_not_grow_with_the_steps(bucket, proxy, tmp_path):
    options = {"source_option": proxy.options, "dest_option": proxy.options}
    train(tmp_path, 1)
    for step in (1, 2, 3):
        bucket.put(f"runs/step-{step}/model.pt", (tmp_path / "step-1" / "model.pt").read_bytes())
        bucket.put(f"runs/step-{step}/loss.pt", save({"loss": 0.5}, tmp_path / "loss.pt").read_bytes())
    sweep(bucket.url("runs/"), bucket.url("out"), **options)

    def requests(**more):
        proxy.requests.clear()
        result = sweep(bucket.url("runs/"), bucket.url("out"), **options, **more)
        assert outcomes(result) == dict.fromkeys([1, 2, 3], "already-published")
        return collections.Counter(request.kind for request in proxy.requests)

    assert requests(dry_run=True) == {"list": 4, "head": 1 + 3, "get": 1 + 3}
    assert requests() == {"list": 4, "head": 1 + 3, "get": 1 + 3, "put": 1}
    assert requests() == requests(keep=3) == {"list": 4, "head": 1, "get": 1}


def test_every_change_is_still_noticed(bucket, look, tmp_path):
    source = save_llama(tmp_path / "runs" / "step-1")
    shardflow.convert(source, bucket.url("out/step-1"), dest_option=bucket.options)
    release = bucket.contents("out/step-1")

    @contextlib.contextmanager
    def cached():
        assert look()[0] == "already-published"
        assert look() == ("already-published", 0)
        yield
        for name, data in release.items():
            bucket.put(f"out/step-1/{name}", data)

    other = save_json(LLAMA | {"rope_theta": 7.0}, tmp_path / "other.json")
    for options in ({"dtype": "float16"}, {"model": other}):
        with cached():
            assert look(**options)[0] == "failed"
    with cached():
        bucket.clear("out/step-1/model.safetensors")
        assert look()[0] == "due"
    for name, outcome in (("config.json", "due"), (MANIFEST, "failed")):
        with cached():
            bucket.put(f"out/step-1/{name}", b"{")
            assert look()[0] == outcome
    with cached():
        (cache,) = bucket.listed("out/.shardflow-cache")
        bucket.put(cache, b"{")
        assert look() == ("already-published", 1)
    os.utime(source / "config.json", (4e9, 4e9))
    with cached():
        config = (source / "config.json").read_text()
        (source / "config.json").write_text(config + "\n")
        os.utime(source / "config.json", (4e9, 4e9))
        assert look()[0] == "due"
    (source / "config.json").write_text(config)
    with cached():
        os.utime(source / "model.safetensors", (1, 1))
        assert look()[0] == "failed"


def test_so_is_a_change_to_a_layout_file(bucket, look, tmp_path):
    train(tmp_path / "runs", 1)
    layout = tmp_path / "mine.yaml"
    layout.write_text("tensors:\n  weight: {split: 0}\n")
    sweep(tmp_path / "runs", bucket.url("out"), layout=layout, tp=2, dest_option=bucket.options)
    assert [look(layout=layout, tp=2) for _ in range(2)] == [
        ("already-published", 1),
        ("already-published", 0),
    ]
    layout.write_text("tensors:\n  weight: copy\n")
    assert look(layout=layout, tp=2)[0] == "failed"


def test_a_spoilt_cache_is_an_empty_one():
    entries = Entries(releases={"a": Assessment(is_whole=False, saved=1.5)}, passed_over={"b": "why"})
    sound, chance = entries_to_bytes(entries), random.Random(0)
    assert parse_entries(sound) == entries
    for _ in range(int(os.environ.get("FUZZ_EXAMPLES", 500))):
        at = chance.randrange(len(sound))
        spoilt = sound[:at] + chance.randbytes(chance.randrange(3)) + sound[at + chance.randrange(1, 9) :]
        assert parse_entries(spoilt) == (entries if spoilt == sound else Entries())
        body = spoilt.partition(b"\n")[2]
        assert len(parse_entries(hashlib.sha256(body).hexdigest().encode() + b"\n" + body).releases) <= 1


@pytest.mark.parametrize("service", [FakeGcs, FakeAzure])
def test_other_stores_are_listed_at_once_too(service):
    store = service()
    try:
        for key in [
            *(f"out/step-{step}/a/model.pt" for step in range(9)),
            "out/x",
            "out/.hidden/x",
            "out2/x",
        ]:
            store.put(key, b"data")
        folder = locate_writable(store.url("out"), store.options)
        walked = {path: files for path, files in Folder.tree(folder).folders.items() if files}
        store.calls.clear()
        assert (folder.tree().folders, len(walked)) == (walked, 10)
        assert len(store.calls) <= 3
        assert folder.child("absent").tree().folders == {}
    finally:
        store.stop()
