"""Run one function on every rank of a process group that lives on this machine's CPU."""

import gc
import os
import tempfile
from pathlib import Path

import torch
import torch.multiprocessing

# The consumers read these as they are imported, so they are set before any rank starts.
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "WANDB_MODE": "disabled",
}


def spawn(work, world, *args, start_method="spawn"):
    """Call `work(rank, world, init_method, *args)` in `world` processes; if one fails, end all and raise.

    `work` joins the group itself, since each consumer has its own way to. With the start method "fork" the
    ranks inherit the caller's imports, which is safe as long as the caller has computed nothing with torch.
    """
    os.environ.update(ENVIRONMENT)
    with tempfile.TemporaryDirectory() as folder:
        init_method = (Path(folder) / "rendezvous").as_uri()
        torch.multiprocessing.start_processes(
            _run, (work, world, init_method, args), nprocs=world, start_method=start_method
        )


def _run(rank, work, world, init_method, args):
    torch.set_num_threads(1)
    # The loaders collect garbage after each model, and would walk through all that was imported.
    gc.freeze()
    work(rank, world, init_method, *args)
