"""deployments/: prefect.yaml with a real worker, and the examples that cannot be run here."""

import shutil
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import yaml

import shardflow
from benchmarks.servers import serving_until_interrupted
from shardflow.cli.main import app

FOLDER = Path(__file__).parents[2] / "deployments"
NAMES = ("convert/on-demand", "sweep/scheduled", "compare/on-demand", "audit/scheduled")
SHARED = (
    "entrypoint",
    "description",
    "tags",
    "parameters",
    "parameter_openapi_schema",
    "enforce_parameter_schema",
    "schedules",
)


def test_prefect_yaml_deploys_what_serve_does_and_a_worker_runs_it(server, tmp_path, cosmos, out):
    def registered():
        found = [server.call("GET", f"deployments/name/{name}") for name in NAMES]
        for deployment in found:
            yield {field: deployment[field] for field in SHARED}

    def forget():
        for deployment in server.query("deployments", deployments={"tags": {"all_": ["shardflow"]}}):
            server.call("DELETE", f"deployments/{deployment['id']}")

    with server.serving():
        served = list(registered())
    forget()
    shutil.copy(FOLDER / "prefect.yaml", tmp_path)
    server.python("-m", "prefect", "work-pool", "create", "shardflow", "--type", "process")
    server.python("-m", "prefect", "--no-prompt", "deploy", "--all", cwd=tmp_path)
    try:
        assert list(registered()) == served
        assert len(yaml.safe_load((FOLDER / "prefect.yaml").read_text())["deployments"]) == len(NAMES)
        runs = [
            server.start("convert/on-demand", source=cosmos, dest=dest, tp=2) for dest in (out, "relative")
        ]
        worker = [sys.executable, "-m", "prefect", "worker", "start", "--pool", "shardflow"]
        with serving_until_interrupted(worker, tmp_path / "worker.log", server.environment, ready="started!"):
            assert server.ended(runs[0])["state_type"] == "COMPLETED"
            assert "dest must be absolute" in server.ended(runs[1])["state"]["message"]
        assert shardflow.verify(out, against=cosmos).comparison.tensors == 25
        refusal = server.python("-m", "shardflow.cli", "serve", code=2).stderr
        assert "convert/on-demand is deployed to the work pool shardflow" in refusal
    finally:
        forget()


def test_the_image_passes_hadolint_and_copies_every_package():
    linted = subprocess.run(
        [Path(sys.executable).with_name("hadolint"), FOLDER / "Dockerfile"], capture_output=True, text=True
    )
    assert linted.returncode == 0, linted.stdout
    packages = [path.parent.name for path in FOLDER.parent.glob("*/__init__.py")]
    for package in set(packages) - {"tests", "benchmarks"}:
        assert f"COPY {package} {package}\n" in (FOLDER / "Dockerfile").read_text()


def test_the_job_fits_kubernetes_schema_and_our_command_line():
    from typer.main import get_command

    job = yaml.safe_load((FOLDER / "kubernetes" / "gpu-job.yaml").read_text())
    kubernetes_validate.validate(job, "1.33", strict=True)
    (container,) = job["spec"]["template"]["spec"]["containers"]
    given = (
        get_command(app).commands[container["command"][1]].make_context("convert", container["args"]).params
    )
    assert (
        shardflow.Recipe(**{field: given[field] for field in ("source", "dest", "tp", "device", "memory")}).tp
        == 4
    )
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 1
