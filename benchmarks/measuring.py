"""Timing whole processes. This one imports no torch: a child's peak memory starts from its parent's."""

import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20
SHARDFLOW = [sys.executable, "-m", "shardflow.cli"]


@dataclass(frozen=True)
class Run:
    seconds: float
    peak: int
    """Resident bytes."""
    said: str


def measure(command: Sequence[object], codes: Sequence[int] = (0,)) -> Run:
    start = time.monotonic()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert process.stdout is not None
    said = process.stdout.read().decode()
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in codes or "Traceback" in said:
        raise SystemExit(f"{command} failed:\n{said}")
    return Run(time.monotonic() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), said)


def make_source(path: Path, layers: int) -> Path:
    measure([sys.executable, "-m", "benchmarks.synthetic", path, layers])
    return path


def warm(path: Path) -> None:
    """Every contender starts with the source in the page cache and nothing waiting to be written."""
    os.sync()
    buffer = bytearray(8 * MIB)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def median(runs: Sequence[Run]) -> float:
    return statistics.median(run.seconds for run in runs)


def spread(runs: Sequence[Run]) -> str:
    times = [run.seconds for run in runs]
    return f"{median(runs):.1f} ({min(times):.1f} to {max(times):.1f})"


def print_machine() -> None:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") >> 30
    print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, {memory} GiB", flush=True)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"
