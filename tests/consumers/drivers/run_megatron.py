"""Load and save checkpoints with megatron-core's own GPT model, on a CPU.

Usage: run_megatron.py JOBS.json, where the file holds

    {"tp": 2, "pp": 2, "first_stage_layers": 1, "tokens": [5, 17], "jobs": [...]}

`first_stage_layers` is optional, and a job is one of

    {"do": "logits", "config": CONFIG_JSON, "model": FOLDER, "out": FILE}
    {"do": "save", "config": CONFIG_JSON, "format": "torch_dist" or "torch", "out": FOLDER, "logits": FILE}

A save is of random weights, or of those in its optional "model".
FOLDER holds the tracker file and the folder that it names, in either format.
Only the model's sizes come from Hugging Face's config.json. Nothing here knows how its weights map to
Megatron's, so a converter is judged by the logits alone.
"""

# ruff: noqa: E402

import argparse
import contextlib
import json
import math
import multiprocessing
import sys
import warnings
import zlib
from pathlib import Path

warnings.filterwarnings("ignore", module="megatron")
warnings.filterwarnings("ignore", category=FutureWarning)

import ranks
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnBackend

TRACKER = "latest_checkpointed_iteration.txt"
ITERATION = 7
VOCABULARY_MULTIPLE = 128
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


def training_arguments(config_path, run):
    """The `args` of a Megatron-LM run that trains this model on this mesh."""
    config = json.loads(Path(config_path).read_text())
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", "default")
    if rope_type not in ("default", "llama3"):
        raise ValueError(f"{config_path}: this driver cannot build rotary scaling of type {rope_type}")
    heads = config["num_attention_heads"]
    groups = config.get("num_key_value_heads") or heads
    multiple = VOCABULARY_MULTIPLE * run["tp"]
    return argparse.Namespace(
        num_layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        ffn_hidden_size=config["intermediate_size"],
        num_attention_heads=heads,
        group_query_attention=groups != heads,
        # Without grouped queries Megatron-LM ignores this field and leaves it at its default.
        num_query_groups=groups if groups != heads else 1,
        kv_channels=config.get("head_dim") or config["hidden_size"] // heads,
        vocab_size=config["vocab_size"],
        padded_vocab_size=math.ceil(config["vocab_size"] / multiple) * multiple,
        make_vocab_size_divisible_by=VOCABULARY_MULTIPLE,
        untie_embeddings_and_output_weights=not config.get("tie_word_embeddings", False),
        swiglu=True,
        squared_relu=False,
        normalization="RMSNorm",
        # Up to Megatron-LM 0.15 these two were named norm_epsilon and apply_layernorm_1p.
        layernorm_epsilon=config["rms_norm_eps"],
        layernorm_zero_centered_gamma=False,
        apply_residual_connection_post_layernorm=False,
        qk_layernorm=config["model_type"] == "qwen3",
        attention_output_gate=False,
        multi_latent_attention=False,
        add_bias_linear=config.get("mlp_bias", False),
        add_qkv_bias=config["model_type"] == "qwen2",
        num_experts=None,
        mtp_num_layers=None,
        position_embedding_type="rope",
        add_position_embedding=True,
        max_position_embeddings=config["max_position_embeddings"],
        seq_length=config["max_position_embeddings"],
        rotary_base=int(rope.get("rope_theta") or config.get("rope_theta", 10000)),
        rotary_percent=1.0,
        rotary_interleaved=False,
        rotary_seq_len_interpolation_factor=None,
        use_rope_scaling=rope_type == "llama3",
        rope_scaling_factor=rope.get("factor", 8.0),
        tensor_model_parallel_size=run["tp"],
        pipeline_model_parallel_size=run["pp"],
        virtual_pipeline_model_parallel_size=None,
        expert_model_parallel_size=1,
        decoder_first_pipeline_num_layers=run.get("first_stage_layers"),
        decoder_last_pipeline_num_layers=None,
        transformer_impl="local",
        attention_backend=AttnBackend.auto,
        model_type=ModelType.encoder_or_decoder,
        params_dtype=torch.float32,
        bf16=False,
        fp16=False,
    )


def build(args):
    config = TransformerConfig(
        num_layers=args.num_layers,
        hidden_size=args.hidden_size,
        ffn_hidden_size=args.ffn_hidden_size,
        num_attention_heads=args.num_attention_heads,
        num_query_groups=args.num_query_groups if args.group_query_attention else None,
        kv_channels=args.kv_channels,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        normalization=args.normalization,
        layernorm_epsilon=args.layernorm_epsilon,
        qk_layernorm=args.qk_layernorm,
        add_bias_linear=args.add_bias_linear,
        add_qkv_bias=args.add_qkv_bias,
        tensor_model_parallel_size=args.tensor_model_parallel_size,
        pipeline_model_parallel_size=args.pipeline_model_parallel_size,
        num_layers_in_first_pipeline_stage=args.decoder_first_pipeline_num_layers,
        pipeline_dtype=args.params_dtype,
        use_cpu_initialization=True,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(qk_layernorm=args.qk_layernorm, normalization=args.normalization),
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        parallel_output=False,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
    )
    # Whatever a load leaves untouched shows in the logits.
    for parameter in model.parameters():
        parameter.fill_(math.nan)
    return model.eval()


