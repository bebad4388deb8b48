"""What --quantize does to SmolLM2's perplexity. The text is the language reference that comes with Python."""

import importlib
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch

import shardflow
from benchmarks.measuring import benchmark, print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 512


def perplexity(model: str | Path, passages: torch.Tensor) -> float:
    transformers = importlib.import_module("transformers")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        losses = [float(loaded(tokens[None], labels=tokens[None]).loss) for tokens in passages]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    with benchmark(__doc__, passages=32) as (folder, arguments):
        tokenizer = importlib.import_module("transformers").AutoTokenizer.from_pretrained(MODEL)
        tokens = tokenizer("\n".join(dict.fromkeys(topics.values())), return_tensors="pt").input_ids[0]
        passages = tokens[: arguments.passages * LENGTH].view(-1, LENGTH)
        rows = [["The original", f"{perplexity(MODEL, passages):.2f}", ""]]
        for choice in ("fp8-block", "fp8-channel"):
            quantised, plain = folder / choice, folder / f"{choice}-plain"
            findings = shardflow.convert(f"hf://{MODEL}", quantised, quantize=choice).verification
            assert findings is not None
            worst = f"{max(findings.quantisation_error.values()):.2%}"
            shardflow.convert(quantised, plain, dequantize=True, dtype="float32")
            rows.append([f"{choice}, dequantised again", f"{perplexity(plain, passages):.2f}", worst])
        with_activations = perplexity(folder / "fp8-channel", passages)
        rows.append(["fp8-channel, with activations in FP8 too", f"{with_activations:.2f}", worst])
        print_table(["SmolLM2-135M-Instruct", "Perplexity", "Worst matrix's error"], rows)


if __name__ == "__main__":
    main()
