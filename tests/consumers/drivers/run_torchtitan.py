"""Load and save checkpoints with torchtitan's own Llama 3 and Qwen3 models, on a CPU, in one process.

Usage: run_torchtitan.py JOBS.json, where the file holds {"tokens": [5, 17], "jobs": [...]} and a job is
one of

    {"do": "logits", "config": CONFIG_JSON, "model": DCP_FOLDER, "out": FILE}
    {"do": "save", "config": CONFIG_JSON, "out": DCP_FOLDER, "logits": FILE}
    {"do": "meta_logits", "config": CONFIG_JSON, "model": PTH_FILE, "out": FILE}    (0.2 only)

Only the model's sizes come from Hugging Face's config.json, so a converter is judged by the logits alone.
"""

import importlib.metadata
import json
import math
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

if importlib.metadata.version("torchtitan").startswith("0.2."):
    import torchtitan_from_args as release
else:
    import torchtitan_from_configs as release


def build(config_path):
    config = json.loads(Path(config_path).read_text())
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    model = release.build(config, rotary_scaling(config))
    # Whatever a load leaves untouched shows in the logits.
    for parameter in model.parameters():
        parameter.fill_(math.nan)
    return model.eval()


def rotary_scaling(config):
    """Llama 3's settings under torchtitan's names, or none."""
    if not (scaling := config.get("rope_scaling")):
        return {}
    shared = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    return {"scaling_factor": scaling["factor"]} | {key: scaling[key] for key in shared}


def randomize(model):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.copy_(0.1 * torch.randn(parameter.shape, generator=generator) + ("norm" in name))


def load(model, folder):
    """Load as torchtitan's checkpointer does, but refuse the keys that it would pass over."""
    wrapper = release.ModelWrapper(model)
    state = wrapper.state_dict()
    if unread := dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.keys() - state.keys():
        raise ValueError(f"{folder} has {sorted(unread)} in excess")
    dcp.load(state, checkpoint_id=folder)
    wrapper.load_state_dict(state)


def load_meta(model, path):
    model.load_state_dict(torch.load(path), strict=True)


def write_logits(model, tokens, path):
    torch.save(release.logits(model, torch.tensor(tokens)).float().clone(), path)


@torch.no_grad()
def main(run):
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    loaders = {"logits": load, "meta_logits": load_meta}
    for job in run["jobs"]:
        model = build(job["config"])
        if job["do"] == "save":
            randomize(model)
            write_logits(model, run["tokens"], job["logits"])
            dcp.save(release.ModelWrapper(model).state_dict(), checkpoint_id=job["out"])
        else:
            loaders[job["do"]](model, job["model"])
            write_logits(model, run["tokens"], job["out"])


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
