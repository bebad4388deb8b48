"""Merging a LoRA, dequantising, quantising and averaging 8 GB, each against the usual tool."""

import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measuring import benchmark, convert, interleave, measure, on_disk, print_race

OURS = "shardflow, verified"


@dataclass(frozen=True)
class Job:
    title: str
    inputs: list[Path]
    """The source first."""
    options: list[str]
    rival: str
    environment: str = ""
    """The rival's, if it needs one of its own."""


def make_jobs(folder: Path, layers: int) -> dict[str, Job]:
    make = [sys.executable, "-m", "benchmarks.formula_inputs"]
    model, other, adapter, fp8 = (folder / name for name in ("model", "other", "adapter", "fp8"))
    measure([*make, "model", model, layers, 0])
    measure([*make, "model", other, layers, 1])
    measure([*make, "adapter", adapter, layers])
    # At this size, no file ends between a matrix and its scales.
    measure(convert(model, fp8, "--quantize=fp8-block", "--max-file-size=2GB"))
    return {
        "merge": Job("A LoRA of rank 16", [model, adapter], [f"--adapter={adapter}"], "peft"),
        "dequantise": Job("From block FP8", [fp8], ["--dequantize"], "A script, file by file"),
        "quantise": Job("To block FP8", [model], ["--quantize=fp8-block"], "llm-compressor", "llmcompressor"),
        "average": Job(
            "The mean of two", [model, other], [f"--average-with={other}"], "mergekit", "mergekit"
        ),
    }


def main() -> None:
    with benchmark(__doc__, layers=16, rivals=".rivals", only="") as (folder, arguments):
        out = folder / "out"
        for name, job in make_jobs(folder, arguments.layers).items():
            if arguments.only not in ("", name):
                continue
            python = (
                Path(arguments.rivals, job.environment, "bin/python") if job.environment else sys.executable
            )
            theirs: list[object] = [python, "-m", "benchmarks.formula_baselines", name, out, *job.inputs]
            commands = {job.rival: theirs, OURS: convert(job.inputs[0], out, *job.options)}
            contenders = {who: on_disk(command, job.inputs, out) for who, command in commands.items()}
            print_race(job.title, interleave(contenders, arguments.repeats), 1.0)


if __name__ == "__main__":
    main()
