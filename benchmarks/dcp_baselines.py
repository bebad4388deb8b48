"""What torch itself offers for DCP folders, and the saving of the benchmark's own.

Usage: python -m benchmarks.dcp_baselines save FOLDER LAYERS SCALE | export FOLDER OUT.pt
                                          | compare A B | keys OUT.pt N
"""

import os
import sys
from typing import Any

import torch
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from benchmarks import synthetic


def save(folder: str, layers: str, scale: str) -> None:
    state = synthetic.state_dict(synthetic.COSMOS_4B | {"n_layers": int(layers)})
    state_dict_saver.save(
        {key: tensor.mul_(float(scale)) for key, tensor in state.items()}, checkpoint_id=folder
    )


def export(folder: str, file: str) -> None:
    dcp_to_torch_save(folder, file)
    os.sync()


def compare(*folders: str) -> None:
    a, b = (state_dict_loader._load_state_dict_from_keys(checkpoint_id=folder) for folder in folders)
    print(sum(not torch.equal(a[key], b[key]) for key in a), "differ")


def keys(file: str, number: str) -> None:
    torch.save({f"layers.{n}.weight": torch.ones(4, 4) for n in range(int(number))}, file)


if __name__ == "__main__":
    commands: dict[str, Any] = {"save": save, "export": export, "compare": compare, "keys": keys}
    commands[sys.argv[1]](*sys.argv[2:])
