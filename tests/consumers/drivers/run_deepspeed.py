"""Trains a tiny Llama with DeepSpeed on CPU ranks, and saves it.

    python run_deepspeed.py REQUEST.json

The request is `{"ranks": 2, "jobs": [{"out": FOLDER, "settings": JSON}, ...]}`. The settings are a `Run`.
Beside each folder, FOLDER.pt gets the weights and moments as DeepSpeed's live API gives them, and the
weights after one more step. A run with `resume` loads that Universal Checkpoint, and takes only that step.
"""

import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

import ranks
import torch

os.environ.update(ranks.ENVIRONMENT, DS_ACCELERATOR="cpu")

import deepspeed
from deepspeed.checkpoint import ds_to_universal
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from transformers import LlamaForCausalLM, Qwen3MoeForCausalLM

# Its shared-memory collectives would have to be compiled. Without them it uses gloo.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None

BATCH, STEPS = 6, 2
# No size divides by 2 or by 3 ranks, so that everything is padded.
SIZES = {"vocab_size": 13, "hidden_size": 7, "intermediate_size": 11, "num_hidden_layers": 1, "head_dim": 4}
SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1}
EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 5,
    "experts_implementation": "eager",
}


@dataclass
class Run:
    stage: int
    tied: bool = False
    frozen: bool = False
    universal: bool = False
    experts: bool = False
    resume: str = ""
    zero: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)


def build(run):
    torch.manual_seed(bool(run.resume))  # a model that resumes must get nothing from its initial values
    kind = Qwen3MoeForCausalLM if run.experts else LlamaForCausalLM
    settings = SIZES | (EXPERTS if run.experts else {}) | {"architectures": [kind.__name__]}
    model = kind(kind.config_class(**settings, tie_word_embeddings=run.tied))
    if run.frozen:
        model.model.layers[0].mlp.up_proj.requires_grad_(False)
        model.model.register_buffer("marker", torch.arange(3))
    return model


def start(run, model, world):
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [
        {"params": [each for each in trained if (each.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    zero = {"stage": run.stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1200}
    if run.stage == 3:
        zero |= {"sub_group_size": 100, "stage3_param_persistence_threshold": 10}
    config = {"train_batch_size": BATCH, "train_micro_batch_size_per_gpu": BATCH // world}
    config |= {"zero_optimization": zero | run.zero} | run.config
    config |= {"checkpoint": {"load_universal": bool(run.resume)}, "gradient_clipping": 0}
    return deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(groups, lr=1e-3, eps=1e-6), config=config
    )[0]


def train(engine, step, rank, world):
    generator = torch.Generator().manual_seed(step)
    tokens = torch.randint(SIZES["vocab_size"], (BATCH, 8), generator=generator).chunk(world)[rank]
    engine.backward(engine(input_ids=tokens, labels=tokens, use_cache=False).loss)
    # It links the live API to the moments only once, before all groups have any.
    engine.optimizer._hp_optimizer_states_linked = False
    engine.step()


def held(model):
    weights, state = {name: each for name, each in model.named_buffers() if "marker" in name}, {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        with deepspeed.zero.GatheredParameters([parameter]):
            weights[name] = parameter.detach().clone()
        if parameter.requires_grad and parameter.dtype != torch.float32:
            weights[name] = safe_get_full_fp32_param(parameter).detach().clone()
    for name, parameter in model.named_parameters():
        for moment in ("exp_avg", "exp_avg_sq") if parameter.requires_grad else ():
            state[f"state.{name}.{moment}"] = (
                safe_get_full_optimizer_state(parameter, moment).detach().clone()
            )
    return {"model": weights, "optimizer": state}


def work(rank, world, init_method, jobs):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_SIZE=str(world))
    torch.distributed.init_process_group("gloo", init_method=init_method, rank=rank, world_size=world)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    for out, run in jobs:
        engine = start(run, model := build(run), world)
        if run.resume:
            engine.load_checkpoint(run.resume)
        else:
            for step in range(STEPS):
                train(engine, step, rank, world)
            engine.save_checkpoint(out)
        tensors = held(model)
        train(engine, engine.global_steps, rank, world)
        tensors["next"] = held(model)["model"]
        if rank == 0:
            torch.save(tensors, f"{out}.pt")
            model.config.save_pretrained(out)
        engine.destroy()
    torch.distributed.destroy_process_group()


def main():
    request = json.loads(Path(sys.argv[1]).read_text())
    jobs = [(Path(job["out"]), Run(**json.loads(job["settings"]))) for job in request["jobs"]]
    ranks.spawn(work, request["ranks"], jobs, start_method="fork")
    for out in (out for out, run in jobs if run.universal):
        step = out / f"global_step{STEPS}"
        sys.argv[1:] = [
            "--input_folder",
            str(step),
            "--output_folder",
            f"{step}_universal",
            "--inject_missing_state",
        ]
        ds_to_universal.main(ds_to_universal.parse_arguments())


if __name__ == "__main__":
    main()
