"""The master weights of a ZeRO-3 checkpoint as safetensors, against DeepSpeed's zero_to_fp32.py."""

import sys

from benchmarks.measuring import benchmark, convert, interleave, measure, on_disk, print_race

_THEIRS = 'DS_ACCELERATOR=cpu "$1" -m deepspeed.utils.zero_to_fp32 "$2" "$3" --safe_serialization && sync'


def main() -> None:
    with benchmark(__doc__, layers=3, ranks=8, python=".consumers/deepspeed/bin/python") as (
        folder,
        arguments,
    ):
        run, out = folder / "run", folder / "out"
        measure([sys.executable, "-m", "benchmarks.zero_source", run, arguments.layers, arguments.ranks])
        commands: dict[str, list[object]] = {
            "zero_to_fp32.py": ["sh", "-c", _THEIRS, "sh", arguments.python, run, out],
            "shardflow, verified": convert(run, out),
        }
        contenders = {name: on_disk(command, [run], out) for name, command in commands.items()}
        print_race(f"From {arguments.ranks} ranks", interleave(contenders, arguments.repeats), 0.5)


if __name__ == "__main__":
    main()
