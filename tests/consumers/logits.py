"""transformers' logits, which every consumer must compute too."""

import functools
import json
from pathlib import Path

import torch
import transformers

# From every rank's part of a tiny vocabulary, and from both of its ends.
TOKENS = [1, 299, 17, 150, 64, 255, 0, 200, 101, 80, 79, 256]


IMAGE = 290
# For a model with a tower: one image, which becomes four tokens, between the tokens that mark its ends.
TOKENS_WITH_IMAGE = [*TOKENS[:5], 292, *[IMAGE] * 4, 293, *TOKENS[5:]]


def image_inputs(config):
    """As the model's processor would make them of an image of 16 by 16 pixels."""
    pixels = torch.randn(1536, generator=torch.Generator().manual_seed(0))
    if config["model_type"] == "gemma3":
        return {"pixel_values": pixels[:768].reshape(1, 3, 16, 16)}
    return {"pixel_values": pixels.reshape(16, 96), "image_grid_thw": torch.tensor([[1, 4, 4]])}


@functools.cache
def of_transformers(folder):
    """A model with a tower is shown an image. All tokens have plain positions, and attend causally."""
    config = json.loads(Path(folder, "config.json").read_text())
    has_tower = "vision_config" in config
    auto = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    tokens, inputs = TOKENS, {}
    if has_tower:
        tokens = TOKENS_WITH_IMAGE
        inputs = image_inputs(config) | {"position_ids": torch.arange(len(tokens))[None]}
    with torch.no_grad():
        return model(torch.tensor([tokens]), **inputs).logits[0]
