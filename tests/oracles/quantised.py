"""Quantised matrices of every scheme, and their values by the libraries' own dequantisers.

The packed values are random bits, so that every code occurs. GPTQ and ModelOpt cannot be installed beside
this torch. Their formulas stand here, and tests/consumers/test_quantised.py holds those against vLLM's."""

import functools
import zlib
from dataclasses import dataclass

import torch

from tests.checkpoints import LLAMA, llama_state, save, save_json

FP8 = torch.float8_e4m3fn
CONFIG = LLAMA | {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 128,
    "vocab_size": 12,
    "dtype": "bfloat16",
}
_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


class _Random:
    def __init__(self, key):
        self._generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))

    def integers(self, low, high, *shape, dtype=torch.uint8):
        return torch.randint(low, high, shape, generator=self._generator).to(dtype)

    def words(self, *shape):
        return self.integers(-(2**31), 2**31, *shape, dtype=torch.int32)

    def fp8(self, *shape):
        codes = self.integers(0, 256, *shape)
        return codes.masked_fill(codes % 128 == 127, 3).view(FP8)

    def scales(self, *shape, dtype=torch.float32):
        return (torch.rand(shape, generator=self._generator) / 500 + 1e-4).to(dtype)


def _blocks(length, size):
    return -(-length // size)


@dataclass(frozen=True)
class BlockFp8:
    block: int = 16
    scale_dtype: torch.dtype = torch.float32

    @property
    def settings(self):
        return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [self.block] * 2}

    def pack(self, random, rows, columns):
        shape = _blocks(rows, self.block), _blocks(columns, self.block)
        scales = random.scales(*shape)
        if self.scale_dtype != torch.float32:
            scales = random.integers(112, 120, *shape).view(self.scale_dtype)
        return {"weight": random.fp8(rows, columns), "weight_scale_inv": scales}

    def unpack(self, tensors, dtype):
        from compressed_tensors.entrypoints.convert.converters import FP8BlockDequantizer

        scales = tensors["weight_scale_inv"]
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
        converter = FP8BlockDequantizer(weight_block_size=(self.block,) * 2, dtype=dtype)
        return converter._create_dequantized_weight(tensors["weight"], scales)


