"""What Prefect adds to a conversion, with a server already running; and a sweep that finds nothing new."""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.measuring import (
    SHARDFLOW,
    Run,
    make_source,
    measure,
    median,
    print_machine,
    print_table,
    spread,
    verdict,
    warm,
)
from benchmarks.servers import free_port, minio, serving_shardflow

PREFECT = [sys.executable, "-m", "prefect"]
ALONE = "`shardflow convert`"
TARGET = 10.0
_PUBLISH = """
import sys, torch, shardflow
from concurrent.futures import ThreadPoolExecutor
import fsspec, io
source, dest, number = sys.argv[1], sys.argv[2], int(sys.argv[3])
data = io.BytesIO()
torch.save({f"layers.{layer}.weight": torch.ones(4) for layer in range(180)}, data)
store, root = fsspec.url_to_fs(source, **({} if "://" in source else {"auto_mkdir": True}))
if "://" in source:
    store.mkdir(root.partition("/")[0])
def publish(step):
    store.pipe_file(f"{root}/step-{step}/model.pt", data.getvalue())
    shardflow.convert(f"{source}/step-{step}", f"{dest}/step-{step}", memory="16MiB")
list(ThreadPoolExecutor(4).map(publish, range(number)))
"""


def deployment_run(name: str, **parameters: object) -> list[object]:
    return [
        *PREFECT,
        "deployment",
        "run",
        name,
        "--watch",
        *(f"--param={k}={v}" for k, v in parameters.items()),
    ]


def overhead(folder: Path, layers: int, repeats: int) -> None:
    source, dest = make_source(folder / "model.pt", layers), folder / "out"
    command = [*SHARDFLOW, "convert", source, dest, "--tp", 4]
    contenders = {
        ALONE: command,
        "The same with `--prefect`": [*command, "--prefect"],
        "`prefect deployment run … --watch`": deployment_run(
            "convert/on-demand", source=source, dest=dest, tp=4
        ),
    }
    runs: dict[str, list[Run]] = defaultdict(list)
    for _ in range(repeats):
        for name, contender in contenders.items():
            warm(source)
            runs[name].append(measure(contender))
            shutil.rmtree(dest)
    rows = []
    for name, each in runs.items():
        added = statistics.median(
            run.seconds - alone.seconds for run, alone in zip(each, runs[ALONE], strict=True)
        )
        extra = "" if name == ALONE else f"{added:.1f} (under {TARGET:g}: {verdict(added < TARGET)})"
        rows.append([name, spread(each), f"{median(each) / median(runs[ALONE]):.2f}", extra])
    print_table([f"{source.stat().st_size / 1e9:.2f} GB to TP 4", "Seconds", "Ratio", "Seconds added"], rows)


def idle_sweeps(folder: Path, number: int, repeats: int) -> None:
    (folder / "empty").mkdir()
    places = {"None": (f"{folder}/empty", f"{folder}/unused")}
    for name, root in ((f"{number:,} on a disk", folder), (f"{number:,} on MinIO", "s3://sweep")):
        places[name] = source, dest = f"{root}/runs", f"{root}/releases"
        measure([sys.executable, "-c", _PUBLISH, source, dest, number])
    runs: dict[str, list[Run]] = defaultdict(list)
    for _ in range(repeats):
        for name, place in places.items():
            runs[name].append(measure(deployment_run("sweep/scheduled", source=place[0], dest=place[1])))
    print_table(
        ["Published checkpoints", "Seconds for a sweep with nothing new", "Ratio"],
        [[name, spread(each), f"{median(each) / median(runs['None']):.2f}"] for name, each in runs.items()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--checkpoints", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print_machine()
    with (
        tempfile.TemporaryDirectory() as name,
        minio(folder := Path(name), "benchmark", "benchmark") as endpoint,
    ):
        for variable in [variable for variable in os.environ if variable.startswith(("AWS_", "PREFECT_"))]:
            del os.environ[variable]
        port = free_port()
        os.environ |= {
            "AWS_ACCESS_KEY_ID": "benchmark",
            "AWS_SECRET_ACCESS_KEY": "benchmark",
            "AWS_ENDPOINT_URL": endpoint,
        }
        os.environ |= {
            "AWS_EC2_METADATA_DISABLED": "true",
            "DO_NOT_TRACK": "1",
            "PREFECT_HOME": str(folder / "home"),
        }
        with serving_shardflow([*SHARDFLOW, "serve", "--port", str(port)], folder / "serve.log", {}):
            os.environ["PREFECT_API_URL"] = f"http://127.0.0.1:{port}/api"
            overhead(folder, arguments.layers, arguments.repeats)
            idle_sweeps(folder, arguments.checkpoints, arguments.repeats)


if __name__ == "__main__":
    main()
