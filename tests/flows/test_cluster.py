"""--cluster on a real Ray cluster of two nodes, each with a link of its own to the bucket."""

import contextlib
import json
import math
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import shardflow
from benchmarks.relay import Relay
from benchmarks.servers import quiet_ray, ray_cluster
from tests import buckets, examples
from tests.checkpoints import save_cosmos, snapshot
from tests.flows.server import eventually

SHAPE = {"dim": 1024, "head_dim": 128, "n_layers": 6, "ffn_hidden_size": 4096}


def credentials(s3_server, endpoint):
    keys = {"AWS_ACCESS_KEY_ID": s3_server.key, "AWS_SECRET_ACCESS_KEY": s3_server.secret}
    return keys | {"AWS_ENDPOINT_URL": endpoint}


@pytest.fixture(scope="module")
def cluster(s3_server):
    with contextlib.ExitStack() as stack:
        links = [stack.enter_context(Relay(s3_server.endpoint)) for _ in range(2)]
        ray = stack.enter_context(ray_cluster([credentials(s3_server, link.endpoint) for link in links]))
        yield SimpleNamespace(**vars(ray), links=links)


@pytest.fixture(autouse=True)
def driver(s3_server, tmp_path, monkeypatch):
    """The link of the process that holds the lease."""
    with Relay(s3_server.endpoint) as link:
        for name, value in (quiet_ray(tmp_path) | credentials(s3_server, link.endpoint)).items():
            monkeypatch.setenv(name, value)
        yield link


def writing_worker(node):
    """Ray names a worker's process after its task."""
    listing = subprocess.run(
        ["ps", "-o", "pid=,args=", "--ppid", str(node)], capture_output=True, text=True
    ).stdout
    return next((int(line.split()[0]) for line in listing.splitlines() if "ray::write" in line), None)


def test_two_nodes_write_one_machines_bytes_though_a_worker_is_killed(
    server, cluster, driver, bucket, tmp_path, out
):
    source = save_cosmos(tmp_path / "source" / "model.pt", **SHAPE)
    size, url = source.stat().st_size, bucket.put("model.pt", source.read_bytes())
    alone = shardflow.convert(source, out, tp=2)
    victim = cluster.links[1]
    victim.rate = 20e6
    with ThreadPoolExecutor() as pool:
        options = ["--tp=2", "--memory=32MiB", f"--cluster={cluster.address}", "--json"]
        run = pool.submit(server.convert, url, bucket.url("out"), *options)
        eventually(lambda: "PUT" in victim.methods or run.done(), 120)
        os.kill(eventually(lambda: writing_worker(cluster.parents[1]), 10), signal.SIGKILL)
        victim.rate = math.inf
        result = json.loads(run.result().stdout)

    published = bucket.contents("out")
    assert sorted(published) == sorted(snapshot(out))
    assert [file.name for file in alone.files if published[file.name] != (out / file.name).read_bytes()] == []
    assert (result["device"], result["verification"]["bytes"]) == ("cpu on 2 nodes", alone.verification.bytes)
    assert bucket.open_uploads() == []
    # Reading twice, writing and reading back move four times the size. Starting again would move two more.
    assert 4 * size < sum(link.bytes for link in cluster.links) < 5.5 * size
    assert all("PUT" in link.methods for link in cluster.links)
    assert driver.bytes < size / 50
    assert ("shard", "COMPLETED", 1) in server.latest(5)[1]
    assert bucket.server.secret.encode() not in server.everything_stored()


def test_a_store_that_the_workers_do_not_share_is_refused(server, cluster, cosmos, tmp_path):
    (tmp_path / "other").mkdir()
    with buckets.s3_server(tmp_path / "other") as other, pytest.MonkeyPatch.context() as patch:
        bucket = buckets.Bucket(other)
        for name, value in credentials(other, other.endpoint).items():
            patch.setenv(name, value)
        done = server.convert(cosmos, bucket.url("out"), f"--cluster={cluster.address}", code=2)
        assert bucket.contents("out") == {}
    assert "does not share this run's storage" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_example_of_the_docs(server, cluster, bucket, tmp_path):
    bucket.put("a/model.pt", save_cosmos(tmp_path / "model.pt", n_kv_heads=8).read_bytes())
    (command,) = (words for words in examples.commands("scaling.md") if words[0] == "shardflow")
    server.convert(*examples.in_bucket(command[2:-1], bucket), cluster.client_address)
    assert len([name for name in bucket.contents("b/tp8") if "_mp_" in name]) == 8


def test_a_local_cluster_starts_and_ends_with_the_run(server, cosmos, out):
    alone = shardflow.convert(cosmos, out / "alone", tp=2)
    result = json.loads(server.convert(cosmos, out / "ray", "--tp=2", "--cluster=local", "--json").stdout)
    assert [file["checksum"] for file in result["files"]] == [file.checksum for file in alone.files]
    assert result["device"] == "cpu on 1 node"
