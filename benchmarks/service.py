"""What Prefect adds to a conversion, with a server already running; and a sweep that finds nothing new."""

import functools
import statistics
import sys
from pathlib import Path

from benchmarks.measuring import (
    SHARDFLOW,
    benchmark,
    interleave,
    make_source,
    measure,
    median,
    on_disk,
    print_race,
    print_table,
    spread,
    verdict,
)
from benchmarks.servers import as_default_prefect, as_default_store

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
    runs = interleave({name: on_disk(each, [source], dest) for name, each in contenders.items()}, repeats)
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
    sweeps = {
        name: functools.partial(measure, deployment_run("sweep/scheduled", source=source, dest=dest))
        for name, (source, dest) in places.items()
    }
    print_race("A sweep with nothing new. Published checkpoints", interleave(sweeps, repeats))


def main() -> None:
    with (
        benchmark(__doc__, layers=3, checkpoints=1000) as (folder, arguments),
        as_default_store(folder),
        as_default_prefect(folder),
    ):
        overhead(folder, arguments.layers, arguments.repeats)
        idle_sweeps(folder, arguments.checkpoints, arguments.repeats)


if __name__ == "__main__":
    main()
