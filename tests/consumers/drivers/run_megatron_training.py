"""Train megatron-core's GPT model on a CPU, with its own optimizers and scheduler, and save the run.

Usage: run_megatron_training.py JOBS.json, with a mesh as for run_megatron.py. Each job is

    {"config": CONFIG_JSON, "model": FOLDER, "batches": FILE, "until": STEP, "out": FOLDER}

A "model" that is a `release` starts at step 0. Any other is resumed, in the order of Megatron-LM's
`load_checkpoint`. "sharding" is the distributed optimizer's type of checkpoint, or "none" for the plain
optimizer. "dtype" is the model's. The loss leaves out the vocabulary's padding, as transformers' would.
"""

import argparse
import json
import multiprocessing
import sys
from pathlib import Path

import ranks
import run_megatron as gpt
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import DistributedOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron_arguments import training_arguments, world_size

RATE, DECAY, EPSILON, LAST_STEP = 1e-3, 0.1, 1e-4, 10


def pretend_to_be_on_a_gpu():
    """The optimizers put their flags on "cuda", and tell a parameter's dtype by the name of its CUDA type."""

    def on_the_cpu(make):
        return lambda *args, device=None, **options: make(*args, **options)

    torch.tensor, torch.zeros, kind = on_the_cpu(torch.tensor), on_the_cpu(torch.zeros), torch.Tensor.type
    torch.Tensor.type = lambda tensor, *args: (
        kind(tensor, *args) if args else kind(tensor).replace("torch.", "torch.cuda.")
    )


def let_torchs_adam_load():
    """It has a step for each parameter. The load has set that by then, and would look for it once more."""
    assign = DistributedOptimizer._set_main_param_and_optimizer_states

    def with_step(optimizer, parameter, tensors):
        return assign(
            optimizer, parameter, optimizer._get_main_param_and_optimizer_states(parameter) | tensors
        )

    DistributedOptimizer._set_main_param_and_optimizer_states = with_step


