"""Save and load `sharded_state` files with vLLM's own models and loaders, on a CPU.

    python run_vllm.py REQUEST.json

The request is `{"tp": 2, "pp": 1, "tokens": [...], "jobs": [...]}`. Its jobs run in order:

    {"do": "save", "model": HF_FOLDER, "out": FOLDER}   vLLM's own shards, with config.json beside them
    {"do": "logits", "model": FOLDER, "out": FILE}      float32 [len(tokens), vocabulary], from the shards

With `"ep"` equal to `"tp"`, the ranks hold whole experts. For a model with a tower, a `logits` job may name
an `"image"`, a file of the processor's outputs; it then reads the request's `"tokens_with_image"`.

Shards are saved in the checkpoint's dtype, and logits are computed in float32 whatever that is.
Only kernels are replaced. Building the model, splitting it, naming and reading the files are vLLM's.
"""

# ruff: noqa: E402

import json
import logging
import os
import shutil
import sys
from pathlib import Path

import ranks
import torch

# vLLM chooses its platform as it is imported.
os.environ.update(ranks.ENVIRONMENT, VLLM_TARGET_DEVICE="cpu", VLLM_HOST_IP="127.0.0.1")

# transformers imports torchvision, and vLLM's towers need that. Its operators do not load beside a CPU build
# of torch, and none is called, but its Python needs their names.
for operator in ("nms", "qnms"):
    torch.library.define(
        f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor"
    )

import vllm_kernels
from vllm import distributed
from vllm.config import (
    AttentionConfig,
    CompilationConfig,
    LoadConfig,
    ModelConfig,
    ParallelConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model, sharded_state_loader
from vllm.model_executor.models import registry
from vllm.sequence import IntermediateTensors


def main():
    request = json.loads(Path(sys.argv[1]).read_text())
    prepare()
    ranks.spawn(work, request["tp"] * request["pp"], request, start_method="fork")


def prepare():
    vllm_kernels.replace()
    # Each rank would otherwise import vLLM again, in a new process, to inspect each model class.
    registry._run_in_subprocess = lambda inspect: inspect()
    sharded_state_loader.logger.addFilter(refuse_mismatched_shape)


def work(rank, world, init_method, request):
    ep = request.get("ep", 1)
    assert ep in (1, request["tp"]), "vLLM spreads the experts over all of a stage's ranks, or over none"
    parallel = ParallelConfig(
        tensor_parallel_size=request["tp"],
        pipeline_parallel_size=request["pp"],
        enable_expert_parallel=ep > 1,
        distributed_executor_backend="mp",
    )
    with set_current_vllm_config(VllmConfig(parallel_config=parallel)):
        distributed.init_distributed_environment(world, rank, init_method, rank, backend="gloo")
        distributed.initialize_model_parallel(request["tp"], request["pp"])
    for job in request["jobs"]:
        run_job(job, request, parallel)
        torch.distributed.barrier()
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


def run_job(job, request, parallel):
    config = configure(job, parallel)
    with set_current_vllm_config(config), torch.no_grad():
        model = get_model(vllm_config=config)
        if job["do"] == "save":
            save(model, Path(job["model"]), Path(job["out"]))
        else:
            tokens = torch.tensor(request["tokens_with_image" if "image" in job else "tokens"])
            write_logits(model, config, tokens, job.get("image"), job["out"])


def configure(job, parallel):
    # Left to itself, vLLM may narrow a float32 checkpoint to 16 bits.
    stored = json.loads(Path(job["model"], "config.json").read_text())
    dtype = "float32" if job["do"] == "logits" else stored.get("dtype") or stored["torch_dtype"]
    # An image's pixels come normalized already.
    model = ModelConfig(
        job["model"], dtype=dtype, enforce_eager=True, skip_tokenizer_init=True, mm_device_do_normalize=False
    )
    return VllmConfig(
        model_config=model,
        # On a CPU with AMX, vLLM would choose a backend for latent attention that repacks the weights.
        attention_config=AttentionConfig(backend="CPU_MLA" if model.use_mla else None),
        load_config=LoadConfig(load_format={"save": "auto", "logits": "sharded_state"}[job["do"]]),
        parallel_config=parallel,
        compilation_config=CompilationConfig(custom_ops=["none"]),
    )


def save(model, source, out):
    out.mkdir(parents=True, exist_ok=True)
    sharded_state_loader.ShardedStateLoader.save_model(model, str(out))
    if torch.distributed.get_rank() == 0:
        shutil.copy(source / "config.json", out)


def write_logits(model, config, tokens, image, out):
    stages = distributed.get_pp_group()
    positions = torch.arange(len(tokens))
    if config.model_config.uses_mrope:
        positions = positions.repeat(3, 1)
    with set_forward_context(None, config, num_tokens=len(tokens)):
        if not stages.is_first_rank:
            received = IntermediateTensors(stages.recv_object(stages.rank_in_group - 1))
            hidden = model(None, positions, received)
        elif image:
            hidden = model(None, positions, None, inputs_embeds=embed(model, tokens, torch.load(image)))
        else:
            hidden = model(tokens, positions, None)
    if not stages.is_last_rank:
        stages.send_object(hidden.tensors, stages.rank_in_group + 1)
        return
    logits = model.compute_logits(hidden)
    if distributed.get_tensor_model_parallel_rank() == 0:
        torch.save(logits.float().clone(), out)


def embed(model, tokens, image):
    """The tokens' embeddings, with the tower's output in the image's places."""
    if model.config.model_type == "gemma3":
        # vLLM's processor adds this count of an image's crops.
        image |= {"num_patches": torch.tensor([1])}
    is_image = tokens == model.config.image_token_id
    return model.embed_input_ids(tokens, model.embed_multimodal(**image), is_multimodal=is_image)


def refuse_mismatched_shape(record):
    """The loader copies a tensor that is too small into a corner of its parameter, and only warns."""
    if record.levelno >= logging.WARNING and "shape" in record.getMessage():
        raise ValueError(record.getMessage())
    return True


if __name__ == "__main__":
    main()
