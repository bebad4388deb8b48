"""transformers' logits, which every consumer must compute too."""

import functools

import torch
import transformers

# From every rank's part of a tiny vocabulary, and from both of its ends.
TOKENS = [1, 299, 17, 150, 64, 255, 0, 200, 101, 80, 79, 256]


@functools.cache
def of_transformers(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0]
