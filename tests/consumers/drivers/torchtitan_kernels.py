"""Plain float32 versions of the kernels that torchtitan runs only compiled, on a GPU or in bfloat16."""

import math

import torch
from torch.nn.attention import flex_attention as flex


def install():
    # The experts cast both factors to bfloat16 for the grouped product, whose kernel takes nothing wider.
    torch.Tensor.bfloat16 = lambda tensor: tensor
    torch._grouped_mm = grouped_product
    # 0.2 counts each expert's tokens with a histogram of integers, which only the GPU has.
    histogram = torch.histc
    torch.histc = lambda values, **options: histogram(values.float(), **options).to(values.dtype)


def grouped_product(rows, matrices, offs):
    """Multiply each run of rows, which ends at its offset, by its own matrix."""
    runs = rows.tensor_split(offs[:-1].tolist())
    return torch.cat([run @ matrix for run, matrix in zip(runs, matrices, strict=True)])


def attend(query, key, value, *, block_mask, scale, return_lse=False, return_aux=None, **options):
    """Flex attention, which must be compiled, over [1, heads, tokens, width], with the model's own mask."""
    assert options.get("score_mod") is None
    _, heads, length, width = query.shape
    key, value = (part.repeat_interleave(heads // part.shape[1], dim=1) for part in (key, value))
    visible = flex.create_mask(block_mask.mask_mod, 1, 1, length, length, device="cpu")
    scores = (query @ key.mT * (scale or width**-0.5)).masked_fill(~visible, -math.inf)
    output, log_sums = scores.softmax(-1) @ value, scores.logsumexp(-1)
    if return_aux is not None:
        return output, flex.AuxOutput(lse=log_sums)
    return (output, log_sums) if return_lse else output
