"""Cosmos-4B shapes as DCP: exporting and comparing, against torch's own way."""

import shutil
import sys
from pathlib import Path

from benchmarks.measuring import SHARDFLOW, benchmark, convert, interleave, measure, on_disk, print_race

TORCH = [sys.executable, "-m", "benchmarks.dcp_baselines"]


def main() -> None:
    with benchmark(__doc__, layers=16) as (folder, arguments):
        a, b, out = (folder / part for part in ("a", "b", "out"))

        def race(
            title: str, commands: dict[str, list[object]], inputs: list[Path], most: float | None
        ) -> None:
            contenders = {name: on_disk(each, inputs, out, codes=(0, 1)) for name, each in commands.items()}
            print_race(title, interleave(contenders, arguments.repeats), most)

        measure([*TORCH, "save", a, arguments.layers, 1])
        export: dict[str, list[object]] = {
            "`dcp_to_torch_save`, sync": [*TORCH, "export", a, out / "model.pt"],
            "shardflow, verified": convert(a, out, "--format=torch"),
        }
        race("To one .pt", export, [a], 0.65)
        comparison: dict[str, list[object]] = {
            "Load both, `torch.equal`": [*TORCH, "compare", a, b],
            "shardflow": [*SHARDFLOW, "compare", a, b, "--device=cpu"],
        }
        for title, scale, most in (("Two equal folders", 1, 0.25), ("Every value differs", 1.5, None)):
            measure([*TORCH, "save", b, arguments.layers, scale])
            race(title, comparison, [a, b], most)
            shutil.rmtree(b)


if __name__ == "__main__":
    main()
