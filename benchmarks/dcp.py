"""Cosmos-4B shapes as DCP: exporting and comparing, against torch's own way. And planning many keys."""

import argparse
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.measuring import (
    MIB,
    SHARDFLOW,
    Run,
    measure,
    median,
    print_machine,
    print_table,
    spread,
    verdict,
    warm,
)

TORCH = [sys.executable, "-m", "benchmarks.dcp_baselines"]


def race(
    title: str, contenders: dict[str, list[object]], inputs: list[Path], target: float | None, repeats: int
) -> None:
    """The first contender is the baseline. Whatever they write into `out`, beside the inputs, is removed."""
    runs: dict[str, list[Run]] = defaultdict(list)
    out = inputs[0].parent / "out"
    for _ in range(repeats):
        for name, command in contenders.items():
            out.mkdir()
            for folder in inputs:
                for file in folder.glob("*.distcp"):
                    warm(file)
            runs[name].append(measure(command, codes=(0, 1)))
            shutil.rmtree(out)
    baseline, ours = map(median, runs.values())
    goal = "" if target is None else f"at most {target}: {verdict(ours <= target * baseline)}"
    rows = [
        [name, spread(each), f"{median(each) / baseline:.2f}", max(run.peak for run in each) // MIB]
        for name, each in runs.items()
    ]
    print_table([title, "Seconds", "Ratio", "Peak MiB", "Target"], [[*rows[0], ""], [*rows[1], goal]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--folder", help="where to work; needs four times the model's size (default: temporary)"
    )
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        a, b, out = (Path(name) / part for part in ("a", "b", "out"))
        measure([*TORCH, "save", a, arguments.layers, 1])
        export: dict[str, list[object]] = {
            "`dcp_to_torch_save`, sync": [*TORCH, "export", a, out / "model.pt"],
            "shardflow, verified": [*SHARDFLOW, "convert", a, out, "--format=torch", "--device=cpu"],
        }
        race("To one .pt", export, [a], 0.65, arguments.repeats)
        comparison: dict[str, list[object]] = {
            "Load both, `torch.equal`": [*TORCH, "compare", a, b],
            "shardflow": [*SHARDFLOW, "compare", a, b, "--device=cpu"],
        }
        for title, scale, target in (("Two equal folders", 1, 0.25), ("Every value differs", 1.5, None)):
            measure([*TORCH, "save", b, arguments.layers, scale])
            race(title, comparison, [a, b], target, arguments.repeats)
            shutil.rmtree(b)
        plans: dict[str, list[object]] = {}
        for keys in (10_000, 100_000):
            measure([*TORCH, "keys", file := Path(name) / f"{keys}.pt", keys])
            plans[f"{keys:,} keys"] = [*SHARDFLOW, "convert", file, out, "--tp=2", "--split=*:0", "--dry-run"]
        race("A dry run", plans, [b], None, arguments.repeats)


if __name__ == "__main__":
    main()
