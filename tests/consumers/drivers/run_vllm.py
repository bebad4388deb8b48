"""Save and load `sharded_state` files with vLLM's own models and loaders, on a CPU.

    python run_vllm.py REQUEST.json

The request is `{"tp": 2, "pp": 1, "tokens": [...], "jobs": [...]}`. Its jobs run in order:

    {"do": "save", "model": HF_FOLDER, "out": FOLDER}   vLLM's own shards, with config.json beside them
    {"do": "logits", "model": FOLDER, "out": FILE}      float32 [len(tokens), vocabulary], from the shards

Shards are saved in the checkpoint's dtype, and logits are computed in float32 whatever that is.
Only kernels are replaced. Building the model, splitting it, naming and reading the files are vLLM's.
"""

import json
import logging
import os
import shutil
import sys
from pathlib import Path

import ranks
import torch
import torch.nn.functional as F

# vLLM chooses its platform as it is imported.
os.environ.update(ranks.ENVIRONMENT, VLLM_TARGET_DEVICE="cpu", VLLM_HOST_IP="127.0.0.1")

from vllm import distributed
from vllm.config import (
    CompilationConfig,
    LoadConfig,
    ModelConfig,
    ParallelConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as moe
from vllm.model_executor.model_loader import get_model, sharded_state_loader
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.sequence import IntermediateTensors


def main():
    request = json.loads(Path(sys.argv[1]).read_text())
    replace_kernels()
    # Each rank would otherwise import vLLM again, in a new process, to inspect each model class.
    registry._run_in_subprocess = lambda inspect: inspect()
    sharded_state_loader.logger.addFilter(refuse_mismatched_shape)
    ranks.spawn(work, request["tp"] * request["pp"], request, start_method="fork")


def work(rank, world, init_method, request):
    parallel = ParallelConfig(
        tensor_parallel_size=request["tp"],
        pipeline_parallel_size=request["pp"],
        distributed_executor_backend="mp",
    )
    with set_current_vllm_config(VllmConfig(parallel_config=parallel)):
        distributed.init_distributed_environment(world, rank, init_method, rank, backend="gloo")
        distributed.initialize_model_parallel(request["tp"], request["pp"])
    for job in request["jobs"]:
        config = configure(job, parallel)
        with set_current_vllm_config(config), torch.no_grad():
            model = get_model(vllm_config=config)
            if job["do"] == "save":
                save(model, Path(job["model"]), Path(job["out"]))
            else:
                write_logits(model, config, torch.tensor(request["tokens"]), job["out"])
        torch.distributed.barrier()
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


def configure(job, parallel):
    # Left to itself, vLLM may narrow a float32 checkpoint to 16 bits.
    stored = json.loads(Path(job["model"], "config.json").read_text())
    dtype = "float32" if job["do"] == "logits" else stored.get("dtype") or stored["torch_dtype"]
    return VllmConfig(
        model_config=ModelConfig(job["model"], dtype=dtype, enforce_eager=True, skip_tokenizer_init=True),
        load_config=LoadConfig(load_format={"save": "auto", "logits": "sharded_state"}[job["do"]]),
        parallel_config=parallel,
        compilation_config=CompilationConfig(custom_ops=["none"]),
    )


def save(model, source, out):
    out.mkdir(parents=True, exist_ok=True)
    sharded_state_loader.ShardedStateLoader.save_model(model, str(out))
    if torch.distributed.get_rank() == 0:
        shutil.copy(source / "config.json", out)


def write_logits(model, config, tokens, out):
    stages = distributed.get_pp_group()
    received = None
    if not stages.is_first_rank:
        received = IntermediateTensors(stages.recv_object(stages.rank_in_group - 1))
    with set_forward_context(None, config, num_tokens=len(tokens)):
        hidden = model(tokens if stages.is_first_rank else None, torch.arange(len(tokens)), received)
    if not stages.is_last_rank:
        stages.send_object(hidden.tensors, stages.rank_in_group + 1)
        return
    logits = model.compute_logits(hidden)
    if distributed.get_tensor_model_parallel_rank() == 0:
        torch.save(logits.float().clone(), out)


def refuse_mismatched_shape(record):
    """The loader copies a tensor that is too small into a corner of its parameter, and only warns."""
    if record.levelno >= logging.WARNING and "shape" in record.getMessage():
        raise ValueError(record.getMessage())
    return True


def replace_kernels():
    # This check of the engine's settings demands Triton.
    CpuPlatform.check_and_update_config = do_nothing
    # The loader calls this, and it raises where there is no accelerator.
    torch.accelerator.empty_cache = do_nothing
    # vLLM's attention needs compiled kernels and the engine's KV cache.
    Attention.forward = attend
    # The CPU's expert kernels are not in the wheel, and they would repack the weights. Triton's, for GPUs,
    # take the weights as loaded, so the model is built for those and the arithmetic is done in torch.
    moe.select_unquantized_moe_backend = lambda moe_config: (moe.UnquantizedMoeBackend.TRITON, None)
    moe.UnquantizedFusedMoEMethod._setup_kernel = do_nothing
    moe.UnquantizedFusedMoEMethod.is_monolithic = False
    moe.UnquantizedFusedMoEMethod.apply = apply_experts


def do_nothing(*args, **kwargs):
    pass


def attend(layer, query, key, value):
    """Causal attention over one sequence that is shorter than any sliding window."""
    q, k, v = (x.reshape(len(x), -1, layer.head_size).transpose(0, 1) for x in (query, key, value))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=layer.impl.scale, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1)


def apply_experts(method, layer, x, topk_weights, topk_ids, **_):
    gate, up = torch.einsum("th,tkih->tki", x, layer.w13_weight[topk_ids]).chunk(2, dim=-1)
    return torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, layer.w2_weight[topk_ids], topk_weights)


if __name__ == "__main__":
    main()
