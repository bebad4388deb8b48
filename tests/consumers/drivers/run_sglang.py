"""Save and load `sharded_state` files with SGLang's own models and loaders, on a CPU.

    python run_sglang.py REQUEST.json

The request is that of run_vllm.py. Only kernels are replaced. Building the model, splitting it, naming and
reading the files are SGLang's.
"""

# ruff: noqa: E402

import importlib.machinery
import json
import logging
import os
import shutil
import sys
from pathlib import Path

import ranks
import torch
import torch._dynamo  # Imported before Triton is faked, so that torch knows there is none.
import torch.nn.functional as F
import transformers.processing_utils  # noqa: F401  Likewise for torchvision.

# SGLang chooses its platform as it is imported.
os.environ.update(ranks.ENVIRONMENT, SGLANG_USE_CPU_ENGINE="1", SGLANG_HOST_IP="127.0.0.1")
# The engine's message queue is of no use here, and it leaves shared memory behind.
os.environ["SGLANG_USE_MESSAGE_QUEUE_BROADCASTER"] = "0"

from sglang._platform_stubs import _MockModule


class AbsentPackages:
    """Answer for packages that SGLang imports but text models on a CPU never call, with its own stand-in."""

    NAMES = ("triton", "sgl_kernel", "torchvision")

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in self.NAMES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _MockModule(spec.name)

    def exec_module(self, module):
        module.__version__ = "3.0.0"


sys.meta_path.append(AbsentPackages())

from sglang.srt import runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode, PPProxyTensors
from sglang.srt.model_loader import get_model, loader
from sglang.srt.models import llama, mistral, mixtral, qwen2, qwen3, qwen3_moe
from sglang.srt.server_args import ServerArgs


def main():
    request = json.loads(Path(sys.argv[1]).read_text())
    replace_kernels()
    register_models()
    loader.logger.addFilter(refuse_mismatched_shape)
    ranks.spawn(work, request["tp"] * request["pp"], request, start_method="fork")


def work(rank, world, init_method, request):
    arguments = ServerArgs(
        model_path=request["jobs"][0]["model"],
        device="cpu",
        tp_size=request["tp"],
        pp_size=request["pp"],
        attention_backend="torch_native",
    )
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(rank, gpu_id=rank))
    bootstrap._init_parallel_groups(
        backend="gloo", dist_init_method=init_method, server_args=arguments, gpu_id=rank
    )
    for job in request["jobs"]:
        with torch.no_grad():
            model = load(job)
            if job["do"] == "save":
                save(model, Path(job["model"]), Path(job["out"]))
            else:
                write_logits(model, torch.tensor(request["tokens"]), job["out"])
        torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def load(job):
    # Left to itself, SGLang narrows a float32 checkpoint to 16 bits.
    stored = json.loads(Path(job["model"], "config.json").read_text())
    dtype = "float32" if job["do"] == "logits" else stored.get("dtype") or stored["torch_dtype"]
    config = ModelConfig(job["model"], dtype=dtype)
    bootstrap.init_layer_runtime(model_config=config)
    return get_model(
        model_config=config,
        load_config=LoadConfig(load_format={"save": "auto", "logits": "sharded_state"}[job["do"]]),
        device_config=DeviceConfig("cpu"),
    )


def save(model, source, out):
    out.mkdir(parents=True, exist_ok=True)
    loader.ShardedStateLoader.save_model(model, str(out))
    if torch.distributed.get_rank() == 0:
        shutil.copy(source / "config.json", out)


def write_logits(model, tokens, out):
    parallel = runtime_context.get_parallel()
    stages = parallel.pp_group
    received = None
    if not stages.is_first_rank:
        received = PPProxyTensors(stages.recv_object(stages.rank_in_group - 1))
    batch = ForwardBatch(
        forward_mode=ForwardMode.EXTEND,
        batch_size=1,
        input_ids=tokens,
        req_pool_indices=torch.tensor([0]),
        seq_lens=torch.tensor([len(tokens)]),
        seq_lens_sum=len(tokens),
        out_cache_loc=torch.arange(len(tokens)),
    )
    result = model(tokens, torch.arange(len(tokens)), batch, pp_proxy_tensors=received)
    if not stages.is_last_rank:
        stages.send_object(result.tensors, stages.rank_in_group + 1)
    elif parallel.tp_rank == 0:
        torch.save(result.float().clone(), out)


def refuse_mismatched_shape(record):
    """The loader copies a tensor that is too small into a corner of its parameter, and only warns."""
    if record.levelno >= logging.WARNING and "shape" in record.getMessage():
        raise ValueError(record.getMessage())
    return True


def register_models():
    """Register only these families: by default SGLang imports its hundreds of models at once."""
    os.environ["SGLANG_EXTERNAL_MODEL_PACKAGE"] = "tomllib"  # Any package that holds no models.
    from sglang.srt.models.registry import ModelRegistry

    for module in (llama, mistral, mixtral, qwen2, qwen3, qwen3_moe):
        entries = module.EntryClass if isinstance(module.EntryClass, list) else [module.EntryClass]
        ModelRegistry.models.update({entry.__name__: entry for entry in entries})


def replace_kernels():
    # SGLang's attention needs the engine's KV cache.
    RadixAttention.forward = attend
    # The engine asks for the last token's logits only.
    LogitsProcessor.forward = score_every_token


def attend(layer, query, key, value, batch, positions=None, **_):
    """Causal attention over one sequence that is shorter than any sliding window."""
    if positions is not None:  # Qwen3-MoE leaves the rotation to its attention layer.
        query, key = layer.rotary_emb(positions, query, key)
    q, k, v = (x.reshape(len(x), -1, layer.head_dim).transpose(0, 1) for x in (query, key, value))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=layer.scaling, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1)


def score_every_token(processor, tokens, hidden, head, batch, *_, **__):
    logits = runtime_context.get_parallel().tp_group.all_gather(F.linear(hidden, head.weight))
    return logits[:, : processor.vocab_size]


if __name__ == "__main__":
    main()
