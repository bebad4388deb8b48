"""Dry runs at the real shapes of DeepSeek-V3, whose weights are holes in a sparse file."""

import functools
import json
import sys
from pathlib import Path

from benchmarks.measuring import (
    benchmark,
    convert,
    interleave,
    measure,
    median,
    peak,
    print_table,
    spread,
    verdict,
)

_AS_RELEASED = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
_LAYERS = 61
_TARGETS = {
    "vllm, TP 8 with EP": ["--layout=vllm", "--tp=8", "--ep=8"],
    "vllm, TP 8": ["--layout=vllm", "--tp=8"],
    "transformers, TP 8 with EP": ["--layout=transformers", "--tp=8", "--ep=8"],
    "megatron, PP 8 and EP 8": ["--layout=megatron", "--pp=8", "--ep=8"],
}


def save_deepseek(folder: Path) -> Path:
    """One more layer than the config counts stands for the one that predicts further tokens."""
    fields = json.dumps(_AS_RELEASED | {"num_hidden_layers": _LAYERS + 1})
    measure(
        [sys.executable, "-m", "benchmarks.hollow", folder, "deepseek_v3", "DeepseekV3ForCausalLM", fields]
    )
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": _LAYERS}))
    return folder


def main() -> None:
    with benchmark(__doc__, layers=_LAYERS) as (folder, arguments):
        source = save_deepseek(folder / "deepseek")
        # A dry run checks the room on a disk, and this machine's has none for 1.3 TB.
        commands = {
            name: convert(source, "memory://out", *flags, "--dry-run") for name, flags in _TARGETS.items()
        }
        runs = interleave(
            {name: functools.partial(measure, each) for name, each in commands.items()}, arguments.repeats
        )
        rows = [
            [name, spread(each), peak(each), verdict(median(each) < 60 and peak(each) <= 1536)]
            for name, each in runs.items()
        ]
        print_table(["To", "Seconds: median (range)", "Peak MiB", "Under a minute and 1.5 GiB"], rows)


if __name__ == "__main__":
    main()
