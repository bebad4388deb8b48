"""Real servers on the loopback address, for the benchmarks and the tests."""

import contextlib
import os
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path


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
def serving_shardflow(
    command: Sequence[str], log: Path, environment: dict[str, str], ready: str = "Ctrl-C stops it"
) -> Iterator[subprocess.Popen[bytes]]:
    """A process that polls for runs. It works in its log's folder, and is stopped as a terminal would."""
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
