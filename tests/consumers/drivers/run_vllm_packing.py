"""Quantises a matrix with vLLM's reference code, and saves its tensors with the values that they stand for.

Each job is `{"scheme": "gptq" | "gptq v2" | "awq" | "modelopt", "out": FILE}`.
"""

import json
import os
import sys
from pathlib import Path

import torch

os.environ["VLLM_TARGET_DEVICE"] = "cpu"

from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype
from vllm.scalar_type import scalar_types

INPUTS, OUTPUTS, GROUP = 64, 48, 16
GROUPS = INPUTS // GROUP


def four_bits(scheme):
    weight = torch.randn(INPUTS, OUTPUTS, dtype=torch.float16)
    values, codes, scales, zeros = quant_utils.quantize_weights(weight, scalar_types.uint4, GROUP, True)
    if scheme == "awq":
        qweight = quant_utils.awq_pack(codes, 4, INPUTS, OUTPUTS)
        qzeros = quant_utils.awq_pack(zeros, 4, GROUPS, OUTPUTS)
    else:
        # As in vLLM's ExLlama kernel, the first format stores one less than the zero point.
        qweight = quant_utils.gptq_pack(codes, 4, INPUTS, OUTPUTS)
        qzeros = quant_utils.pack_cols(zeros - int(scheme == "gptq"), 4, GROUPS, OUTPUTS)
    groups = {} if scheme == "awq" else {"g_idx": torch.arange(INPUTS, dtype=torch.int32) // GROUP}
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales} | groups, values.T


def nvfp4():
    codes = torch.randint(256, (OUTPUTS, INPUTS // 2), dtype=torch.uint8)
    scales = torch.randint(127, (OUTPUTS, GROUPS), dtype=torch.uint8).view(torch.float8_e4m3fn)
    factor = torch.rand(()) / 100
    values = dequantize_to_dtype(codes, scales, factor, torch.float16, swizzle=False)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": factor}, values


if __name__ == "__main__":
    torch.manual_seed(0)
    for job in json.loads(Path(sys.argv[1]).read_text())["jobs"]:
        torch.save(nvfp4() if job["scheme"] == "modelopt" else four_bits(job["scheme"]), job["out"])
