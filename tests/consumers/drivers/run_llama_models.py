"""Load and save consolidated.NN.pth files with Meta's own Llama 3 model, on a CPU.

Usage: run_llama_models.py JOBS.json, where the file holds {"tp": 2, "tokens": [5, 17], "jobs": [...]} and a
job is one of

    {"do": "logits", "model": FOLDER, "out": FILE}   from the folder's ranks
    {"do": "save", "model": FOLDER, "out": FILE}     from random weights, which become the folder's ranks

FOLDER holds params.json. The steps are those of `Llama3.build`, which itself insists on the vocabulary of
Llama 3's tokenizer. Nothing is replaced.
"""

import json
import sys
import zlib
from pathlib import Path

import ranks
import torch
import torch.distributed as dist
from fairscale.nn.model_parallel.initialize import initialize_model_parallel
from llama_models.checkpoint import maybe_reshard_state_dict
from llama_models.llama3.args import ModelArgs
from llama_models.llama3.model import Transformer


def load(model, folder):
    state = maybe_reshard_state_dict(sorted(folder.glob("*.pth")), n_kv_heads=model.params.n_kv_heads)
    # That call makes bfloat16 the default.
    torch.set_default_dtype(torch.float32)
    model.load_state_dict(state, strict=True)


def save_random(model, folder):
    """The norms are alike on all ranks. Every other tensor is split, so it differs."""
    rank = dist.get_rank()
    for name, parameter in model.named_parameters():
        is_norm = "norm" in name
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) + (0 if is_norm else rank))
        parameter.copy_(0.1 * torch.randn(parameter.shape, generator=generator) + is_norm)
    torch.save(model.state_dict(), folder / f"consolidated.{rank:02}.pth")


@torch.no_grad()
def work(rank, world, init_method, run):
    dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=world)
    initialize_model_parallel(world)
    for job in run["jobs"]:
        folder = Path(job["model"])
        params = json.loads((folder / "params.json").read_text())
        model = Transformer(ModelArgs(max_seq_len=len(run["tokens"]), max_batch_size=1, **params))
        {"logits": load, "save": save_random}[job["do"]](model, folder)
        logits = model(torch.tensor([run["tokens"]]), start_pos=0)
        if rank == 0:
            torch.save(logits[0].clone(), job["out"])
    dist.destroy_process_group()


if __name__ == "__main__":
    run = json.loads(Path(sys.argv[1]).read_text())
    ranks.spawn(work, run["tp"], run, start_method="fork")