class Run:
    def __init__(self, job, mesh):
        self.batches, self.iteration = torch.load(job["batches"]), 0
        self.args = args = training_arguments(job["config"], mesh)
        args.params_dtype = getattr(torch, job.get("dtype", "float32"))
        args.bf16 = args.params_dtype == torch.bfloat16
        self.sharding = job.get("sharding", "fully_reshardable")
        is_distributed = self.sharding != "none"
        (model,) = gpt.build(args)
        self.model = model.to(args.params_dtype)
        wrapping = DistributedDataParallelConfig(
            use_distributed_optimizer=is_distributed, grad_reduce_in_fp32=True
        )
        self.wrapped = DistributedDataParallel(model.config, wrapping, model)
        settings = OptimizerConfig(
            lr=RATE,
            min_lr=0.0,
            weight_decay=DECAY,
            adam_eps=EPSILON,
            clip_grad=0.0,
            bf16=args.bf16,
            params_dtype=args.params_dtype,
            use_distributed_optimizer=is_distributed,
        )
        self.optimizer = get_megatron_optimizer(settings, [self.wrapped])
        samples = LAST_STEP * len(self.batches[0])
        self.scheduler = OptimizerParamScheduler(
            self.optimizer,
            *(0.0, RATE, 0.0, 0, samples, "linear"),
            *(DECAY, DECAY, samples, "constant"),
            use_checkpoint_opt_param_scheduler=False,
            override_opt_param_scheduler="override" in job,
        )

    def state(self, metadata, is_loading):
        model = self.model.sharded_state_dict(metadata=metadata)
        state = {"model": model}
        return state | {"optimizer": self.optimizer.sharded_state_dict(state, is_loading, metadata=metadata)}

    def load(self, root):
        tracked = (root / gpt.TRACKER).read_text().strip()
        if tracked == "release":
            with torch.no_grad():
                gpt.load([self.model], root)
            self.optimizer.reload_model_params()
            return
        self.make_room_for_state()
        folder = str(gpt.iteration_folder(root, tracked))
        wanted = self.state(dist_checkpointing.load_content_metadata(folder), is_loading=True)
        state, unread, absent = dist_checkpointing.load(wanted, folder, strict="return_all")
        if absent or (unread := {key for key in unread if "_extra_state" not in key}):
            raise ValueError(f"{folder} lacks {sorted(absent)} and has {sorted(unread)} in excess")
        self.model.load_state_dict(state["model"], strict=True)
        self.optimizer.load_state_dict(state["optimizer"])
        self.scheduler.load_state_dict(state["opt_param_scheduler"])
        self.iteration = state["iteration"]

    def make_room_for_state(self):
        """Without Transformer Engine or Apex, the optimizer can only load once it has taken a step."""
        self.wrapped.zero_grad_buffer()
        self.optimizer.step()

    def unshare_steps(self):
        """A load gives all parameters one step tensor, which torch's AdamW would raise once for each."""
        for optimizer in self.optimizer.chained_optimizers:
            for state in optimizer.optimizer.state.values():
                state["step"] = state["step"].clone()

    def step(self):
        batch = self.batches[self.iteration]
        replicas = parallel_state.get_data_parallel_world_size()
        self.wrapped.zero_grad_buffer()
        self.optimizer.zero_grad()
        self.forward_and_backward(batch.chunk(replicas)[parallel_state.get_data_parallel_rank()])
        finalize_model_grads([self.wrapped])
        self.unshare_steps()
        self.optimizer.step()
        self.scheduler.step(increment=len(batch))
        self.iteration += 1

    def forward_and_backward(self, tokens):
        model, (rows, length) = self.model, tokens.shape
        hidden = torch.empty(length, rows, self.args.hidden_size)
        if not model.pre_process:
            dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
            model.set_input_tensor(hidden.requires_grad_())
        future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
        output = self.wrapped(tokens, torch.arange(length).expand(rows, -1), future)
        if model.post_process:
            logits = output[:, :-1, : self.args.vocab_size].float()
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        else:
            following = parallel_state.get_pipeline_model_parallel_next_rank()
            dist.send(output.detach().contiguous(), following)
            dist.recv(gradient := torch.empty(output.shape), following)
            output.backward(gradient)
        if not model.pre_process:
            dist.send(hidden.grad.contiguous(), parallel_state.get_pipeline_model_parallel_prev_rank())

    def save(self, root):
        metadata = dict(gpt.CONTENT_METADATA)
        if self.sharding != "none":
            metadata["distrib_optim_sharding_type"] = self.sharding
        state = self.state(dict(metadata), is_loading=False) | {
            "args": argparse.Namespace(**vars(self.args), consumed_train_samples=self.scheduler.num_steps),
            "checkpoint_version": 3.0,
            "iteration": self.iteration,
            "opt_param_scheduler": self.scheduler.state_dict(),
        }
        (folder := gpt.iteration_folder(root, self.iteration)).mkdir(parents=True, exist_ok=True)
        dist_checkpointing.save(state, str(folder), content_metadata=metadata)
        (root / gpt.TRACKER).write_text(str(self.iteration))


def work(rank, world, init_method, mesh, queues):
    gpt.patch(queues[rank])
    pretend_to_be_on_a_gpu()
    let_torchs_adam_load()
    dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=world)
    parallel_state.initialize_model_parallel(mesh["tp"], mesh["pp"], expert_model_parallel_size=mesh["ep"])
    for job in mesh["jobs"]:
        run = Run(job, mesh)
        run.load(Path(job["model"]))
        while run.iteration < int(job["until"]):
            run.step()
        run.save(Path(job["out"]))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    mesh = gpt.DEFAULTS | json.loads(Path(sys.argv[1]).read_text())
    world = world_size(mesh := mesh | {"etp": mesh["tp"]}) * mesh.get("dp", 1)
    with multiprocessing.get_context("fork").Manager() as manager:
        ranks.spawn(work, world, mesh, [manager.Queue() for _ in range(world)], start_method="fork")
