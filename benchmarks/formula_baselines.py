"""What people run in place of shardflow's formulas. Each imports only its own libraries.

Usage: formula_baselines.py merge|dequantise|quantise|average OUT INPUT [INPUT]
"""

import importlib
import os
import sys
from pathlib import Path

BLOCK = 128


def merge(out: str, base: str, adapter: str) -> None:
    peft, transformers = map(importlib.import_module, ("peft", "transformers"))
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(out)


def dequantise(out: str, source: str) -> None:
    """File by file, for matrices of whole blocks that lie beside their scales."""
    from safetensors.torch import load_file, save_file

    for path in sorted(Path(source).glob("*.safetensors")):
        state = load_file(path)
        for key in [key for key in state if f"{key}_scale_inv" in state]:
            scales, weight = state.pop(f"{key}_scale_inv"), state[key]
            blocks = weight.view(len(scales), BLOCK, -1, BLOCK).float()
            state[key] = blocks.mul_(scales[:, None, :, None]).bfloat16().view(weight.shape)
        save_file(state, Path(out, path.name))


def quantise(out: str, source: str) -> None:
    llmcompressor = importlib.import_module("llmcompressor")
    ignore, workers = ["lm_head", "model.embed_tokens"], os.cpu_count()
    llmcompressor.model_free_ptq(source, out, "FP8_BLOCK", ignore=ignore, max_workers=workers, device="cpu")


def average(out: str, *sources: str) -> None:
    config, merging = map(importlib.import_module, ("mergekit.config", "mergekit.merge"))
    models = [{"model": source, "parameters": {"weight": 1.0}} for source in sources]
    settings = config.MergeConfiguration.model_validate(
        {"merge_method": "linear", "models": models, "dtype": "bfloat16"}
    )
    merging.run_merge(settings, out, merging.MergeOptions(copy_tokenizer=False, quiet=True))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    os.sync()  # as shardflow leaves its files on the disk
