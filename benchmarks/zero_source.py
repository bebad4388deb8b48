"""A ZeRO-3 checkpoint of a Llama with Cosmos-Predict1-4B's shapes, laid out as DeepSpeed saves one.

Usage: zero_source.py OUT LAYERS RANKS

DeepSpeed itself would need several times its size in memory. Its own script reads this one.
"""

import json
import math
import sys
from pathlib import Path

import torch

from benchmarks.synthetic import COSMOS_4B, llama_config, llama_shapes


def save_checkpoint(run: Path, layers: int, ranks: int) -> None:
    model = COSMOS_4B | {"n_layers": layers}
    shapes = {name: torch.Size(shape) for name, shape in llama_shapes(model).items()}
    (step := run / "global_step1").mkdir(parents=True)
    (run / "latest").write_text(step.name)
    (run / "config.json").write_text(json.dumps(llama_config(model)))
    empty = dict.fromkeys(shapes, torch.empty(0))
    states = {"module": empty, "param_shapes": [shapes], "buffer_names": [], "shared_params": {}}
    for rank in range(ranks):
        masters = torch.rand(sum(-(-math.prod(shape) // ranks) for shape in shapes.values()))
        moments = {"exp_avg": masters.clone(), "exp_avg_sq": masters.clone(), "step": torch.tensor(1.0)}
        optimizer = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [masters]}
        name = f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save(states | {"dp_world_size": ranks}, step / f"{name}_model_states.pt")
        state = optimizer | {"optimizer_state_dict": {"state": {0: moments}}}
        torch.save({"optimizer_state_dict": state}, step / f"{name}_optim_states.pt")


if __name__ == "__main__":
    save_checkpoint(Path(sys.argv[1]), *map(int, sys.argv[2:]))
