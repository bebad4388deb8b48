"""Real four-process gloo jobs: one saves as trainers do, one loads what shardflow wrote, and one resumes.

Usage: python -m tests.oracles.training_jobs save|load|resume FOLDER
"""

import copy
import json
import sys
import types
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardflow
from tests.checkpoints import distinct
from tests.oracles import resuming

WORLD = 4
MESHES = {
    "fsdp2-tp2": {"dp_shard": 2, "tp": 2},
    "fsdp4": {"dp_shard": 4},
    "hsdp": {"dp_replicate": 2, "dp_shard": 2},
    "cp2-tp2": {"cp": 2, "tp": 2},
}
TEXT = {
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 9,
}


def llama(**changes):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**TEXT | {"bos_token_id": 1, "eos_token_id": 2} | changes)
    model = transformers.LlamaForCausalLM(config)
    model.load_state_dict({key: distinct(key, value.shape) for key, value in model.state_dict().items()})
    return model


def vision_language_model():
    torch.manual_seed(0)
    vision = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision, image_size=8, patch_size=4),
        text_config=transformers.LlamaConfig(**TEXT),
        image_token_index=8,
        image_seq_length=4,
    )
    return transformers.LlavaForConditionalGeneration(config)


def odd_tensors():
    shapes = {"six": (6,), "five": (5, 3), "one": (1, 2), "grid": (5, 7), "copied": (3, 2), "none": (0, 3)}
    return {key: distinct(key, shape, torch.bfloat16) for key, shape in shapes.items()}


def parallelised(model, name):
    dims = shardflow.ParallelDims(**MESHES[name], world_size=WORLD)
    mesh, model = dims.build_mesh("cpu"), copy.deepcopy(model)
    if dims.tp_enabled:
        plan = {f"self_attn.{x}_proj": ColwiseParallel() for x in "qkv"} | {
            "self_attn.o_proj": RowwiseParallel()
        }
        plan |= {
            "mlp.gate_proj": ColwiseParallel(),
            "mlp.up_proj": ColwiseParallel(),
            "mlp.down_proj": RowwiseParallel(),
        }
        for layer in model.model.layers:
            parallelize_module(layer, mesh["tp"], plan)
    axes = tuple(axis for axis in ("dp_replicate", "dp_shard", "cp") if axis in mesh.mesh_dim_names)
    return fully_shard(model, mesh=mesh[axes])


def save_like_verl(model, folder, rank, state=None):
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(state or model.state_dict(), folder / f"model_world_size_{WORLD}_rank_{rank}.pt")
    torch.save(
        {"state": {0: {"exp_avg": torch.ones(2)}}}, folder / f"optim_world_size_{WORLD}_rank_{rank}.pt"
    )
    torch.save({"rng": torch.get_rng_state()}, folder / f"extra_state_world_size_{WORLD}_rank_{rank}.pt")
    if rank == 0:
        config = copy.deepcopy(model.config)
        config.dtype = torch.bfloat16  # as the model was loaded, whereas its master weights are float32
        config.save_pretrained(folder / "huggingface")
        (folder / "huggingface" / "tokenizer_config.json").write_text("{}")


def save_as_safetensors(state, folder, parts=1):
    mapping = {key: 1 + number % parts for number, key in enumerate(state)}
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), mapping, save_distributed=True))


def save_with_fsdp_1(root, rank):
    """With 9 rows of vocabulary on 4 ranks, the last has none."""
    for name, kind in (
        ("sharded", StateDictType.SHARDED_STATE_DICT),
        ("flat", StateDictType.LOCAL_STATE_DICT),
    ):
        layers = ModuleWrapPolicy([transformers.models.llama.modeling_llama.LlamaDecoderLayer])
        model = FullyShardedDataParallel(llama(), auto_wrap_policy=layers, device_id=torch.device("cpu"))
        (folder := root / f"fsdp1-{name}").mkdir(exist_ok=True)
        with FullyShardedDataParallel.state_dict_type(model, kind):
            torch.save(model.state_dict(), folder / f"model_rank{rank}.pt")