def randomize(model):
    """Give each shard its part of a whole tensor seeded by its key, so replicas and tied copies agree."""
    for entry in model.sharded_state_dict().values():
        for shard in entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]:
            if not isinstance(shard, ShardedTensor):
                continue
            generator = torch.Generator().manual_seed(zlib.crc32(shard.key.encode()))
            whole = 0.1 * torch.randn(shard.global_shape, generator=generator)
            shard.data.copy_(whole[shard.global_slice()] + ("norm" in shard.key))


def write_logits(model, args, tokens, path):
    length = len(tokens)
    if not model.pre_process:
        hidden = torch.empty(length, 1, args.hidden_size)
        dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
        model.set_input_tensor(hidden)
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    output = model(torch.tensor([tokens]), torch.arange(length)[None], future)
    if not model.post_process:
        dist.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    elif parallel_state.get_tensor_model_parallel_rank() == 0:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        torch.save(output[0, :, : args.vocab_size].float().clone(), path)


def iteration_folder(root, tracked):
    return root / (tracked if tracked == "release" else f"iter_{int(tracked):07d}")


def rank_file(folder):
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02d}"
    if parallel_state.get_pipeline_model_parallel_world_size() > 1:
        name += f"_{parallel_state.get_pipeline_model_parallel_rank():03d}"
    return folder / name / "model_optim_rng.pt"


def load(model, root):
    folder = iteration_folder(root, (root / TRACKER).read_text().strip())
    if dist_checkpointing.check_is_distributed_checkpoint(str(folder)):
        metadata = dist_checkpointing.load_content_metadata(str(folder))
        wanted = {"model": model.sharded_state_dict(metadata=metadata)}
        state, unread, absent = dist_checkpointing.load(wanted, str(folder), strict="return_all")
        # Transformer Engine's norms ask for an extra state that the local ones do not; nothing else may
        # be left over.
        unread = {key for key in unread if not key.endswith("layernorm._extra_state")}
        if unread or absent:
            raise ValueError(f"{folder} lacks {sorted(absent)} and has {sorted(unread)} in excess")
    else:
        state = torch.load(rank_file(folder))
    model.load_state_dict(state["model"], strict=True)


def save(model, args, root, form):
    folder = iteration_folder(root, ITERATION)
    state = {
        "args": argparse.Namespace(**vars(args), ckpt_format=form, use_dist_ckpt=form != "torch"),
        "checkpoint_version": 3.0,
        "iteration": ITERATION,
        "num_floating_point_operations_so_far": 0,
    }
    if form == "torch_dist":
        folder.mkdir(parents=True, exist_ok=True)
        state["model"] = model.sharded_state_dict(metadata=dict(CONTENT_METADATA))
        dist_checkpointing.save(state, str(folder), content_metadata=CONTENT_METADATA)
    elif form == "torch":
        rank_file(folder).parent.mkdir(parents=True, exist_ok=True)
        state["model"] = model.state_dict_for_save_checkpoint()
        torch.save(state, rank_file(folder))
    else:
        raise ValueError(f"unknown format {form!r}")
    if dist.get_rank() == 0:
        (root / TRACKER).write_text(str(ITERATION))


@torch.no_grad()
def work(rank, world, init_method, run, queues):
    patch(queues[rank])
    dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=world)
    parallel_state.initialize_model_parallel(run["tp"], run["pp"])
    for job in run["jobs"]:
        args = training_arguments(job["config"], run)
        model = build(args)
        if "model" in job:
            load(model, Path(job["model"]))
        else:
            randomize(model)
        if job["do"] == "logits":
            write_logits(model, args, run["tokens"], job["out"])
        elif job["do"] == "save":
            write_logits(model, args, run["tokens"], job["logits"])
            save(model, args, Path(job["out"]), job["format"])
        else:
            raise ValueError(f"unknown job {job['do']!r}")
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    run = {"tp": 1, "pp": 1} | json.loads(Path(sys.argv[1]).read_text())
    world = run["tp"] * run["pp"]
    with multiprocessing.get_context("fork").Manager() as manager:
        ranks.spawn(work, world, run, [manager.Queue() for _ in range(world)], start_method="fork")
