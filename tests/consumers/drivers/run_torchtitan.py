"""Load and save checkpoints with torchtitan's own models, on a CPU, in one process.

The families are Llama 3, Qwen3 with and without experts, DeepSeek-V3 and gpt-oss.

Usage: run_torchtitan.py JOBS.json, where the file holds {"tokens": [5, 17], "jobs": [...]} and a job is
one of

    {"do": "logits", "config": CONFIG_JSON, "model": DCP_FOLDER, "out": FILE}
    {"do": "save", "config": CONFIG_JSON, "out": DCP_FOLDER, "logits": FILE}
    {"do": "meta_logits", "config": CONFIG_JSON, "model": PTH_FILE, "out": FILE}    (0.2 only)
    {"do": "resume", "config": CONFIG_JSON, "model": DCP_FOLDER, "out": DCP_FOLDER, "tokens": FILE}

To resume is to load the training state, take one step on the tokens, and save all of it again.
In 0.4 that includes an EMA, if "ema" gives its decay.
A save is of random weights, or of those in its optional "model".
Only the model's sizes and settings come from Hugging Face's config.json, so a converter is judged by the
logits alone.
"""

import importlib.metadata
import json
import math
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import torchtitan_kernels

if importlib.metadata.version("torchtitan").startswith("0.2."):
    import torchtitan_from_args as release
else:
    import torchtitan_from_configs as release


def read_config(path):
    config = json.loads(Path(path).read_text())
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
        raise ValueError(f"{path}: torchtitan's Qwen3 has experts in every layer or in none")
    return config


def build(config):
    model = release.build(config, rotary_scaling(config))
    # Whatever a load leaves untouched stays NaN.
    for tensor in tensors(model).values():
        tensor.fill_(math.nan)
    return model.eval()


def rotary_scaling(config):
    """Llama 3's or YaRN's settings under the names of torchtitan 0.3, or none."""
    if not (scaling := config.get("rope_scaling")):
        return {}
    if scaling.get("rope_type", scaling.get("type")) == "yarn":
        return {
            "scaling": "yarn",
            "rope_factor": scaling["factor"],
            "original_seq_len": scaling["original_max_position_embeddings"],
            "beta_fast": scaling.get("beta_fast", 32),
            "beta_slow": scaling.get("beta_slow", 1),
            "truncate": scaling.get("truncate", True),
        }
    shared = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    return {"scaling": "llama", "scaling_factor": scaling["factor"]} | {key: scaling[key] for key in shared}


def tensors(model):
    """The parameters, and the only buffers that are saved: the biases that balance the experts' load."""
    biases = {name: buffer for name, buffer in model.named_buffers() if "expert_bias" in name}
    return dict(model.named_parameters()) | biases


def randomize(model, config):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in tensors(model).items():
        tensor.copy_(0.1 * torch.randn(tensor.shape, generator=generator) + ("norm" in name))
        # Among these families, transformers has such a bias only in DeepSeek-V3.
        if "expert_bias" in name and config["model_type"] != "deepseek_v3":
            tensor.zero_()


def load(model, folder):
    """Load as torchtitan's checkpointer does, but refuse the keys that it would pass over."""
    wrapper = release.ModelWrapper(model)
    state = wrapper.state_dict()
    if unread := dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.keys() - state.keys():
        raise ValueError(f"{folder} has {sorted(unread)} in excess")
    dcp.load(state, checkpoint_id=folder)
    wrapper.load_state_dict(state)
    # A NaN in an expert that no token chose, or in a router's bias, would not reach the logits.
    if unset := [name for name, tensor in tensors(model).items() if tensor.isnan().any()]:
        raise ValueError(f"{folder} leaves NaN in {unset}")


def load_meta(model, path):
    model.load_state_dict(torch.load(path), strict=True)


def write_logits(model, tokens, path):
    torch.save(release.logits(model, torch.tensor(tokens)).float().clone(), path)


class Counters(dict):
    """As its Trainer keeps them."""

    def state_dict(self):
        return dict(self)

    load_state_dict = dict.update


def resume(model, job):
    """With the containers and the keys of torchtitan's checkpointer."""
    optimizers = release.optimizers(model)
    schedulers = release.LRSchedulersContainer(optimizers, lambda step: (10 - step) / 10)
    wrapper, counters = release.ModelWrapper(model), Counters(step=0, ntokens_seen=0)
    others = {"optimizer": optimizers, "lr_scheduler": schedulers, "train_state": counters}
    if "ema" in job:
        others["ema"] = release.ema(model, float(job["ema"]))
    with torch.enable_grad():
        state = wrapper.state_dict() | others
        dcp.load(state, checkpoint_id=job["model"])
        wrapper.load_state_dict(state)
        tokens = torch.load(job["tokens"])
        for row in tokens:
            loss = torch.nn.functional.cross_entropy(release.logits(model, row)[:-1].float(), row[1:])
            (loss / len(tokens)).backward()
    optimizers.step()
    schedulers.step()
    counters["step"] += 1
    if "ema" in job:
        others["ema"].step(counters["step"])
    dcp.save(release.ModelWrapper(model).state_dict() | others, checkpoint_id=job["out"])


@torch.no_grad()
def main(run):
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    warnings.filterwarnings("ignore", "In CPU autocast")
    torchtitan_kernels.install()
    loaders = {"logits": load, "save": load, "meta_logits": load_meta}
    for job in run["jobs"]:
        config = read_config(job["config"])
        model = build(config)
        if job["do"] == "resume":
            resume(model, job)
            continue
        if job["do"] == "save" and "model" not in job:
            randomize(model, config)
        else:
            loaders[job["do"]](model, job["model"])
        if job["do"] == "save":
            write_logits(model, run["tokens"], job["logits"])
            dcp.save(release.ModelWrapper(model).state_dict(), checkpoint_id=job["out"])
        else:
            write_logits(model, run["tokens"], job["out"])


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
