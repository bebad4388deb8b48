"""What Prefect adds to a conversion, with a server already running."""

import statistics
import sys
from pathlib import Path

from benchmarks.measuring import (
    SHARDFLOW,
    benchmark,
    interleave,
    make_source,
    median,
    on_disk,
    print_table,
    spread,
    verdict,
)
from benchmarks.servers import as_default_prefect

PREFECT = [sys.executable, "-m", "prefect"]
ALONE = "`shardflow convert`"
TARGET = 10.0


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


def main() -> None:
    with (
        benchmark(__doc__, layers=3) as (folder, arguments),
        as_default_prefect(folder),
    ):
        overhead(folder, arguments.layers, arguments.repeats)


if __name__ == "__main__":
    main()
