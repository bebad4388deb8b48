"""Real servers on the loopback address, for the benchmarks and the tests."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import ray_nodes
from benchmarks.measuring import SHARDFLOW

_RAY_TOKEN = secrets.token_hex(32)


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def serving(
    command: Sequence[str], health_url: str, log: Path, environment: dict[str, str]
) -> Iterator[None]:
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, env=os.environ | environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 180
        while True:
            with contextlib.suppress(OSError), urllib.request.urlopen(health_url, timeout=5):
                break
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.2)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def serving_until_interrupted(
    command: Sequence[str], log: Path, environment: dict[str, str], ready: str = "Ctrl-C stops it"
) -> Iterator[subprocess.Popen[bytes]]:
    """It is ready once it says so. It works in its log's folder, and is stopped as a terminal would."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            env=os.environ | environment,
            cwd=log.parent,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(
                signal.SIGINT, signal.SIG_DFL
            ),  # background jobs inherit it ignored
        )
    try:
        deadline = time.monotonic() + 180
        while ready not in log.read_text():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command} did not start:\n{log.read_text()}")
            time.sleep(0.2)
        yield process
    finally:
        for number in (signal.SIGINT, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                if process.poll() is None:
                    os.killpg(process.pid, number)
                    process.wait(60)


@contextlib.contextmanager
def minio(folder: Path, key: str, secret: str) -> Iterator[str]:
    """Yields its endpoint."""
    address, console = (f"127.0.0.1:{free_port()}" for _ in range(2))
    command = ["minio", "server", str(folder / "data"), "--address", address, "--console-address", console]
    environment = {
        "MINIO_ROOT_USER": key,
        "MINIO_ROOT_PASSWORD": secret,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    command += ["--certs-dir", str(folder / "certs"), "--quiet"]
    with serving(command, f"http://{address}/minio/health/cluster", folder / "minio.log", environment):
        yield f"http://{address}"


@contextlib.contextmanager
def as_default_store(folder: Path) -> Iterator[str]:
    """A MinIO that this process and its children take for S3. Yields its endpoint."""
    if shutil.which("minio") is None:
        raise SystemExit("This benchmark needs minio on PATH. conda-forge has it as minio-server.")
    key, secret = secrets.token_hex(8), secrets.token_hex(16)
    with minio(folder, key, secret) as endpoint:
        _forget("AWS_")
        os.environ.update(AWS_ACCESS_KEY_ID=key, AWS_SECRET_ACCESS_KEY=secret, AWS_ENDPOINT_URL=endpoint)
        os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull)
        yield endpoint


@contextlib.contextmanager
def as_default_prefect(folder: Path) -> Iterator[None]:
    """`shardflow serve`, as the server of this process's children."""
    _forget("PREFECT_")
    os.environ.update(DO_NOT_TRACK="1", PREFECT_HOME=str(folder / "home"))
    port = free_port()
    with serving_until_interrupted([*SHARDFLOW, "serve", "--port", str(port)], folder / "serve.log", {}):
        os.environ["PREFECT_API_URL"] = f"http://127.0.0.1:{port}/api"
        yield


def _forget(prefix: str) -> None:
    for name in [name for name in os.environ if name.startswith(prefix)]:
        del os.environ[name]


@dataclass(frozen=True)
class Ray:
    address: str
    client_address: str
    parents: list[int]
    """Of each node's workers, by process id."""


def quiet_ray(home: Path) -> dict[str, str]:
    """An environment in which Ray keeps to the loopback address and reports nothing. Without this file,
    it asks the clouds' metadata services where it is running."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    quiet = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    return quiet | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _RAY_TOKEN}


@contextlib.contextmanager
def ray_cluster(nodes: Sequence[dict[str, str]]) -> Iterator[Ray]:
    """A node for each of these environments."""
    port = free_port()
    with tempfile.TemporaryDirectory() as home:  # short, for Unix sockets
        command, log = [sys.executable, ray_nodes.__file__, home, str(port)], Path(home, "log")
        environment = quiet_ray(Path(home)) | {"NODES": json.dumps(nodes), "PYTHONSAFEPATH": "1"}
        with serving_until_interrupted(command, log, environment, ray_nodes.READY):
            address, parents = json.loads(log.read_text().partition(ray_nodes.READY)[2].splitlines()[0])
            yield Ray(address, f"ray://127.0.0.1:{port}", parents)
