"""Load and save checkpoints with megatron-core's own GPT model, on a CPU.

Usage: run_megatron.py JOBS.json, where the file holds

    {"tp": 2, "pp": 2, "first_stage_layers": 1, "tokens": [5, 17], "jobs": [...]}

Every part of the mesh is optional. There are also "ep" and "etp", the experts' own two degrees ("etp" is
"tp" unless given), "vpp", the virtual stages on each pipeline rank, and "spec", which is "local" unless it
is "transformer_engine". A job may have a "spec" of its own, and is one of

    {"do": "logits", "config": CONFIG_JSON, "model": FOLDER, "out": FILE}
    {"do": "save", "config": CONFIG_JSON, "format": "torch_dist" or "torch", "out": FOLDER, "logits": FILE}

A save is of random weights, or of those in its optional "model".
FOLDER holds the tracker file and the folder that it names, in either format.
Only the model's sizes and settings come from Hugging Face's config.json. Nothing here knows how its weights
map to Megatron's, so a converter is judged by the logits alone.
"""

# ruff: noqa: E402

import argparse
import contextlib
import dataclasses
import json
import math
import multiprocessing
import sys
import warnings
import zlib
from pathlib import Path

warnings.filterwarnings("ignore", module="megatron")
warnings.filterwarnings("ignore", category=FutureWarning)

import megatron_engine_layers
import ranks
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.moe import moe_utils
from megatron_arguments import training_arguments, world_size

TRACKER = "latest_checkpointed_iteration.txt"
ITERATION = 7
DEFAULTS = {"tp": 1, "pp": 1, "ep": 1, "vpp": 1, "spec": "local"}
CONTENT_METADATA = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}


def patch(results_queue):
    # Rotary tables, scratch buffers and the saver's status flags are put on the current device.
    torch.cuda.current_device = lambda: "cpu"
    # The saver waits for copies from the GPU.
    torch.cuda.synchronize = lambda *_: None
    # A tied embedding is moved to the GPU before the first and last stage agree on it.
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    # Attention switches to a CUDA generator for its dropout, which is off.
    tensor_parallel.get_cuda_rng_tracker().fork = lambda *_: contextlib.nullcontext()
    # For speed alone: the saver would start its queue's server in a fresh interpreter, importing all anew.
    filesystem_async._results_queue = results_queue
    # Latent attention tells its kernel the widths of keys and values, which only Transformer Engine's takes.
    # The local kernel reads the first off the tensors and the second from kv_channels.
    construct = DotProductAttention.__init__
    DotProductAttention.__init__ = lambda *args, k_channels=None, v_channels=None, **options: construct(
        *args, **options
    )
    # The router asks whether Transformer Engine's product is there, under a name that only its import binds.
    moe_utils.te_general_gemm = None
    megatron_engine_layers.install()


def transformer_config(args):
    kind = MLATransformerConfig if args.multi_latent_attention else TransformerConfig
    names = {field.name for field in dataclasses.fields(kind)}
    # As in Megatron-LM, an argument sets the field of its name.
    fields = {name: value for name, value in vars(args).items() if name in names}
    fields |= {
        "num_query_groups": args.num_query_groups if args.group_query_attention else None,
        "num_moe_experts": args.num_experts,
        "num_layers_in_first_pipeline_stage": args.decoder_first_pipeline_num_layers,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "pipeline_dtype": args.params_dtype,
        "use_cpu_initialization": True,
    }
    return kind(**fields)


def build(args):
    """This rank's chunks of the model: one for each virtual stage."""
    config = transformer_config(args)
    stages = args.virtual_pipeline_model_parallel_size
    return [build_chunk(args, config, stage) for stage in (range(stages) if stages else [None])]


def build_chunk(args, config, stage):
    uses_engine = args.transformer_impl == "transformer_engine"
    model = GPTModel(
        config,
        layer_spec(config, uses_engine, stage),
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
        parallel_output=False,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
        vp_stage=stage,
    )
    # Whatever a load leaves untouched stays NaN.
    for tensor in tensors(model).values():
        tensor.fill_(math.nan)
    return model.eval()


def layer_spec(config, uses_engine, stage):
    if config.num_moe_experts or uses_engine:
        # This builder also takes dense models, once no layer is marked as one of experts.
        if not config.num_moe_experts:
            config = dataclasses.replace(config, moe_layer_freq=[0] * config.num_layers)
        return gpt_layer_specs.get_gpt_decoder_block_spec(
            config, uses_engine, normalization=config.normalization, vp_stage=stage
        )
    return gpt_layer_specs.get_gpt_layer_local_spec(
        qk_layernorm=config.qk_layernorm, normalization=config.normalization
    )


def tensors(model):
    """The parameters and the buffers that are saved."""
    state = model.state_dict()
    return {key: value for key, value in state.items() if value is not None and "_extra_state" not in key}


def by_entry(chunks):
    """The chunks under the names that a checkpoint has for them."""
    if len(chunks) == 1:
        return {"model": chunks[0]}
    return {f"model{stage}": chunk for stage, chunk in enumerate(chunks)}


def randomize(model):
    """Give each shard its part of a whole tensor seeded by its key, so replicas and tied copies agree."""
    for entry in model.sharded_state_dict().values():
        for shard in entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]:
            if not isinstance(shard, ShardedTensor):
                continue
            generator = torch.Generator().manual_seed(zlib.crc32(shard.key.encode()))
            whole = 0.1 * torch.randn(shard.global_shape, generator=generator)
            shard.data.copy_(whole[shard.global_slice()] + ("norm" in shard.key))


