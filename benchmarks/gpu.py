"""CUDA beside the CPU path, on splits and formulas of 8 GB, and the bandwidth between host and device."""

import json
import sys
import time
from pathlib import Path

from benchmarks.formulas import make_jobs
from benchmarks.measuring import (
    MIB,
    benchmark,
    convert,
    interleave,
    make_source,
    measure,
    on_disk,
    print_race,
    print_table,
)

JOBS = {
    "A plain split": ["--tp=4"],
    "Permuting and casting": ["--tp=4", "--layout=cosmos-te", "--layout-option=rope=v1", "--dtype=float32"],
}


def bandwidth(device: str) -> dict[str, float]:
    """In GB/s, from and to pinned memory."""
    import torch

    is_gpu = device.startswith("cuda")
    host = torch.zeros(256 * MIB, dtype=torch.uint8, pin_memory=is_gpu)
    there, speeds = host.to(device, copy=True), {}
    for name, (target, source) in {"Host to device": (there, host), "Device to host": (host, there)}.items():
        start = time.perf_counter()
        for _ in range(8):
            target.copy_(source)
        if is_gpu:
            torch.cuda.synchronize(device)
        speeds[name] = 8 * len(host) / (time.perf_counter() - start) / 1e9
    return speeds


def formulas(folder: Path, layers: int, device: str, repeats: int) -> None:
    """Storage should be the only limit: the baseline reads as much, and writes at least as much."""
    out, jobs = folder / "out", make_jobs(folder, layers)
    model = jobs["merge"].inputs[0]
    for job in jobs.values():
        only_moving = [
            "sh",
            "-c",
            'cp -r "$1" "$2" && sync && shift 3 && for f; do cat "$f"/* >/dev/null; done',
        ]
        commands = {
            "`cp` and `sync`": [*only_moving, "sh", model, out, *job.inputs],
            "The CPU path": convert(job.inputs[0], out, *job.options),
            f"--device {device}": convert(job.inputs[0], out, *job.options, device=device),
        }
        contenders = {name: on_disk(command, [model, *job.inputs], out) for name, command in commands.items()}
        print_race(job.title, interleave(contenders, repeats), 1.1)


def main() -> None:
    with benchmark(__doc__, layers=16, device="cuda") as (folder, arguments):
        probe = "import json, sys, benchmarks.gpu as gpu; print(json.dumps(gpu.bandwidth(sys.argv[1])))"
        speeds = json.loads(measure([sys.executable, "-c", probe, arguments.device]).said.splitlines()[-1])
        print_table([arguments.device, "GB/s"], [[name, f"{speed:.1f}"] for name, speed in speeds.items()])
        source, out = make_source(folder / "model.pt", arguments.layers), folder / "out"
        for title, options in JOBS.items():
            contenders = {
                name: on_disk(convert(source, out, *options, device=device), [source], out)
                for name, device in (
                    ("The CPU path", "cpu"),
                    (f"--device {arguments.device}", arguments.device),
                )
            }
            print_race(title, interleave(contenders, arguments.repeats), 1.0)
        source.unlink()
        formulas(folder, arguments.layers, arguments.device, arguments.repeats)


if __name__ == "__main__":
    main()