def load_from_memory(root, rank):
    """What the shards of a running job, and their whole tensors, give."""
    state = parallelised(llama(), "fsdp4").state_dict()
    try:
        shardflow.load(state)
    except shardflow.RequestError as error:
        (root / f"refusal-{rank}.txt").write_text(str(error))
    copies = {key: each.redistribute(placements=[Replicate()]) for key, each in state.items()}
    torch.save(shardflow.load(copies), root / f"from-memory-{rank}.pt")


def save(rank, root):
    for name in MESHES:
        model = parallelised(llama(), name)
        optimizer = {
            "state": {key: {"exp_avg": value * 0 + 0.5} for key, value in model.state_dict().items()}
        }
        state = {
            "model": model.state_dict(),
            "optimizer": optimizer | {"param_groups": [{"lr": 0.25}]},
            "step": 7,
        }
        dcp.save(state, checkpoint_id=root / f"dcp-{name}")
        save_like_verl(model, root / f"verl-{name}", rank)
        save_as_safetensors(model.state_dict(), root / f"shards-{name}", parts=2)
        if rank == 0:
            model.config.save_pretrained(root / f"shards-{name}")
    save_like_verl(parallelised(llama(tie_word_embeddings=True), "fsdp4"), root / "verl-tied", rank)
    save_like_verl(parallelised(vision_language_model(), "fsdp4"), root / "verl-llava", rank)

    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    placements = {"grid": (grid, [Shard(0), Shard(1)]), "copied": (grid, [Replicate(), Shard(1)])}
    odd = {
        key: distribute_tensor(value, *placements.get(key, (line, [Shard(0)])))
        for key, value in odd_tensors().items()
    }
    save_as_safetensors(odd | {"scalar": torch.tensor(3)}, root / "shards-odd")
    odd |= {
        "transposed": distinct("transposed", (3, 5)).T,
        "scalar": torch.tensor(3),
        "single": torch.tensor([2.0]),
    }
    dcp.save(odd, checkpoint_id=root / "dcp-odd")
    dcp.save(odd | {"position": rank}, checkpoint_id=root / "dcp-uncoordinated", use_collectives=False)
    variants = {
        "script": odd,
        "drifted": odd | {"single": torch.tensor([2.0 + (rank == 3)])},
        "positions": odd | {"position": rank},
        "partial": {"sum": DTensor.from_local(torch.ones(2), line, [Partial()])},
    }
    alone = init_device_mesh("cpu", (4, 1), mesh_dim_names=("job", "fsdp"))["fsdp"]
    alone._root_mesh = None  # as in a job of its own
    (root / "epochs").mkdir(exist_ok=True)
    torch.save(
        {"w": DTensor.from_local(torch.full((2,), rank), alone, [Shard(0)])},
        root / "epochs" / f"epoch_{rank}.pt",
    )
    for name, state in variants.items():
        (root / name).mkdir(exist_ok=True)
        torch.save(state, root / name / f"weights.{rank}.pth")
    save_with_fsdp_1(root, rank)
    load_from_memory(root, rank)
    (root / f"mesh-{rank}.json").write_text(json.dumps(list(describe_meshes())))


def describe_meshes():
    for degrees in (
        {"dp_shard": -1, "tp": 2},
        {"dp_replicate": 2, "cp": 2},
        {"pp": 2, "tp": 2},
        {"dp_replicate": 2, "dp_shard": 2},
    ):
        mesh = shardflow.ParallelDims(**degrees, world_size=WORLD).build_mesh("cpu")
        groups = {}
        for name in ("dp", "dp_shard_cp", "dp_cp"):
            try:
                members = torch.zeros(WORLD).index_fill(0, torch.tensor(dist.get_rank()), 1)
                dist.all_reduce(members, group=mesh[name].get_group())
                groups[name] = members.nonzero().flatten().tolist()
            except KeyError:
                groups[name] = None
        yield {
            "degrees": degrees,
            "place": dict(zip(mesh.mesh_dim_names, mesh.get_coordinate(), strict=True)),
        } | groups


