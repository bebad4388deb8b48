"""A real Prefect server, as its HTTP API and its command line show it."""

import contextlib
import os
import re
import subprocess
import sys
import time

import httpx

from benchmarks.measuring import SHARDFLOW
from benchmarks.servers import serving_until_interrupted

FINAL = ("COMPLETED", "FAILED", "CANCELLED", "CRASHED")


def eventually(look, seconds=60):
    """The first thing that `look` finds."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.2)
    return found


class Server:
    def __init__(self, home, port):
        self.home, self.ui, self.api = home, f"http://127.0.0.1:{port}", f"http://127.0.0.1:{port}/api"
        self.environment = {
            "PREFECT_HOME": str(home),
            "PREFECT_API_URL": self.api,
            "PREFECT_RUNNER_POLL_FREQUENCY": "1",
            "PREFECT_WORKER_QUERY_SECONDS": "1",
        }

    def python(self, *arguments, code=0, **options):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, env=os.environ | self.environment, capture_output=True, text=True, **options
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def convert(self, *arguments, code=0):
        return self.python("-m", "shardflow.cli", "convert", *arguments, "--prefect", code=code)

    @contextlib.contextmanager
    def serving(self, *arguments):
        with serving_until_interrupted(
            [*SHARDFLOW, "serve", *arguments], self.home / "serve.log", self.environment
        ) as process:
            yield process

    def call(self, method, path, **body):
        """With no second try, like the UI."""
        reply = httpx.request(method, f"{self.api}/{path}", json=body or None, trust_env=False, timeout=60)
        return reply.raise_for_status().json() if reply.content or reply.is_error else None

    def query(self, kind, **body):
        return self.call("POST", f"{kind}/filter", **{"offset": 0} | body)

    def watch(self, deployment, code=0, **parameters):
        flags = [f"--param={name}={value}" for name, value in parameters.items()]
        done = self.python("-m", "prefect", "deployment", "run", deployment, *flags, "--watch", code=code)
        return self.run(re.search(r"UUID: (\S+)", done.stdout)[1])

    def start(self, deployment, **parameters):
        identity = self.call("GET", f"deployments/name/{deployment}")["id"]
        parameters = {
            name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in parameters.items()
        }
        return self.call("POST", f"deployments/{identity}/create_flow_run", parameters=parameters)["id"]

    def run(self, identity):
        return self.call("GET", f"flow_runs/{identity}")

    def ended(self, identity):
        return eventually(lambda: (run := self.run(identity))["state_type"] in FINAL and run)

    def cancel(self, identity):
        self.call("POST", f"flow_runs/{identity}/set_state", state={"type": "CANCELLING"})

    def of(self, kind, run, **body):
        return self.query(kind, flow_runs={"id": {"any_": [str(run)]}}, **body)

    def tasks(self, run, number):
        """The server records them a little after the run."""

        def look():
            found = self.of("task_runs", run, sort="EXPECTED_START_TIME_ASC")
            return sum(task["state_type"] in FINAL for task in found) >= number and found

        return [(task["name"], task["state_type"], task["run_count"]) for task in eventually(look)]

    def newest(self):
        return self.query("flow_runs", sort="START_TIME_DESC", limit=1)[0]

    def latest(self, tasks):
        return (run := self.newest()), self.tasks(run["id"], tasks)

    def subflows(self, run):
        parent = {"parent_flow_run_id": {"any_": [str(run)]}}
        return self.query("flow_runs", flow_runs=parent, sort="START_TIME_ASC")

    def artifacts(self, run, kind):
        return [artifact for artifact in self.of("artifacts", run) if artifact["type"] == kind]

    def report(self, run):
        (report,) = self.artifacts(run, "markdown")
        return report["data"]

    def logs(self, run):
        return "\n".join(
            log["message"] for log in self.query("logs", logs={"flow_run_id": {"any_": [str(run)]}})
        )

    def releases(self, below):
        """The payloads of our events, oldest first."""
        found = self.call(
            "POST", "events/filter", filter={"event": {"name": ["shardflow.release.published"]}}
        )
        return [
            e["payload"] for e in reversed(found["events"]) if e["payload"]["dest"].startswith(str(below))
        ]

    def everything_stored(self):
        return b"".join(path.read_bytes() for path in self.home.iterdir() if path.is_file())