def write_logits(chunks, args, tokens, path):
    length = len(tokens)
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    for model in chunks:
        if not model.pre_process:
            hidden = torch.empty(length, 1, args.hidden_size)
            dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
            model.set_input_tensor(hidden)
        output = model(torch.tensor([tokens]), torch.arange(length)[None], future)
        if not model.post_process:
            dist.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    if not chunks[-1].post_process:
        return
    logits = output[0, :, : args.vocab_size].float().clone()
    check_replicas(logits, path)
    if parallel_state.get_tensor_model_parallel_rank() == parallel_state.get_data_parallel_rank() == 0:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        torch.save(logits, path)


def check_replicas(logits, path):
    """Ranks with other experts load their own copy of all else, which the first one's logits never see."""
    group = parallel_state.get_data_parallel_group()
    replicas = [torch.empty_like(logits) for _ in range(group.size())]
    dist.all_gather(replicas, logits, group=group)
    if not torch.allclose(logits, replicas[0], rtol=0, atol=1e-4, equal_nan=True):
        raise ValueError(f"{path}: rank {dist.get_rank()} computes other logits than its first replica")


def iteration_folder(root, tracked):
    return root / (tracked if tracked == "release" else f"iter_{int(tracked):07d}")


def rank_file(folder):
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02d}"
    if parallel_state.get_pipeline_model_parallel_world_size() > 1:
        name += f"_{parallel_state.get_pipeline_model_parallel_rank():03d}"
    if parallel_state.get_expert_model_parallel_world_size() > 1:
        name += f"_{parallel_state.get_expert_model_parallel_rank():03d}"
    return folder / name / "model_optim_rng.pt"


def load(chunks, root):
    folder = iteration_folder(root, (root / TRACKER).read_text().strip())
    if dist_checkpointing.check_is_distributed_checkpoint(str(folder)):
        metadata = dist_checkpointing.load_content_metadata(str(folder))
        wanted = {
            name: model.sharded_state_dict(metadata=metadata) for name, model in by_entry(chunks).items()
        }
        state, unread, absent = dist_checkpointing.load(wanted, str(folder), strict="return_all")
        # Transformer Engine's norms ask for an extra state that the local ones do not; nothing else may
        # be left over.
        unread = {key for key in unread if not key.endswith("layernorm._extra_state")}
        if unread or absent:
            raise ValueError(f"{folder} lacks {sorted(absent)} and has {sorted(unread)} in excess")
    else:
        state = torch.load(rank_file(folder))
    for name, model in by_entry(chunks).items():
        model.load_state_dict(state[name], strict=True)
        # A NaN in an expert that no token chose, or in a router's bias, would not reach the logits.
        if unset := [key for key, tensor in tensors(model).items() if tensor.isnan().any()]:
            raise ValueError(f"{folder} leaves NaN in {unset}")


def save(chunks, args, root, form):
    folder = iteration_folder(root, ITERATION)
    state = {
        "args": argparse.Namespace(**vars(args), ckpt_format=form, use_dist_ckpt=form != "torch"),
        "checkpoint_version": 3.0,
        "iteration": ITERATION,
        "num_floating_point_operations_so_far": 0,
    }
    if form == "torch_dist":
        folder.mkdir(parents=True, exist_ok=True)
        for name, model in by_entry(chunks).items():
            state[name] = model.sharded_state_dict(metadata=dict(CONTENT_METADATA))
        dist_checkpointing.save(state, str(folder), content_metadata=CONTENT_METADATA)
    elif form == "torch":
        # Megatron-LM picks the writers by the experts' mesh, even for a model without experts.
        if parallel_state.get_expert_data_parallel_rank() == 0:
            state |= {
                name: model.state_dict_for_save_checkpoint() for name, model in by_entry(chunks).items()
            }
            rank_file(folder).parent.mkdir(parents=True, exist_ok=True)
            torch.save(state, rank_file(folder))
    else:
        raise ValueError(f"unknown format {form!r}")
    if dist.get_rank() == 0:
        (root / TRACKER).write_text(str(ITERATION))


@torch.no_grad()
def work(rank, world, init_method, run, queues):
    patch(queues[rank])
    dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=world)
    parallel_state.initialize_model_parallel(
        run["tp"],
        run["pp"],
        virtual_pipeline_model_parallel_size=run["vpp"] if run["vpp"] > 1 else None,
        expert_model_parallel_size=run["ep"],
        expert_tensor_parallel_size=run["etp"],
    )
    for job in run["jobs"]:
        args = training_arguments(job["config"], run | {"spec": job.get("spec", run["spec"])})
        chunks = build(args)
        if "model" in job:
            load(chunks, Path(job["model"]))
        else:
            for model in chunks:
                randomize(model)
        if job["do"] == "logits":
            write_logits(chunks, args, run["tokens"], job["out"])
        elif job["do"] == "save":
            write_logits(chunks, args, run["tokens"], job["logits"])
            save(chunks, args, Path(job["out"]), job["format"])
        else:
            raise ValueError(f"unknown job {job['do']!r}")
        dist.barrier()
    dist.destroy_process_group()


def main(request):
    run = DEFAULTS | {field: value for field, value in request.items() if value is not None}
    run.setdefault("etp", run["tp"])
    world = world_size(run)
    with multiprocessing.get_context("fork").Manager() as manager:
        ranks.spawn(work, world, run, [manager.Queue() for _ in range(world)], start_method="fork")


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