def load(rank, root):
    """Every folder at every mesh. Rank 0 saves the whole tensors that came of it."""
    for name in MESHES:
        for folder in sorted(path for path in root.iterdir() if path.is_dir()):
            state = {key: value * 0 for key, value in parallelised(llama(), name).state_dict().items()}
            planner = shardflow.RenameLoadPlanner() if folder.name == "wrapped" else None
            dcp.load(state, checkpoint_id=folder, planner=planner)
            whole = {key: value.full_tensor() for key, value in state.items()}
            if rank == 0:
                torch.save(whole, root / f"{folder.name} at {name}.pt")


def resume(rank, root):
    """FSDP2 trains on four ranks, and saves as verl and as accelerate do. Another mesh goes on from each."""
    for name, mesh in (("llama_tied", "fsdp2-tp2"), ("qwen3_moe", "hsdp")):
        runs = {"verl": save_optimizer_like_verl, "accelerate": save_with_accelerate}

        def save(*parts, name=name, runs=runs):
            for trainer, saver in runs.items():
                saver(root / f"{name}-{trainer}", rank, *parts)

        expected = resuming.train_with_torch(parallelised(resuming.model_of(name), "fsdp4"), save, groups=1)
        for run in (root / f"{name}-{trainer}" for trainer in runs):
            dist.barrier()
            if rank == 0:
                shardflow.convert(run, f"{run}-release", training_state=True, format="dcp", **MESHES[mesh])
            dist.barrier()
            model = parallelised(resuming.model_of(name, trained=False), mesh)
            found = resuming.resume_with_torch(model, f"{run}-release", groups=1)
            whole = {
                side: {key: each.full_tensor() for key, each in own.items()}
                for side, own in (("expected", expected), ("found", found))
            }
            if rank == 0:
                torch.save(whole, f"{run}.pt")


def save_with_accelerate(folder, rank, model, optimizer, scheduler):
    """By the functions that it and Trainer call under FSDP. An Accelerator takes FSDP only on a GPU."""
    from accelerate import FullyShardedDataParallelPlugin, PartialState
    from accelerate.utils import save_fsdp_model, save_fsdp_optimizer

    PartialState(cpu=True)
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    accelerator = types.SimpleNamespace(process_index=rank, num_processes=WORLD, is_fsdp2=True)
    save_fsdp_model(plugin, accelerator, model, folder)
    save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder)
    if rank == 0:
        torch.save(scheduler.state_dict(), folder / "scheduler.bin")
        model.config.save_pretrained(folder)


def save_optimizer_like_verl(folder, rank, model, optimizer, scheduler):
    """With the optimizer's raw state, which has numbers for names."""
    folder.mkdir(exist_ok=True)
    extra = {"lr_scheduler": scheduler.state_dict(), "rng": {"cpu": torch.get_rng_state()}}
    for kind, state in (
        ("model", model.state_dict()),
        ("optim", optimizer.state_dict()),
        ("extra_state", extra),
    ):
        torch.save(state, folder / f"{kind}_world_size_{WORLD}_rank_{rank}.pt")
    if rank == 0:
        model.config.save_pretrained(folder / "huggingface")


def _run(rank, job, root):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{root}/rendezvous", rank=rank, world_size=WORLD)
    job(rank, root)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    arguments = ({"save": save, "load": load, "resume": resume}[sys.argv[1]], Path(sys.argv[2]))
    torch.set_num_threads(1)
    for name in ("LlamaForCausalLM", "LlavaForConditionalGeneration", "Qwen3MoeForCausalLM"):
        getattr(transformers, name)  # imported once, before the fork
    torch.multiprocessing.start_processes(_run, arguments, WORLD, start_method="fork")
