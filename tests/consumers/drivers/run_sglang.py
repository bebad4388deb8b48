"""Save and load `sharded_state` files with SGLang's own models and loaders, on a CPU.

    python run_sglang.py REQUEST.json

The request is that of run_vllm.py. With `"ep"` equal to `"tp"`, each rank holds whole experts. A logits job
with an `"image"`, a file of the processor's tensors, reads the request's `"tokens_with_image"`.

Only kernels are replaced, in sglang_kernels.py. Building the model, splitting it, naming and reading the
files are SGLang's.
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
import transformers.processing_utils  # noqa: F401  Likewise for torchvision.

# SGLang chooses its platform as it is imported.
os.environ.update(ranks.ENVIRONMENT, SGLANG_USE_CPU_ENGINE="1", SGLANG_HOST_IP="127.0.0.1")
# The engine's message queue is of no use here, and it leaves shared memory behind.
os.environ["SGLANG_USE_MESSAGE_QUEUE_BROADCASTER"] = "0"

from sglang._platform_stubs import _MockModule


class AbsentPackages:
    """Answer for packages that SGLang imports but these models on a CPU never call, with its own stand-in."""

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
# These need the real Triton even to be imported. DeepSeek-V3 and Qwen3-Next import them, and never call them.
for name in ("sglang.srt.layers.attention.dsa.dsa_fp4_indexer", "sglang.kernels.ops.mamba.triton_ops"):
    sys.modules[name] = _MockModule(name)

import sglang_kernels
from sglang.srt import runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.managers import mm_schedule
from sglang.srt.managers.req_types import MultimodalDataItem, MultimodalInputs
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode, PPProxyTensors
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_loader import get_model, loader
from sglang.srt.multimodal.modality import Modality
from sglang.srt.server_args import ServerArgs

# SmolLM3 has no module of its own: SGLang runs transformers' model, with its own layers put in.
MODEL_MODULES = """
    deepseek_v2 gemma2 gemma3_causal gemma3_mm glm4 glm4_moe gpt_oss granite llama mistral mixtral olmo2
    qwen2 qwen2_5_vl qwen2_moe qwen3 qwen3_5 qwen3_moe qwen3_next qwen3_vl transformers
"""
IMAGE_TOKEN = 290


def main():
    request = json.loads(Path(sys.argv[1]).read_text())
    sglang_kernels.replace()
    register_models()
    loader.logger.addFilter(refuse_mismatched_shape)
    ranks.spawn(work, request["tp"] * request["pp"], request, start_method="fork")


def work(rank, world, init_method, request):
    arguments = ServerArgs(
        model_path=request["jobs"][0]["model"],
        device="cpu",
        tp_size=request["tp"],
        pp_size=request["pp"],
        ep_size=request.get("ep", 1),
        # No backend is ever built, and no cache. These are settings that every family accepts.
        attention_backend="triton",
        disable_radix_cache=True,
        mm_attention_backend="sdpa",
        moe_runner_backend="triton",
        # A GPU would otherwise store some models' shared experts as further routed ones. A CPU never does.
        disable_shared_experts_fusion=True,
    )
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(rank, gpu_id=rank))
    initialize_moe_config()
    mm_schedule.init_mm_embedding_cache(0)  # Of no size, or one model would get another's image.
    bootstrap._init_parallel_groups(
        backend="gloo", dist_init_method=init_method, server_args=arguments, gpu_id=rank
    )
    for job in request["jobs"]:
        with torch.no_grad():
            model = load(job)
            if job["do"] == "save":
                save(model, Path(job["model"]), Path(job["out"]))
            else:
                write_logits(model, make_batch(request, job), job["out"])
        torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def load(job):
    # Left to itself, SGLang narrows a float32 checkpoint to 16 bits.
    stored = json.loads(Path(job["model"], "config.json").read_text())
    dtype = "float32" if job["do"] == "logits" else stored.get("dtype") or stored["torch_dtype"]
    config = ModelConfig(job["model"], dtype=dtype)
    # gpt-oss and Qwen3-Next build some layers in the dtype of config.json, whatever was asked for.
    config.hf_text_config.dtype = config.dtype
    keep_linear_heads(config.hf_text_config)
    bootstrap.init_layer_runtime(model_config=config)
    return get_model(
        model_config=config,
        load_config=LoadConfig(load_format={"save": "auto", "logits": "sharded_state"}[job["do"]]),
        device_config=DeviceConfig("cpu"),
    )


def keep_linear_heads(config):
    """On a CPU, Qwen3-Next and Qwen3.5 read head counts that the engine pads. A GPU pads none."""
    for field in ("linear_num_key_heads", "linear_num_value_heads"):
        if hasattr(config, field):
            setattr(config, f"{field}_cpu", getattr(config, field))


def save(model, source, out):
    out.mkdir(parents=True, exist_ok=True)
    loader.ShardedStateLoader.save_model(model, str(out))
    if torch.distributed.get_rank() == 0:
        shutil.copy(source / "config.json", out)


def make_batch(request, job):
    """One prompt with plain positions, as the scheduler would hand it to the model."""
    tokens = torch.tensor(request["tokens_with_image" if "image" in job else "tokens"])
    positions = torch.arange(len(tokens))
    return ForwardBatch(
        forward_mode=ForwardMode.EXTEND,
        batch_size=1,
        input_ids=tokens,
        positions=positions,
        mrope_positions=positions.repeat(3, 1),
        req_pool_indices=torch.tensor([0]),
        seq_lens=torch.tensor([len(tokens)]),
        seq_lens_sum=len(tokens),
        out_cache_loc=torch.arange(len(tokens)),
        extend_prefix_lens_cpu=[0],
        extend_seq_lens_cpu=[len(tokens)],
        mm_inputs=[read_image(job["image"], tokens)] if "image" in job else None,
    )


def read_image(path, tokens):
    tensors = torch.load(path)
    places = (tokens == IMAGE_TOKEN).nonzero().flatten().tolist()
    image = MultimodalDataItem(
        modality=Modality.IMAGE,
        feature=tensors.pop("pixel_values"),
        model_specific_data=tensors,
        offsets=[(places[0], places[-1])],
        pad_value=IMAGE_TOKEN,
        hash=0,
    )
    return MultimodalInputs(mm_items=[image])


def write_logits(model, batch, out):
    parallel = runtime_context.get_parallel()
    stages = parallel.pp_group
    # As in the engine, only a pipeline passes this argument, and so a model without stages refuses it.
    received = {"pp_proxy_tensors": None} if stages.world_size > 1 else {}
    if not stages.is_first_rank:
        received["pp_proxy_tensors"] = PPProxyTensors(stages.recv_object(stages.rank_in_group - 1))
    with forward_context(ForwardContext(attn_backend=None)):
        result = model(batch.input_ids, batch.positions, batch, **received)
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

    for name in MODEL_MODULES.split():
        module = importlib.import_module(f"sglang.srt.models.{name}")
        entries = module.EntryClass if isinstance(module.EntryClass, list) else [module.EntryClass]
        ModelRegistry.models.update({entry.__name__: entry for entry in entries})


if __name__ == "__main__":
    main()
