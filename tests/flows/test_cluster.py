"""--cluster on a real Ray cluster of two nodes, each with a link of its own to the bucket."""

import contextlib
import json
import math
import os
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import shardflow
from benchmarks.relay import Relay
from benchmarks.servers import free_port, quiet_ray, ray_cluster
from shardflow.tasks import cluster as ray_pool
from shardflow.tasks.ray_connection import connect
from tests import buckets, examples
from tests.checkpoints import save_cosmos, snapshot
from tests.flows.server import eventually

SHAPE = {"dim": 1024, "head_dim": 128, "n_layers": 6, "ffn_hidden_size": 4096}
LIST_JOBS = "import ray, sys; ray.init(sys.argv[1]); print(ray._private.state.jobs())"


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
        options.append(f"--dest-option=secret={bucket.server.secret}")
        options.append(f"--dest-option=key={bucket.server.key}")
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
    # Reading and writing move twice the size. Starting again would move as much more.
    assert 2 * size < sum(link.bytes for link in cluster.links) < 3.2 * size
    assert all("PUT" in link.methods for link in cluster.links)
    assert driver.bytes < size / 50
    assert ("shard", "COMPLETED", 1) in server.latest(5)[1]
    assert bucket.server.secret.encode() not in server.everything_stored()
    jobs = server.python("-c", LIST_JOBS, cluster.address).stdout
    assert "'shardflow'" in jobs
    assert bucket.server.secret not in jobs


def test_a_cancelled_run_ends_its_tasks_on_the_cluster(server, cluster, bucket, tmp_path, monkeypatch):
    source = save_cosmos(tmp_path / "model.pt", dim=256, head_dim=32, ffn_hidden_size=1024)
    for link in cluster.links:
        monkeypatch.setattr(link, "rate", 5e4)

    def writers(run):
        return [task for task in server.of("task_runs", run) if task["name"].startswith("write")]

    with ThreadPoolExecutor() as pool:
        flag = f"--cluster={cluster.address}"
        command = pool.submit(server.convert, source, bucket.url("out"), flag, code=130)
        (run,) = eventually(
            lambda: [
                r["id"] for r in server.query("flow_runs") if r["parameters"].get("source") == str(source)
            ]
        )
        eventually(lambda: any(task["state_type"] == "RUNNING" for task in writers(run)))
        server.cancel(run)
        assert "the run was cancelled" in command.result().stderr
    assert server.ended(run)["state_type"] == "CANCELLED"
    eventually(lambda: {task["state"]["message"] for task in writers(run)} == {"the run no longer needs it"})
    assert {task["state_type"] for task in writers(run)} == {"CANCELLED"}
    assert (bucket.contents("out"), bucket.open_uploads()) == ({}, [])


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
    assert eventually(
        lambda: [run for run in server.latest(1)[1] if run[0][:4] == "join" and run[1] == "FAILED"]
    )


def test_the_example_of_the_docs(server, cluster, bucket, tmp_path):
    bucket.put("a/model.pt", save_cosmos(tmp_path / "model.pt", n_kv_heads=8).read_bytes())
    (command,) = (words for words in examples.commands("scaling.md") if words[0] == "shardflow")
    server.convert(*examples.in_bucket(command[2:-1], bucket), cluster.client_address)
    assert len([name for name in bucket.contents("b/tp8") if "_mp_" in name]) == 8


def test_a_local_cluster_starts_and_ends_with_the_run(server, cosmos, out, monkeypatch):
    alone = shardflow.convert(cosmos, out / "alone", tp=2)
    with tempfile.TemporaryDirectory() as folder:  # short, for Unix sockets
        monkeypatch.setenv("RAY_TMPDIR", folder)
        result = json.loads(server.convert(cosmos, out / "ray", "--tp=2", "--cluster=local", "--json").stdout)
        logs = os.listdir(f"{folder}/ray/session_latest/logs")
    # That is the process that would ask the clouds' metadata services.
    assert "raylet.out" in logs
    assert "dashboard.log" not in logs
    assert [file["checksum"] for file in result["files"]] == [file.checksum for file in alone.files]
    assert result["device"] == "cpu on 1 node"


@pytest.mark.parametrize("scheme", ["", "ray://"])
def test_an_address_where_nobody_listens(scheme):
    address = f"{scheme}127.0.0.1:{free_port()}"
    with pytest.raises(shardflow.StorageError, match=f"Ray cluster at {address}: Connection refused"):
        connect(address, contextlib.ExitStack())


def test_a_malformed_host():
    with pytest.raises(shardflow.RequestError, match="no host's name"):
        connect("head..local:6379", contextlib.ExitStack())


def test_a_process_that_is_on_another_cluster_is_refused(cluster, monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    with pytest.raises(shardflow.RequestError, match="already connected to one"):
        connect(cluster.address, contextlib.ExitStack())


@pytest.mark.parametrize(
    ("nodes", "device", "expected"),
    [
        ([{"CPU": 8}, {"CPU": 4}], "auto", [(4, 0)] * 3),
        ([{"CPU": 4, "GPU": 2}], "auto", [(2, 1)] * 2),
        ([{"CPU": 4, "GPU": 2}], "cpu", [(4, 0)]),
        ([{"CPU": 2, "GPU": 8}], "cuda", [(1, 1)] * 2),
        ([{"CPU": 4}, {"CPU": 96, "GPU": 2}], "auto", [(4, 0), (4, 1), (4, 1)]),
    ],
)
def test_each_gpu_serves_one_task(nodes, device, expected):
    assert [(slot["num_cpus"], slot["num_gpus"]) for slot in ray_pool.slots(nodes, device)] == expected


def test_a_long_wait_is_explained_or_ended(monkeypatch):
    pool = ray_pool.RayPool("auto", "auto", (notes := []).append)
    monkeypatch.setattr(pool, "_nodes", lambda: {"last": {"CPU": 4}})
    pool._diagnose_stall([{"num_cpus": 4, "num_gpus": 0}])
    assert notes == ["no task has finished for 120 s; the cluster may be busy with other work"]
    with pytest.raises(shardflow.StorageError, match="has lost the nodes for this work"):
        pool._diagnose_stall([{"num_cpus": 4, "num_gpus": 1}])