@dataclass(frozen=True)
class Compressed:
    """Packed by the library too."""

    format: str
    weights: tuple

    @property
    def settings(self):
        group = {"targets": ["Linear"], "weights": dict(self.weights)}
        return {
            "quant_method": "compressed-tensors",
            "format": self.format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ["lm_head"],
        }

    def _library(self):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme

        scheme = QuantizationScheme(targets=["Linear"], weights=dict(self.weights))
        return BaseCompressor.get_value_from_registry(self.format), scheme

    def pack(self, random, rows, columns):
        compressor, scheme = self._library()
        stated = dict(self.weights)
        shape = {"tensor": (1,), "channel": (rows, 1)}.get(stated["strategy"])
        if block := stated.get("block_structure"):
            shape = _blocks(rows, block[0]), _blocks(columns, block[1])
        shape = shape or (rows, columns // stated["group_size"])
        reach = 1 if stated["num_bits"] == 8 else 1 / 16
        state = {
            "weight": (
                random.integers(-150, 150, rows, columns, dtype=torch.float32) * reach / 1000
            ).bfloat16(),
            "weight_scale": random.scales(*shape, dtype=torch.bfloat16),
        }
        if not stated.get("symmetric", True):
            state["weight_zero_point"] = random.integers(-8, 8, *shape, dtype=torch.int8)
        if self.format.startswith("nvfp4"):
            state["weight_global_scale"] = random.scales(1) * 1e6
            state["weight_scale"] = (state["weight_scale"] * 1000).to(FP8).bfloat16()
        if self.format.startswith("mxfp4"):
            state["weight_scale"] = state["weight_scale"].log2().round().exp2()
        return {name: tensor.detach() for name, tensor in compressor.compress(state, scheme).items()}

    def unpack(self, tensors, dtype):
        compressor, scheme = self._library()
        return compressor.decompress(dict(tensors), scheme)["weight"].detach().to(dtype)


def _compressed(container, **weights):
    return Compressed(container, tuple(weights.items()))


def _nibbles(words, axis):
    """The lowest first."""
    parts = torch.stack([words >> shift & 15 for shift in range(0, 8 * words.itemsize, 4)], axis + 1)
    return parts.flatten(axis, axis + 1).long()


@dataclass(frozen=True)
class Gptq:
    group: int = 16
    desc_act: bool = False
    version: str = "gptq"

    @property
    def settings(self):
        fields = {"group_size": self.group, "desc_act": self.desc_act, "checkpoint_format": self.version}
        return {"quant_method": "gptq", "bits": 4, "sym": False, **fields}

    def pack(self, random, rows, columns):
        size = columns if self.group == -1 else self.group
        order = (
            random.integers(0, 2**20, columns, dtype=torch.int64).argsort()
            if self.desc_act
            else torch.arange(columns)
        )
        return {
            "qweight": random.words(columns // 8, rows),
            "qzeros": random.words(columns // size, rows // 8),
            "scales": random.scales(columns // size, rows, dtype=torch.float16),
            "g_idx": (order // size).int(),
        }

    def unpack(self, tensors, dtype):
        zeros, groups = _nibbles(tensors["qzeros"], 1) + (self.version == "gptq"), tensors["g_idx"].long()
        return ((_nibbles(tensors["qweight"], 0) - zeros[groups]) * tensors["scales"][groups].double()).T.to(
            dtype
        )


@dataclass(frozen=True)
class Awq:
    group: int = 16

    @property
    def settings(self):
        return {
            "quant_method": "awq",
            "bits": 4,
            "group_size": self.group,
            "zero_point": True,
            "version": "GEMM",
        }

    def pack(self, random, rows, columns):
        return {
            "qweight": random.words(columns, rows // 8),
            "qzeros": random.words(columns // self.group, rows // 8),
            "scales": random.scales(columns // self.group, rows, dtype=torch.float16),
        }

    def unpack(self, tensors, dtype):
        from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter

        unpacked = AutoAWQConverter.unpack_awq(tensors["qweight"], tensors["qzeros"], 4)
        values, zeros = (each & 15 for each in AutoAWQConverter.reverse_awq_order(*unpacked, 4))
        zeros, scales = (each.repeat_interleave(self.group, 0) for each in (zeros, tensors["scales"]))
        return ((values - zeros) * scales.double()).T.to(dtype)


class ModelOpt:
    @property
    def settings(self):
        return {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}

    def pack(self, random, rows, columns):
        return {
            "weight": random.integers(0, 256, rows, columns // 2),
            "weight_scale": random.integers(0, 127, rows, columns // 16).view(FP8),
            "weight_scale_2": random.scales(),
            "input_scale": random.scales(),
        }

    def unpack(self, tensors, dtype):
        values = torch.tensor([*_E2M1, *(-float(value) for value in _E2M1)])[_nibbles(tensors["weight"], 1)]
        scales = tensors["weight_scale"].float() * tensors["weight_scale_2"]
        return (values * scales.repeat_interleave(16, 1)).to(dtype)


_FLOAT8 = functools.partial(_compressed, "float-quantized", num_bits=8, type="float")
_PACKED = functools.partial(_compressed, "pack-quantized", num_bits=4, type="int")
_FLOAT4 = {"num_bits": 4, "type": "float"}
SCHEMES = {
    "block fp8": BlockFp8(),
    "block fp8 with bytes for scales": BlockFp8(scale_dtype=torch.uint8),
    "block fp8 with e8m0": BlockFp8(scale_dtype=torch.float8_e8m0fnu),
    "fp8 per channel": _FLOAT8(strategy="channel"),
    "fp8 per tensor": _FLOAT8(strategy="tensor"),
    "fp8 in blocks": _FLOAT8(strategy="block", block_structure=(16, 32)),
    "int8": _compressed("int-quantized", num_bits=8, type="int", strategy="channel"),
    "w4a16": _PACKED(strategy="group", group_size=16),
    "w4a16 asymmetric": _PACKED(strategy="group", group_size=16, symmetric=False),
    "w4a16 per channel": _PACKED(strategy="channel", symmetric=False),
    "w8a16": _PACKED(num_bits=8, strategy="group", group_size=16),
    "nvfp4": _compressed(
        "nvfp4-pack-quantized",
        **_FLOAT4,
        strategy="tensor_group",
        group_size=16,
        scale_dtype="torch.float8_e4m3fn",
    ),
    "mxfp4": _compressed(
        "mxfp4-pack-quantized", **_FLOAT4, strategy="group", group_size=32, scale_dtype="torch.uint8"
    ),
    "gptq": Gptq(),
    "gptq v2": Gptq(version="gptq_v2"),
    "gptq per channel": Gptq(group=-1),
    "gptq desc_act": Gptq(desc_act=True),
    "awq": Awq(),
    "modelopt": ModelOpt(),
}


def is_linear(key, tensor):
    return ".layers." in key and tensor.ndim == 2 and not key.endswith(".gate.weight")


def packed(scheme, state):
    """With new, random values for its linear layers."""
    tensors = {}
    for key, tensor in state.items():
        slots = scheme.pack(_Random(key), *tensor.shape) if is_linear(key, tensor) else None
        stem = key.removesuffix("weight")
        tensors |= {stem + name: slot for name, slot in slots.items()} if slots else {key: tensor}
    return tensors


def unpacked(scheme, state, dtype=torch.bfloat16):
    modules, plain = {}, {}
    for key, tensor in state.items():
        stem, _, name = key.rpartition(".")
        modules.setdefault(stem, {})[name] = tensor
    for stem, tensors in modules.items():
        bias = {"bias": tensors.pop("bias")} if "bias" in tensors else {}
        is_quantised = any("scale" in name for name in tensors)
        own = {"weight": scheme.unpack(tensors, dtype)} if is_quantised else tensors
        plain |= {f"{stem}.{name}": tensor for name, tensor in (own | bias).items()}
    return plain


def save_quantised(folder, scheme, state=None, config=CONFIG, **changes):
    """A small Llama, unless a plain state and its config are given."""
    config = config | changes
    save(packed(scheme, state or llama_state(config, torch.bfloat16)), folder / "model.safetensors")
    save_json(config | {"quantization_config": scheme.settings}, folder / "config.json")
    return folder


def packed_mxfp4(state):
    """gpt-oss, whose experts alone are quantised."""
    tensors = {}
    for key, tensor in state.items():
        if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            random, (experts, columns, rows) = _Random(key), tensor.shape
            tensors[f"{key}_blocks"] = random.integers(0, 256, experts, rows, columns // 32, 16)
            tensors[f"{key}_scales"] = random.integers(118, 124, experts, rows, columns // 32)
        else:
            tensors[key] = tensor
    return tensors


def unpacked_mxfp4(state):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain = {key: tensor for key, tensor in state.items() if not key.endswith(("_blocks", "_scales"))}
    for key in (key.removesuffix("_blocks") for key in state if key.endswith("_blocks")):
        plain[key] = convert_moe_packed_tensors(state[f"{key}_blocks"], state[f"{key}_scales"])
    return plain
