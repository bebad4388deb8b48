"""A Prefect server of our own, on the loopback address, for as long as `serve` runs."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator

import httpx
from prefect.settings import PREFECT_API_URL, PREFECT_UI_URL, get_current_settings, temporary_settings

from shardflow.errors import RequestError, StorageError

_HOST = "127.0.0.1"
_START_SECONDS = 300
"""The first start migrates a database."""
_STOP_SECONDS = 15


@contextlib.contextmanager
def local_server(port: int) -> Iterator[subprocess.Popen[bytes]]:
    """Inside, Prefect's settings point at it. Its state is in Prefect's home, like any local server's."""
    _require_free(port)
    address, log = f"http://{_HOST}:{port}", get_current_settings().home / "shardflow-server.log"
    settings = {"PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false", **os.environ}
    settings["PREFECT_API_URL"] = f"{address}/api"
    command = server_command(port)
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("wb") as out:
        # In its own session, so that it outlives a Ctrl-C for long enough to record how the runs ended.
        process = subprocess.Popen(
            command, env=settings, stdin=subprocess.DEVNULL, stdout=out, stderr=out, start_new_session=True
        )
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not _answers(f"{address}/api/health"):
            if process.poll() is not None or time.monotonic() > deadline:
                tail = log.read_text(errors="replace").splitlines()[-5:]
                raise StorageError("the Prefect server did not start", tail, f"Its log is {log}.")
            time.sleep(0.2)
        with temporary_settings({PREFECT_API_URL: f"{address}/api", PREFECT_UI_URL: address}):
            yield process
    finally:
        try:
            process.terminate()
            process.wait(_STOP_SECONDS)
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def server_command(port: int) -> list[str]:
    arguments = f"server start --host {_HOST} --port {port} --ui".split()
    return [sys.executable, "-m", "shardflow.flows.server_process", *arguments]


def _require_free(port: int) -> None:
    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((_HOST, port))
        except OSError as error:
            advice = f"Choose another --port. If that is a Prefect server, set PREFECT_API_URL=http://{_HOST}:{port}/api."
            raise RequestError(f"cannot listen on port {port}: {error.strerror}", advice=advice) from None


def _answers(url: str) -> bool:
    try:
        return httpx.get(url, timeout=5, trust_env=False).is_success
    except httpx.HTTPError:
        return False
